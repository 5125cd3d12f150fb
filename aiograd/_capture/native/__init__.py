"""Programs as machine code, through llvmlite. No op is written again here: its own kernel and rules are traced.

lowering (on traced arrays) -> statements -> simplify -> fusion -> memory_plan -> executable
                                                           |                        |
                                                   loops, products -> jit         table -> driver
"""

from aiograd._capture.native.executable import NativeReplay
from aiograd._capture.native.jit import Unavailable

__all__ = ["NativeReplay", "Unavailable"]
