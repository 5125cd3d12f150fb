"""Random tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.selecting import greatest, range_of
from aiograd._kernels.tiles import blocks
from aiograd._ops.checks import checked
from aiograd._ops.copies import overwrite, zeros_of
from aiograd._ops.core.arguments import as_int, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.generator import Generator, default_generator, draw
from aiograd._ops.core.operands import broadcast_shape, promoted_tensors
from aiograd._ops.factories import Options, dtype_option, filled, finish, like, shape_option
from aiograd._ops.searching import searchsorted
from aiograd._values.dtypes import Array, DType, Shape, float16, float32, float64, int64
from aiograd._values.memory import on_host
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


Fill: TypeAlias = "Callable[[np.random.Generator, Array], None]"
_PIECE = 1 << 17  # numbers
_LARGEST_RATE = 9e18  # NumPy counts in int64


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, which the whole process shares."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator from the operating system, and return the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed that the default generator started from."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The default generator's state."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Return the default generator to a state that `get_rng_state` gave."""
    default_generator.set_state(new_state)


def _float_dtype(op: str, options: Options) -> DType:
    dtype = dtype_option(op, options)
    if dtype.kind != "f":
        raise RuntimeError(f"{op}: dtype must be a float dtype, got {dtype}; use randint for integers")
    return dtype


def _drawn(shape: Shape, dtype: DType, generator: Generator | None, fill: Fill, *, whole: bool = False) -> Array:
    """A new array that `fill` has written to piece by piece, which must give what it would in one go."""
    count = math.prod(shape)

    def sample(source: np.random.Generator) -> Array:
        result = np.empty(shape, dtype)
        if whole or count <= _PIECE:
            fill(source, result)
        else:
            for piece in blocks((count,), _PIECE):
                fill(source, result.reshape(-1)[piece])
        return result

    return draw(generator, sample, count)


def _fill_uniform(source: np.random.Generator, out: Array) -> None:
    if out.itemsize == 2:  # rounding a wider draw could give 1
        out[...] = source.integers(2048, size=out.shape) / 2048
    else:
        source.random(None, out.dtype, out)


def _fill_normal(source: np.random.Generator, out: Array) -> None:
    if out.itemsize == 2:
        out[...] = source.standard_normal(out.shape, float32)
    else:
        source.standard_normal(None, out.dtype, out)


def uniform_array(shape: Shape, dtype: DType, generator: Generator | None) -> Array:
    return _drawn(shape, dtype, generator, _fill_uniform)


def normal_array(shape: Shape, dtype: DType, generator: Generator | None) -> Array:
    return _drawn(shape, dtype, generator, _fill_normal)


def rand(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform on [0, 1)."""
    shape = shape_option("rand", sizes, size)
    return filled("rand", shape, _float_dtype("rand", options), options, partial(uniform_array, generator=generator))


def randn(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    shape = shape_option("randn", sizes, size)
    return filled("randn", shape, _float_dtype("randn", options), options, partial(normal_array, generator=generator))


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    return rand(data_of(input, "rand_like").shape, generator=generator, **like("rand_like", input, options))


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    return randn(data_of(input, "randn_like").shape, generator=generator, **like("randn_like", input, options))


def _integer_range(dtype: DType) -> tuple[int, int]:
    """The half-open range in which a dtype holds every integer."""
    if dtype.kind == "f":
        limit = 2 ** (np.finfo(dtype).nmant + 1)
        return -limit, limit + 1
    return (0, 2) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _integers(op: str, low: Any, high: Any, shape: Shape, generator: Generator | None, options: Options) -> Tensor:
    dtype = dtype_option(op, options, int64)
    low, high, (first, last) = as_int(low, op, "low"), as_int(high, op, "high"), _integer_range(dtype)
    if not first <= low < high <= last:
        raise RuntimeError(f"{op}: for {dtype}, {first} <= low < high <= {last} must hold; got {low} and {high}")

    def fill(source: np.random.Generator, out: Array) -> None:
        out[...] = source.integers(low, high, out.shape, int64 if dtype.kind == "f" else dtype)

    # NumPy takes several narrow integers from a word, and drops what a call leaves of its last. Unless the range is a
    # power of two it rejects some, so a piece would not end with a word.
    whole = dtype.kind != "f" and dtype.itemsize < 4 and (high - low).bit_count() > 1
    return finish(op, _drawn(shape, dtype, generator, fill, whole=whole), options)


def randint(
    low: int | None = None,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers from `low` (by default 0) up to but without `high`: `randint([low,] high, size)`."""
    given: list[Any] = [each for each in (low, high, size) if each is not None]
    if len(given) < 2 or not isinstance(given[-1], Sequence):
        raise TypeError(f"randint: expected ([low,] high, size) with size a tuple, got {tuple(given)}")
    first, last = [0, *given][-3:-1]
    return _integers("randint", first, last, shape_option("randint", (given[-1],)), generator, options)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint` with the shape, dtype and device of `input`: `randint_like(input, [low,] high)`."""
    ends, options = (0, low) if high is None else (low, high), like("randint_like", input, options)
    return _integers("randint_like", *ends, input._data.shape, generator, options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, in random order."""
    (count,), dtype = shape_option("randperm", (as_int(n, "randperm", "n"),)), dtype_option("randperm", options, int64)
    if count > _integer_range(dtype)[1]:
        raise RuntimeError(f"randperm: {dtype} cannot hold every integer below {count}; use a wider dtype")
    order = draw(generator, lambda source: source.permutation(count).astype(dtype, copy=False), 2 * count)
    return finish("randperm", order, options)


# A sample stays in the graph with a gradient of zero, as it is constant for a small change in its parameters.
_sampled = Op(
    "sample",
    lambda sample, *parameters: sample,
    inputs=("parameters",),
    backward=lambda g, needs: [zeros_of(g) for _ in needs],
)


def _range_of(values: Array) -> tuple[Any, Any]:
    """The extremes; zeros if there are no values."""
    return range_of(values) if values.size else (0, 0)


def _check(parameter: Any, check: Callable[[Array, str], None], op: str) -> None:
    """Of a number or a tensor."""
    if isinstance(parameter, TensorBase):
        checked(parameter, check, op)  # type: ignore[arg-type]
    else:
        check(np.asarray(parameter), op)


def _check_std(std: Array, op: str) -> None:
    least, _ = _range_of(std)
    if not least >= 0:
        raise RuntimeError(f"{op}: std must be 0 or more, got {least}")


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal samples. Their gradient is 0; for one that is not, compute `mean + std * randn_like(std)`."""
    _check(std, _check_std, "normal")
    if not isinstance(mean, TensorBase) and not isinstance(std, TensorBase):
        if size is None:
            raise TypeError("normal: with numbers for both mean and std, pass size too")
        shape, spread, middle = shape_option("normal", (size,)), float(std), float(mean)

        def fill(source: np.random.Generator, out: Array) -> None:
            _fill_normal(source, out)
            out[...] = quiet().run(lambda: out * spread + middle)

        return finish("normal", _drawn(shape, _float_dtype("normal", options), generator, fill), options)
    if size is not None or options:
        raise TypeError("normal: a tensor for mean or std decides the shape, dtype and device; pass none of those")
    centre, scale = promoted_tensors("normal", mean, std, to_float=True)
    shape = broadcast_shape("normal", centre._data.shape, scale._data.shape)
    standard = randn(shape, generator=generator, dtype=centre.dtype, device=centre._device)
    return _sampled(standard * scale.detach() + centre.detach(), centre, scale)


def _check_probabilities(p: Array, op: str) -> None:
    low, high = _range_of(p)
    if not 0 <= low <= high <= 1:
        raise RuntimeError(f"{op}: probabilities must be from 0 to 1, got values from {low} to {high}")


def _trials(op: str, p: Tensor | float, input: Tensor, generator: Generator | None) -> Tensor:
    _check(p, _check_probabilities, op)
    return rand_like(input, generator=generator, dtype=float64) < p


def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability that each element gives, or with `p`, else 0."""
    dtype = (float_data_of if p is None else data_of)(input, "bernoulli").dtype
    return _sampled(_trials("bernoulli", input if p is None else p, input, generator).to(dtype), input)


def _draws_with_replacement(weights: Tensor, uniform: Tensor) -> Tensor:
    # Dividing by the last sum makes the end exactly 1, which no draw reaches, so a weight of 0 is never chosen.
    running = weights.cumsum(-1)
    return searchsorted(running / running[..., -1:], uniform, right=True)


def are_weights(weights: Array) -> bool:
    """For kernels: whether all are finite and not negative, with a positive one in each row."""
    low, high = _range_of(weights)
    if not 0 <= low <= high < np.inf:
        return False
    if not weights.size:
        return 0 in weights.shape[:-1]
    return bool(range_of(greatest(weights, (weights.ndim - 1,), True))[0] > 0)


def _check_weights(weights: Array) -> None:
    if not are_weights(weights):
        low, high = _range_of(weights)
        raise RuntimeError(
            "multinomial: weights must be finite and not negative, with a positive one in each row; "
            f"got values from {low} to {high}"
        )


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn from each row of weights, in proportion to them."""
    data, count = float_data_of(input, "multinomial"), as_int(num_samples, "multinomial", "num_samples")
    if data.ndim not in (1, 2) or count <= 0 or (count > data.shape[-1] and not replacement):
        raise RuntimeError(
            f"multinomial: cannot draw {count} from shape {data.shape}; the weights must be a vector or a matrix, "
            "and the count positive and, without replacement, at most the length of a row"
        )
    weights = checked(input, _check_weights).double()
    if replacement:
        uniform = rand(*data.shape[:-1], count, generator=generator, dtype=float64, device=input._device)
        return _draws_with_replacement(weights, uniform)
    # A race of exponential clocks, each as fast as its weight.
    waits = -(-rand_like(weights, generator=generator)).log1p()
    return (weights / waits).nan_to_num().topk(count).indices


def seed_for(input: Tensor, generator: Generator | None) -> Tensor:
    """The draw for a sampler whose use of the stream depends on its parameters, which only a kernel may see."""
    return randint(2**63 - 1, (2,), generator=generator, device=input._device)


def drawn_from(seed: Array, parameter: Array, sample: Callable[[np.random.Generator, Array], Array]) -> Array:
    """For kernels: `sample(source, piece)` for each piece of the parameter, in its dtype."""
    source, values = np.random.default_rng(on_host(seed).tolist()), on_host(parameter)
    result = np.empty(values.shape, values.dtype)
    for piece in blocks(values.shape, _PIECE // 8):
        result[piece] = sample(source, values[piece])
    return np.asarray(result, like=parameter)


def _check_rates(rates: Array) -> None:
    low, high = map(float, _range_of(rates))
    if not 0 <= low <= high <= _LARGEST_RATE:
        raise RuntimeError(f"poisson: rates must be from 0 to {_LARGEST_RATE:g}, got values from {low} to {high}")


_counts = Op("poisson", lambda rates, seed: drawn_from(seed, rates, np.random.Generator.poisson))


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson counts, at the rate that each element gives and in its dtype."""
    float_data_of(input, "poisson")
    return _sampled(_counts(checked(input, _check_rates), seed_for(input, generator)), input)


def _last_below(bound: float, dtype: DType) -> float:
    nearest = dtype.type(bound)
    return float(nearest if float(nearest) < bound else np.nextafter(nearest, dtype.type(-np.inf)))


def uniform_(input: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None, **ends: float) -> Tensor:
    """Fill with samples uniform on [a, b). The ends may also be named `from` and `to`."""
    dtype = float_data_of(input, "uniform_").dtype
    low, high = float(ends.pop("from", a)), float(ends.pop("to", b))
    if ends:
        raise TypeError(f"uniform_: unexpected keyword {min(ends)!r}; it takes from, to and generator")
    if not low <= high:
        raise RuntimeError(f"uniform_: the range must not run backward, got {low} to {high}")
    if not max(-low, high, high - low) <= float(np.finfo(dtype).max):
        raise RuntimeError(f"uniform_: the range from {low} to {high} is too wide for {dtype}; narrow it")
    samples = rand_like(input, generator=generator, dtype=float32 if dtype == float16 else dtype) * (high - low) + low
    last = max(low, quiet().run(_last_below, high, dtype))  # rounding can carry a sample up to the open end
    return overwrite("uniform_", input, samples.clamp_max(last))


def normal_(input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal samples."""
    float_data_of(input, "normal_")
    _check(std, _check_std, "normal_")
    return overwrite("normal_", input, randn_like(input, generator=generator) * std + mean)


def exponential_(input: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential samples of rate `lambd`."""
    float_data_of(input, "exponential_")
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be positive, got {lambd}")
    return overwrite("exponential_", input, (-rand_like(input, generator=generator, dtype=float64)).log1p() / -lambd)


def bernoulli_(input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, else 0."""
    return overwrite("bernoulli_", input, _trials("bernoulli_", p, input, generator))


def random_(
    input: Tensor, low: int | None = None, to: int | EllipsisType | None = ..., *, generator: Generator | None = None
) -> Tensor:
    """Fill with uniform integers: `random_([[low,] to])`, from 0 by default.

    With no `to`, or with None for it, they go up to the most that the dtype holds.
    """
    first, last = (None, low) if to is ... else (low, to)
    first = 0 if first is None else first
    last = _integer_range(data_of(input, "random_").dtype)[1] if last is None else last
    return overwrite(
        "random_", input, _integers("random_", first, last, input._data.shape, generator, like("random_", input, {}))
    )
