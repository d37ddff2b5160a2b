"""Build a `Dataset` from a directory or a YAML file."""
