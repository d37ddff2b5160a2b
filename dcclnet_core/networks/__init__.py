"""Network definitions and pretrained weights."""
