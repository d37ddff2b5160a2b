"""The HTML training report, its methods paragraph, and figures."""
