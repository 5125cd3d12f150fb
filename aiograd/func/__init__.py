"""Transforms of functions, which nest in any order: batching, gradients, Jacobians, and modules with other weights."""

from aiograd.func._derivatives import grad, grad_and_value, jvp, vjp
from aiograd.func._jacobians import hessian, jacfwd, jacrev
from aiograd.func._modules import functional_call, stack_module_state
from aiograd.func._vmap import vmap

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state", "vjp",
    "vmap",
]  # fmt: skip
