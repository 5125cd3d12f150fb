"""The graph: nodes, hooks, versions and saved values. It knows no particular op and no scheduler."""
