"""Computing on bare arrays: reused memory, tiles, products and sums. Nothing here knows a tensor or a graph."""
