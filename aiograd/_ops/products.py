"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.blas import matrix_product_cost, product, product_cost, vector_product
from aiograd._kernels.slabs import into, reshaped
from aiograd._kernels.tiles import LONG, blockwise
from aiograd._ops.arithmetic import add
from aiograd._ops.choices import masked_fill
from aiograd._ops.core.arguments import as_dim, as_int, check_broadcasts, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.layout import Rule
from aiograd._ops.core.promotion import promote
from aiograd._ops.views import permute, reshape, shaped, squeeze, unsqueeze
from aiograd._values.dtypes import Array, Number, Shape

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def transposed(matrices: Any) -> Any:
    """For rules: each matrix of a batch, transposed."""
    return matrices.T if matrices.ndim == 2 else np.swapaxes(matrices, -1, -2)


def _right_operand_rule(g: Any, a: Any, by_columns: bool) -> Any:
    # In `x @ weight.T` the gradient is transposed back, and should then lie in memory as the weight does.
    return product(g.T, a).T if by_columns and g.ndim == 2 else product(transposed(a), g)


def _matrix_product(name: str) -> Op:
    return Op(
        name,
        lambda a, b: (product(a, b), b.strides[-2] < b.strides[-1]),
        keeps=("by_columns",),
        a=lambda g, b: product(g, transposed(b)),
        b=_right_operand_rule,
        cost=matrix_product_cost,
    )


# For rules too: operands of at least two dimensions, whose leading ones broadcast.
matrix_product, _batched_product = _matrix_product("mm"), _matrix_product("bmm")


def _vector_product(name: str, a: Rule, b: Rule) -> Op:
    def cost(a: Array, b: Array) -> float:
        return product_cost(max(a.size, b.size), a, b)

    return Op(name, vector_product, a=a, b=b, cost=cost)


_dot = _vector_product("dot", lambda g, b: blockwise(np.multiply, g, b), lambda g, a: blockwise(np.multiply, g, a))
_mv = _vector_product("mv", lambda g, b: blockwise(np.multiply, g[:, None], b), lambda g, a: vector_product(g, a))
_vm = _vector_product("mv", lambda g, b: vector_product(b, g), lambda g, a: blockwise(np.multiply, a[:, None], g))


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. A vector counts as a row on the left and a column on the right; batches broadcast."""
    a, b = data_of(input, "matmul"), data_of(other, "matmul", "other")
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise RuntimeError(
            f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied; the last size of the first must equal "
            "the second-to-last (or only) size of the second"
        )
    if a.dtype is not b.dtype:
        check_same_dtype("matmul", input=input, other=other)
    if a.ndim == b.ndim == 2:
        return matrix_product(input, other)
    if a.ndim + b.ndim <= 3:
        return (_dot if a.ndim == b.ndim else _mv if b.ndim == 1 else _vm)(input, other)
    if b.ndim == 1:
        return squeeze(matmul(input, unsqueeze(other, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(input, 0), other), -2)
    if b.ndim == 2:  # one large product is quicker than a batch, and its gradient needs no sum
        return reshape(matrix_product(reshape(input, _as_rows(a.shape)), other), (*a.shape[:-1], b.shape[1]))
    return _batched_product(input, other)


def _check_ranks(op: str, input: Tensor, other: Tensor, first: int, second: int) -> None:
    a, b = data_of(input, op), data_of(other, op, "the second operand")
    if (a.ndim, b.ndim) != (first, second) or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2:][0]:
        raise RuntimeError(
            f"{op}: shapes {a.shape} and {b.shape} cannot be multiplied; they must have {first} and {second} "
            "dimensions, with equal inner and batch sizes (matmul broadcasts)"
        )
    check_same_dtype(op, **{"the first": input, "the second": other})


def _of_ranks(op: str, input: Tensor, other: Tensor, first: int, second: int) -> Tensor:
    """`matmul` of operands that must have so many dimensions, and do not broadcast."""
    _check_ranks(op, input, other, first, second)
    return matmul(input, other)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return _of_ranks("mm", input, mat2, 2, 2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    return _of_ranks("bmm", input, mat2, 3, 3)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    return _of_ranks("mv", input, vec, 2, 1)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return _of_ranks("dot", input, tensor, 1, 1)


def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, since real numbers are their own conjugates."""
    return _of_ranks("vdot", input, other, 1, 1)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of each element of one vector times each of another."""
    a, b = data_of(input, "outer"), data_of(vec2, "outer", "vec2")
    if a.ndim != 1 or b.ndim != 1:
        raise RuntimeError(f"outer: expected two vectors, got shapes {a.shape} and {b.shape}; flatten them")
    return unsqueeze(input, 1) * vec2


def _added(op: str, input: Tensor, other: Tensor, beta: Number, alpha: Number) -> Tensor:
    check_broadcasts(op, "input", data_of(input, op).shape, other._data.shape)
    check_same_dtype(op, **{"input": input, "the product": other})
    if input.dtype.kind != "f":
        beta, alpha = map(bool if input.dtype.kind == "b" else int, (beta, alpha))
    if beta == 0:  # then even a NaN in `input` is left out
        return add(masked_fill(input, input.new_ones((), dtype=bool), 0), other, alpha=alpha)
    return add(input if beta == 1 else input * beta, other, alpha=alpha)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added("addmm", input, _of_ranks("addmm", mat1, mat2, 2, 2), beta, alpha)


def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    return _added("addmv", input, _of_ranks("addmv", mat, vec, 2, 1), beta, alpha)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added("baddbmm", input, _of_ranks("baddbmm", batch1, batch2, 3, 3), beta, alpha)


def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    _check_ranks("addbmm", batch1, batch2, 3, 3)
    return _added("addbmm", input, matmul(grouped(batch1, [1], [0, 2]), grouped(batch2, [0, 1], [2])), beta, alpha)


def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    data_of(input, "addr"), data_of(vec1, "addr", "vec1"), data_of(vec2, "addr", "vec2")
    input, vec1, vec2 = promote("addr", input, vec1, vec2)
    if input.dtype.kind != "f" and (isinstance(beta, float) or isinstance(alpha, float)):
        raise RuntimeError(f"addr: beta and alpha must be integers for {input.dtype}, got {beta} and {alpha}")
    return _added("addr", input, outer(vec1, vec2), beta, alpha)


def _paired_dims(dims: Any, first: int, second: int) -> tuple[list[int], list[int]]:
    dims = dims.tolist() if hasattr(dims, "tolist") else dims
    if not isinstance(dims, Sequence):
        if not 0 <= as_int(dims, "tensordot", "dims") <= min(first, second):
            raise RuntimeError(f"tensordot: dims must be from 0 to {min(first, second)} for these tensors, got {dims}")
        return list(range(first - dims, first)), list(range(dims))
    if len(dims) != 2:
        raise RuntimeError(f"tensordot: dims must be a count or two lists of dimensions, got {dims}")
    left, right = (
        [as_dim(dim, ndim, "tensordot") for dim in (named if isinstance(named, Sequence) else [named])]
        for named, ndim in zip(dims, (first, second))
    )
    if not len(left) == len(right) == len(set(left)) == len(set(right)):
        raise RuntimeError(f"tensordot: the two lists in dims must pair up, with no repeats; got {dims}")
    return left, right


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] | Tensor = 2) -> Tensor:
    """Sum the products over the last `dims` dimensions of `a` and the first of `b`, or over the listed pairs."""
    a_shape, b_shape = data_of(a, "tensordot", "a").shape, data_of(b, "tensordot", "b").shape
    check_same_dtype("tensordot", a=a, b=b)
    left, right = _paired_dims(dims, len(a_shape), len(b_shape))
    for i, j in zip(left, right):
        if a_shape[i] == b_shape[j]:
            continue
        if 1 not in (a_shape[i], b_shape[j]):
            raise RuntimeError(f"tensordot: dimension {i} of {a_shape} and {j} of {b_shape} must have the same size")
        a, b = a.sum(i, True, dtype=a.dtype), b.sum(j, True, dtype=b.dtype)
    rows = [axis for axis in range(len(a_shape)) if axis not in left]
    columns = [axis for axis in range(len(b_shape)) if axis not in right]
    result = matmul(grouped(a, rows, left), grouped(b, right, columns))
    return reshape(result, [a_shape[axis] for axis in rows] + [b_shape[axis] for axis in columns])


def grouped(input: Tensor, *groups: Sequence[int]) -> Tensor:
    """The tensor with one dimension for each group of its own."""
    shape, order = input._data.shape, [axis for group in groups for axis in group]
    merged = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return shaped(input if order == sorted(order) else permute(input, order), merged)


def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sum the products over the last dimension of each."""
    a, b = data_of(input, "inner"), data_of(other, "inner", "other")
    if not (a.ndim and b.ndim):
        return input * other
    if a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"inner: shapes {a.shape} and {b.shape} must end in the same size")
    return tensordot(input, other, ([-1], [-1]))


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block of `other` scaled by each element of `input`."""
    a, b = data_of(input, "kron").shape, data_of(other, "kron", "other").shape
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    scales = reshape(input, [each for size in a for each in (size, 1)])
    block = reshape(other, [each for size in b for each in (1, size)])
    return reshape(scales * block, [outer_size * inner_size for outer_size, inner_size in zip(a, b)])


def _as_rows(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def _rows(array: Any) -> Any:
    return reshaped(array, _as_rows(array.shape))


def _affine(x: Array, weight: Array, bias: Array | None) -> Array:
    result = product(x if x.ndim == 2 else _rows(x), weight.T)
    if x.ndim != 2:
        result = result.reshape(*x.shape[:-1], len(weight))
    if bias is not None and result.size > LONG:
        into(result, np.add, result, bias)
    elif bias is not None:
        result += bias
    return result


def _affine_input_rule(g: Any, weight: Any) -> Any:
    if g.ndim == 2 or isinstance(g, TensorBase):  # whose product takes any dimensions, in fewer ops
        return product(g, weight)
    return product(_rows(g), weight).reshape((*g.shape[:-1], weight.shape[1]))


_linear = Op(
    "linear",
    _affine,
    node="AddmmBackward0",
    x=_affine_input_rule,
    weight=lambda g, x: product(g.T, x) if g.ndim == 2 else product(_rows(g).T, _rows(x)),
    bias=lambda g: g,
    cost=lambda x, weight, bias: product_cost(x.size * len(weight), x, weight),
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    x, w = data_of(input, "linear"), data_of(weight, "linear", "weight")
    if not x.ndim or w.ndim not in (1, 2) or x.shape[-1] != w.shape[-1]:
        raise RuntimeError(
            f"linear: input of shape {x.shape} does not fit weight of shape {w.shape}; "
            "the shapes must be (..., in_features) and (out_features, in_features)"
        )
    if x.dtype is not w.dtype or (bias is not None and data_of(bias, "linear", "bias").dtype is not x.dtype):
        check_same_dtype("linear", input=input, weight=weight, bias=bias)
    if w.ndim == 1:
        return matmul(input, weight) if bias is None else matmul(input, weight) + bias
    return _linear(input, weight, bias)
