"""Record a function's ops once, and replay them without its Python.

    function -> recorder -> recording -> forward program ----+--> numpy_replay
                                |                            |
                                +-> derivation -> backward --+--> native

`captured` decides, by `signature` and `surroundings`, whether a call may be replayed. `replay` makes that call, and
leaves a `node` in the graph.
"""

from aiograd._capture.captured import Captured, CaptureStatistics, capture

__all__ = ["CaptureStatistics", "Captured", "capture"]
