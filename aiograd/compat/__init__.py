"""Opt in to have `import torch` give aiograd, so that libraries written for PyTorch run on it unchanged."""

from aiograd.compat._importing import install

__all__ = ["install"]
