"""The subprocess that executes the Slicer module's requests."""
