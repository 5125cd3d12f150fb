"""Gradient clipping, parameters as one vector, packed sequences and parametrizations."""

from aiograd.nn._clipping import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from aiograd.nn._vectors import parameters_to_vector, vector_to_parameters
from aiograd.nn.utils import parametrizations, parametrize, rnn

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "rnn",
    "vector_to_parameters",
]
