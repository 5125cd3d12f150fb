"""What registering a hook returns."""

from aiograd._graph.hooks import RemovableHandle

__all__ = ["RemovableHandle"]
