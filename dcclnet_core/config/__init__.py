"""The recipe type, the built-in YAML recipes and their loader."""
