"""Periodic work of the training loop."""
