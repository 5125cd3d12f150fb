"""Checkpoints and other helpers."""
