"""Engine subprocesses and dependency installation."""
