"""Standard-library parsers for metadata that other tools write."""
