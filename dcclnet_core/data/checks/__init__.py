"""Dataset checks, including patient leakage between splits."""
