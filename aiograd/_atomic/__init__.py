"""Changing several arrays at once."""
