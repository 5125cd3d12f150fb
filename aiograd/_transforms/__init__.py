"""Function transforms, as interpreters that nest in any order.

Each is a `Level`. It gives the function stand-ins for some tensors, and turns each op on those into ops on the tensors
behind them, which the levels beneath, and at last the graph, see as any others.
"""
