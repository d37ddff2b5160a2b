"""The model file, inferers, test-time augmentation and post-processing."""
