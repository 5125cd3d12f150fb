"""The ops behind `aiograd.linalg`. Each takes a matrix or a batch of them."""
