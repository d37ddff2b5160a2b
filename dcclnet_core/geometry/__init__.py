"""Voxel grids, orientation, and resampling between grids."""
