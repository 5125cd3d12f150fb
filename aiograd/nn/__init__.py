"""Layers, losses and containers for models."""

from aiograd.nn import functional

__all__ = ["functional"]
