"""Kernels with their derivative rules, a file per family, and the machinery that declares them (`core`)."""
