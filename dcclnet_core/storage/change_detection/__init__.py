"""Detect from file metadata that stored inputs were modified or moved."""
