"""Top-level operations, one per module. Only this layer combines training, evaluation and reporting."""
