"""MRML scene access."""
