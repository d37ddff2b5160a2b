"""Image and label readers and writers."""
