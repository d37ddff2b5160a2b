"""Batched data augmentation on the device."""
