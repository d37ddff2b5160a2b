"""Datasets: case summaries, the HDF5 cache, export and synthetic data."""
