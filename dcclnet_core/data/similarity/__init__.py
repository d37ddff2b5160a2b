"""Signatures and voxel comparisons that detect duplicate scans."""
