"""Derive the training plan from dataset statistics."""
