"""Resampling, intensity normalization and per-scan statistics."""
