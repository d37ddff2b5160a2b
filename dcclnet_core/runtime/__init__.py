"""Device, precision, seeding, CUDA graphs and timing."""
