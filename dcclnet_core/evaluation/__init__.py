"""Evaluation of predictions against reference labels, and volumetry."""
