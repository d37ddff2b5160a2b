"""Stall detection, CA certificates and pip progress parsing for downloads."""
