"""The ops behind `aiograd.nn.functional`, a file per family."""
