"""Programs as machine code, through llvmlite. No op is written again here: its own kernel and rules are traced.

lowering (on traced arrays) -> statements -> simplify -> fusion -> memory_plan -> executable
                                                           |                        |
                                                   loops, products -> jit         table -> driver

Read `statements` first: it is the data that passes between these stages. `traced` and `numpy_functions` are what a
kernel sees in place of NumPy, and `trace` makes statements of what it does there. `loops` and `products` write LLVM's
text through `ir`, with each elementwise function from `arithmetic` or `transcendental`.

Two things stay with NumPy. A kernel that raises while it is traced becomes a `Call` between native runs. And a call
whose values break a `require` is made again, whole, by NumPy's replay.
"""

from aiograd._capture.native.executable import NativeReplay
from aiograd._capture.native.jit import Unavailable

__all__ = ["NativeReplay", "Unavailable"]
