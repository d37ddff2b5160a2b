"""The EMA teacher and pseudo-labeling."""
