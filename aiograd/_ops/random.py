"""Random tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from aiograd._dtypes import Array, DType, Shape, float16, float32
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.generator import Generator, default_generator, draw
from aiograd._ops.factories import Options, dtype_option, finish, like, shape_option

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, which the whole process shares."""
    return default_generator.manual_seed(seed)


def _float_dtype(op: str, options: Options) -> DType:
    dtype = dtype_option(op, options)
    if dtype.kind != "f":
        raise RuntimeError(f"{op}: dtype must be a float dtype, got {dtype}; use randint for integers")
    return dtype


def uniform_array(shape: Shape, dtype: DType, generator: Generator | None) -> Array:
    if dtype == float16:  # rounding a wider draw could give 1
        return np.asarray(draw(generator, lambda source: source.integers(2048, size=shape)) / 2048, float16)
    return draw(generator, lambda source: source.random(shape, dtype))


def normal_array(shape: Shape, dtype: DType, generator: Generator | None) -> Array:
    wide = float32 if dtype == float16 else dtype
    return draw(generator, lambda source: source.standard_normal(shape, wide)).astype(dtype, copy=False)


def rand(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform on [0, 1)."""
    shape = shape_option("rand", sizes, size)
    return finish("rand", uniform_array(shape, _float_dtype("rand", options), generator), options)


def randn(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    shape = shape_option("randn", sizes, size)
    return finish("randn", normal_array(shape, _float_dtype("randn", options), generator), options)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    return rand(data_of(input, "rand_like").shape, generator=generator, **like("rand_like", input, options))


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    return randn(data_of(input, "randn_like").shape, generator=generator, **like("randn_like", input, options))
