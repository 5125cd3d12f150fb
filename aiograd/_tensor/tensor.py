"""`Tensor`: every op bound as a method. Each is the function behind `aiograd.<name>`, without `out=`."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from aiograd._graph.base import TensorBase, values_of
from aiograd._ops import (
    arithmetic,
    choices,
    comparison,
    copies,
    distances,
    factories,
    gathering,
    indexing,
    inspecting,
    matrix_functions,
    ordering,
    pasting,
    products,
    random,
    rearranging,
    reductions,
    row_writes,
    scans,
    searching,
    special,
    statistics,
    strided_views,
    unary,
    views,
)
from aiograd._ops import softmax as softmax_ops
from aiograd._ops.core.inplace import inplace
from aiograd._ops.core.promotion import OPERAND_TYPES, cast
from aiograd._ops.core.view_link import retyped
from aiograd._ops.linalg import determinants, exponential, solving
from aiograd._ops.restriding import restriding
from aiograd._tensor import (  # noqa: F401  (importing a module of adapters registers them)
    numpy_dispatch,
    numpy_elementwise,
    numpy_linalg,
    numpy_masked,
    numpy_products,
    numpy_reductions,
    numpy_shapes,
)
from aiograd._tensor.history import Differentiable
from aiograd._tensor.sparse import Sparse
from aiograd._tensor.typed_constructors import construct, convert_type
from aiograd._tensor.values import Values
from aiograd._values import dtypes
from aiograd._values.devices import DeviceLike
from aiograd._values.dtypes import DType


def _operator(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def operator(self: Tensor, other: Any) -> Any:
        return function(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    return operator


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return _operator(lambda self, other: function(other, self))


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return cast(self, dtype)

    convert.__doc__ = f"The tensor as {dtype}."
    return convert


class Tensor(Values, Sparse):
    """An array that remembers how it was computed. Make one with `aiograd.tensor` or another factory."""

    __slots__ = ()
    __module__ = "aiograd"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """`Tensor(data)` gives the default float dtype; `Tensor(2, 3)` unset values; `Tensor(tensor)` an alias."""
        device = kwargs.pop("device", None)
        if kwargs:
            raise TypeError(
                f"{cls.__name__}: the only keyword is device, got {list(kwargs)}; use aiograd.tensor(data, ...)"
            )
        dtype = args[0].dtype if args and isinstance(args[0], Tensor) else dtypes.get_default_dtype()
        return retyped(construct(cls.__name__, args, dtype, device), cls)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Ops on a subclass give that subclass, unless it or a parent of it (as `Parameter` does) asks for Tensor.
        if not cls._gives_plain_results:
            cls._result_class = cls

    _gives_plain_results = False

    __hash__ = object.__hash__
    __array_priority__ = 1000
    __pandas_priority__ = 5000  # above a frame's, so that pandas leaves `column * tensor` to the tensor
    __array_ufunc__ = numpy_masked.ArrayUfunc()
    _mask = numpy_masked.NoMask()
    __array_function__ = numpy_dispatch.array_function

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __add__ = __radd__ = arithmetic.add_operator
    __mul__ = __rmul__ = arithmetic.mul_operator
    __sub__, __rsub__ = arithmetic.sub_operator, arithmetic.rsub_operator
    __truediv__, __rtruediv__ = arithmetic.div_operator, arithmetic.rdiv_operator
    __pow__, __rpow__ = arithmetic.pow_operator, _reflected(arithmetic.pow)
    __matmul__ = _operator(numpy_products.matmul_operator)
    __rmatmul__ = _reflected(numpy_products.matmul_operator)
    __floordiv__, __rfloordiv__ = _operator(arithmetic.floor_divide), _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = _operator(arithmetic.remainder), _reflected(arithmetic.remainder)
    __lshift__, __rlshift__ = _operator(comparison.bitwise_left_shift), _reflected(comparison.bitwise_left_shift)
    __rshift__, __rrshift__ = _operator(comparison.bitwise_right_shift), _reflected(comparison.bitwise_right_shift)
    __pos__ = unary.positive
    __neg__ = unary.neg
    __abs__ = unary.abs
    __invert__ = comparison.bitwise_not
    __and__ = __rand__ = _operator(comparison.bitwise_and)
    __or__ = __ror__ = _operator(comparison.bitwise_or)
    __xor__ = __rxor__ = _operator(comparison.bitwise_xor)
    __lt__ = _operator(comparison.lt)
    __le__ = _operator(comparison.le)
    __gt__ = _operator(comparison.gt)
    __ge__ = _operator(comparison.ge)
    if TYPE_CHECKING:  # pyright takes an assigned `__eq__` to return a bool

        def __eq__(self, other: Any) -> Tensor: ...  # type: ignore[override]
        def __ne__(self, other: Any) -> Tensor: ...  # type: ignore[override]
    else:
        __eq__, __ne__ = _operator(comparison.eq), _operator(comparison.ne)

    add, add_ = arithmetic.add, inplace(arithmetic.add)
    addcdiv, addcdiv_ = arithmetic.addcdiv, inplace(arithmetic.addcdiv)
    addcmul, addcmul_ = arithmetic.addcmul, inplace(arithmetic.addcmul)
    atan2, atan2_ = arithmetic.atan2, inplace(arithmetic.atan2)
    copysign, copysign_ = arithmetic.copysign, inplace(arithmetic.copysign)
    div, div_ = arithmetic.div, inplace(arithmetic.div)
    float_power, float_power_ = arithmetic.float_power, inplace(arithmetic.float_power)
    floor_divide, floor_divide_ = arithmetic.floor_divide, inplace(arithmetic.floor_divide)
    fmod, fmod_ = arithmetic.fmod, inplace(arithmetic.fmod)
    hypot, hypot_ = arithmetic.hypot, inplace(arithmetic.hypot)
    ldexp, ldexp_ = arithmetic.ldexp, inplace(arithmetic.ldexp)
    lerp, lerp_ = arithmetic.lerp, inplace(arithmetic.lerp)
    logaddexp = arithmetic.logaddexp
    logaddexp2 = arithmetic.logaddexp2
    mul, mul_ = arithmetic.mul, inplace(arithmetic.mul)
    nextafter, nextafter_ = arithmetic.nextafter, inplace(arithmetic.nextafter)
    pow, pow_ = arithmetic.pow, inplace(arithmetic.pow)
    remainder, remainder_ = arithmetic.remainder, inplace(arithmetic.remainder)
    sub, sub_ = arithmetic.sub, inplace(arithmetic.sub)
    xlogy, xlogy_ = arithmetic.xlogy, inplace(arithmetic.xlogy)

    clamp, clamp_ = choices.clamp, inplace(choices.clamp)
    clamp_max, clamp_max_ = choices.clamp_max, inplace(choices.clamp_max)
    clamp_min, clamp_min_ = choices.clamp_min, inplace(choices.clamp_min)
    fmax = choices.fmax
    fmin = choices.fmin
    masked_fill, masked_fill_ = choices.masked_fill, inplace(choices.masked_fill)
    maximum = choices.maximum
    minimum = choices.minimum

    abs, abs_ = unary.abs, inplace(unary.abs)
    acos, acos_ = unary.acos, inplace(unary.acos)
    acosh, acosh_ = unary.acosh, inplace(unary.acosh)
    asin, asin_ = unary.asin, inplace(unary.asin)
    asinh, asinh_ = unary.asinh, inplace(unary.asinh)
    atan, atan_ = unary.atan, inplace(unary.atan)
    atanh, atanh_ = unary.atanh, inplace(unary.atanh)
    ceil, ceil_ = unary.ceil, inplace(unary.ceil)
    cos, cos_ = unary.cos, inplace(unary.cos)
    cosh, cosh_ = unary.cosh, inplace(unary.cosh)
    deg2rad, deg2rad_ = unary.deg2rad, inplace(unary.deg2rad)
    exp, exp_ = unary.exp, inplace(unary.exp)
    exp2, exp2_ = unary.exp2, inplace(unary.exp2)
    expm1, expm1_ = unary.expm1, inplace(unary.expm1)
    floor, floor_ = unary.floor, inplace(unary.floor)
    frac, frac_ = unary.frac, inplace(unary.frac)
    log, log_ = unary.log, inplace(unary.log)
    log10, log10_ = unary.log10, inplace(unary.log10)
    log1p, log1p_ = unary.log1p, inplace(unary.log1p)
    log2, log2_ = unary.log2, inplace(unary.log2)
    logit, logit_ = unary.logit, inplace(unary.logit)
    nan_to_num, nan_to_num_ = unary.nan_to_num, inplace(unary.nan_to_num)
    neg, neg_ = unary.neg, inplace(unary.neg)
    positive = unary.positive
    rad2deg, rad2deg_ = unary.rad2deg, inplace(unary.rad2deg)
    reciprocal, reciprocal_ = unary.reciprocal, inplace(unary.reciprocal)
    relu, relu_ = unary.relu, inplace(unary.relu)
    round, round_ = unary.round, inplace(unary.round)
    rsqrt, rsqrt_ = unary.rsqrt, inplace(unary.rsqrt)
    sigmoid, sigmoid_ = unary.sigmoid, inplace(unary.sigmoid)
    sign, sign_ = unary.sign, inplace(unary.sign)
    sin, sin_ = unary.sin, inplace(unary.sin)
    sinh, sinh_ = unary.sinh, inplace(unary.sinh)
    sqrt, sqrt_ = unary.sqrt, inplace(unary.sqrt)
    square, square_ = unary.square, inplace(unary.square)
    tan, tan_ = unary.tan, inplace(unary.tan)
    tanh, tanh_ = unary.tanh, inplace(unary.tanh)
    trunc, trunc_ = unary.trunc, inplace(unary.trunc)

    digamma, digamma_ = special.digamma, inplace(special.digamma)
    erf, erf_ = special.erf, inplace(special.erf)
    erfc, erfc_ = special.erfc, inplace(special.erfc)
    erfinv, erfinv_ = special.erfinv, inplace(special.erfinv)
    i0, i0_ = special.i0, inplace(special.i0)
    lgamma, lgamma_ = special.lgamma, inplace(special.lgamma)
    mvlgamma, mvlgamma_ = special.mvlgamma, inplace(special.mvlgamma)
    sinc, sinc_ = special.sinc, inplace(special.sinc)

    allclose = comparison.allclose
    bitwise_and, bitwise_and_ = comparison.bitwise_and, inplace(comparison.bitwise_and)
    bitwise_left_shift, bitwise_left_shift_ = comparison.bitwise_left_shift, inplace(comparison.bitwise_left_shift)
    bitwise_not, bitwise_not_ = comparison.bitwise_not, inplace(comparison.bitwise_not)
    bitwise_or, bitwise_or_ = comparison.bitwise_or, inplace(comparison.bitwise_or)
    bitwise_right_shift, bitwise_right_shift_ = comparison.bitwise_right_shift, inplace(comparison.bitwise_right_shift)
    bitwise_xor, bitwise_xor_ = comparison.bitwise_xor, inplace(comparison.bitwise_xor)
    eq, eq_ = comparison.eq, inplace(comparison.eq)
    equal = comparison.equal
    ge, ge_ = comparison.ge, inplace(comparison.ge)
    gt, gt_ = comparison.gt, inplace(comparison.gt)
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    isneginf = comparison.isneginf
    isposinf = comparison.isposinf
    le, le_ = comparison.le, inplace(comparison.le)
    logical_and, logical_and_ = comparison.logical_and, inplace(comparison.logical_and)
    logical_not, logical_not_ = comparison.logical_not, inplace(comparison.logical_not)
    logical_or, logical_or_ = comparison.logical_or, inplace(comparison.logical_or)
    logical_xor, logical_xor_ = comparison.logical_xor, inplace(comparison.logical_xor)
    lt, lt_ = comparison.lt, inplace(comparison.lt)
    ne, ne_ = comparison.ne, inplace(comparison.ne)
    signbit = comparison.signbit

    all = reductions.all
    any = reductions.any
    count_nonzero = reductions.count_nonzero
    mean = reductions.mean
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    prod = reductions.prod
    std = reductions.std
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    var = reductions.var

    cumprod, cumprod_ = scans.cumprod, inplace(scans.cumprod)
    cumsum, cumsum_ = scans.cumsum, inplace(scans.cumsum)
    diff = scans.diff
    logcumsumexp = scans.logcumsumexp

    log_softmax = softmax_ops.log_softmax
    logsumexp = softmax_ops.logsumexp
    softmax = softmax_ops.softmax

    amax = ordering.amax
    amin = ordering.amin
    aminmax = ordering.aminmax
    argmax = ordering.argmax
    argmin = ordering.argmin
    argsort = ordering.argsort
    cummax = ordering.cummax
    cummin = ordering.cummin
    kthvalue = ordering.kthvalue
    max = ordering.max
    median = ordering.median
    min = ordering.min
    mode = ordering.mode
    nanmedian = ordering.nanmedian
    sort = ordering.sort
    topk = ordering.topk

    argwhere = searching.argwhere
    nonzero = searching.nonzero

    addbmm, addbmm_ = products.addbmm, inplace(products.addbmm)
    addmm, addmm_ = products.addmm, inplace(products.addmm)
    addmv, addmv_ = products.addmv, inplace(products.addmv)
    addr, addr_ = products.addr, inplace(products.addr)
    baddbmm, baddbmm_ = products.baddbmm, inplace(products.baddbmm)
    bmm = products.bmm
    dot = products.dot
    inner = products.inner
    kron = products.kron
    matmul = products.matmul
    mm = products.mm
    mv = products.mv
    outer = products.outer
    vdot = products.vdot

    broadcast_to = views.broadcast_to
    chunk = views.chunk
    dsplit = views.dsplit
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    hsplit = views.hsplit
    movedim = views.movedim
    permute = views.permute
    ravel = views.ravel
    reshape = views.reshape
    reshape_as = views.reshape_as
    split_with_sizes = views.split_with_sizes
    squeeze = views.squeeze
    swapaxes = views.swapaxes
    t = views.t
    tensor_split = views.tensor_split
    transpose = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unsqueeze = views.unsqueeze
    view = views.view
    view_as = views.view_as
    vsplit = views.vsplit

    as_strided = strided_views.as_strided
    diag = strided_views.diag
    diag_embed = strided_views.diag_embed
    diagflat = strided_views.diagflat
    diagonal = strided_views.diagonal
    fill_diagonal_ = strided_views.fill_diagonal_
    trace = strided_views.trace
    unfold = strided_views.unfold

    flip = rearranging.flip
    fliplr = rearranging.fliplr
    flipud = rearranging.flipud
    repeat = rearranging.repeat
    repeat_interleave = rearranging.repeat_interleave
    roll = rearranging.roll
    rot90 = rearranging.rot90
    tile = rearranging.tile
    tril, tril_ = rearranging.tril, inplace(rearranging.tril)
    triu, triu_ = rearranging.triu, inplace(rearranging.triu)

    index_put = indexing.index_put
    index_put_ = indexing.index_put_
    narrow = indexing.narrow
    select = indexing.select

    gather = gathering.gather
    index_add, index_add_ = gathering.index_add, row_writes.index_add_
    index_copy, index_copy_ = gathering.index_copy, row_writes.index_copy_
    index_fill, index_fill_ = gathering.index_fill, row_writes.index_fill_
    index_reduce, index_reduce_ = gathering.index_reduce, inplace(gathering.index_reduce)
    index_select = gathering.index_select
    masked_scatter, masked_scatter_ = gathering.masked_scatter, row_writes.masked_scatter_
    masked_select = gathering.masked_select
    put, put_ = gathering.put, inplace(gathering.put)
    scatter, scatter_ = gathering.scatter, row_writes.scatter_
    scatter_add, scatter_add_ = gathering.scatter_add, row_writes.scatter_add_
    scatter_reduce, scatter_reduce_ = gathering.scatter_reduce, row_writes.scatter_reduce_
    take = gathering.take
    take_along_dim = gathering.take_along_dim

    diagonal_scatter = pasting.diagonal_scatter
    select_scatter = pasting.select_scatter
    slice_scatter = pasting.slice_scatter

    clone = copies.clone
    contiguous = copies.contiguous
    copy_ = copies.copy_
    detach = copies.detach
    fill_ = copies.fill_
    zero_ = copies.zero_

    new_empty = factories.new_empty
    new_full = factories.new_full
    new_ones = factories.new_ones
    new_tensor = factories.new_tensor
    new_zeros = factories.new_zeros

    bernoulli = random.bernoulli
    bernoulli_ = random.bernoulli_
    exponential_ = random.exponential_
    multinomial = random.multinomial
    normal_ = random.normal_
    random_ = random.random_
    uniform_ = random.uniform_

    is_complex = inspecting.is_complex

    dist = distances.dist
    norm = distances.norm
    renorm, renorm_ = distances.renorm, inplace(distances.renorm)

    bincount = statistics.bincount
    corrcoef = statistics.corrcoef
    cov = statistics.cov
    nanquantile = statistics.nanquantile
    quantile = statistics.quantile
    unique = statistics.unique

    cholesky_inverse = matrix_functions.cholesky_inverse
    cholesky_solve = matrix_functions.cholesky_solve
    cross = matrix_functions.cross
    inverse = matrix_functions.inverse
    logdet = matrix_functions.logdet
    pinverse = matrix_functions.pinverse
    triangular_solve = matrix_functions.triangular_solve

    det = determinants.det
    slogdet = determinants.slogdet

    matrix_exp = exponential.matrix_exp
    matrix_power = solving.matrix_power

    absolute, absolute_ = abs, abs_
    arccos, arccos_ = acos, acos_
    arccosh, arccosh_ = acosh, acosh_
    arcsin, arcsin_ = asin, asin_
    arcsinh, arcsinh_ = asinh, asinh_
    arctan, arctan_ = atan, atan_
    arctan2, arctan2_ = atan2, atan2_
    arctanh, arctanh_ = atanh, atanh_
    clip, clip_ = clamp, clamp_
    divide, divide_ = div, div_
    true_divide, true_divide_ = div, div_
    multiply, multiply_ = mul, mul_
    subtract, subtract_ = sub, sub_
    negative, negative_ = neg, neg_
    greater, greater_ = gt, gt_
    greater_equal, greater_equal_ = ge, ge_
    less, less_ = lt, lt_
    less_equal, less_equal_ = le, le_
    not_equal, not_equal_ = ne, ne_
    moveaxis = movedim
    nelement, ndimension = Values.numel, Values.dim
    swapdims = transpose
    sgn, sgn_ = sign, sign_

    where = choices.where_method
    split = views.split_method
    squeeze_, unsqueeze_ = restriding(views.squeeze), restriding(views.unsqueeze)
    t_, transpose_ = restriding(views.t), restriding(views.transpose)

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = add_, sub_, mul_, div_, pow_
    __ifloordiv__, __imod__ = floor_divide_, remainder_
    __iand__, __ior__, __ixor__ = bitwise_and_, bitwise_or_, bitwise_xor_
    __ilshift__, __irshift__ = bitwise_left_shift_, bitwise_right_shift_

    @property
    def T(self) -> Tensor:
        """A view with the dimensions reversed."""
        return views.reversed_dims(self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        return views.transposed_matrices(self)

    @property
    def itemsize(self) -> builtins.int:
        """The bytes that one element takes."""
        return self.element_size()

    @property
    def nbytes(self) -> builtins.int:
        """The bytes that the elements take."""
        return self.numel() * self.element_size()

    def new(self, *args: Any, device: DeviceLike | None = None) -> Tensor:
        """A tensor of this dtype and by default this device, from data or, with unset values, from sizes."""
        return construct("new", args, self.dtype, self._device if device is None else device)

    def __contains__(self, element: Any) -> builtins.bool:
        return builtins.bool(comparison.eq(self, element).any())

    def __reversed__(self) -> Any:
        return rearranging.flip(self, 0)

    def __dlpack__(self, **options: Any) -> Any:
        if self.requires_grad:
            raise BufferError("__dlpack__: this tensor requires grad, which the export would lose; use .detach()")
        return values_of(self.detach()).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    # Last, because these names hide the built-in types from the rest of the class body.
    type = convert_type
    byte = _converter(dtypes.uint8)
    char = _converter(dtypes.int8)
    short = _converter(dtypes.int16)
    half = _converter(dtypes.float16)
    double = _converter(dtypes.float64)
    long = _converter(dtypes.int64)
    float = _converter(dtypes.float32)
    int = _converter(dtypes.int32)
    bool = _converter(dtypes.bool_)


TensorBase._result_class = Tensor


def _name_after_tensor(*bases: type) -> None:
    """Python's own messages, as for a wrong keyword or a coroutine never awaited, then name no private class."""
    for base in bases:
        for name, method in vars(base).items():
            if isinstance(method, FunctionType) and method.__qualname__ == f"{base.__name__}.{name}":
                method.__module__, method.__qualname__ = "aiograd", f"Tensor.{name}"  # pickle finds it by both


_name_after_tensor(Differentiable, Values, Sparse)
