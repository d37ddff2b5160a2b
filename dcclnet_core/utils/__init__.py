"""General helpers that use only the standard library."""
