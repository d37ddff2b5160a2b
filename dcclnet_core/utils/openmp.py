"""OpenMP settings that the commands and Slicer's engine subprocesses share."""

OPENMP_ENVIRONMENT_DEFAULTS = {"GOMP_SPINCOUNT": "3000"}
"""Environment variables to set before torch is imported, unless the user has set them.

`GOMP_SPINCOUNT` limits the busy-waiting of idle OpenMP threads on Linux. With a high count, training is many times
slower while another process uses the CPU. With a count of 0, it is a third slower.
"""
