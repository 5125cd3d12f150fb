"""Linear layers, embeddings, dropout and reshaping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self, Unpack

from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn import init
from aiograd.nn._module import Module
from aiograd.nn._stateless import Stateless
from aiograd.nn._weights import Placement, add_weight, check_choice, check_placement, check_probability, fill_uniform
from aiograd.nn.parameter import Parameter


class Identity(Module):
    """Returns its input. It ignores its constructor's arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(Module):
    """`input @ weight.T + bias`, with `weight` of shape (out_features, in_features)."""

    weight: Parameter
    bias: Parameter | None
    _shown = ("in_features", "out_features", "bias")

    def __init__(self, in_features: int, out_features: int, bias: bool = True, **placement: Unpack[Placement]) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        add_weight(self, "weight", (out_features, in_features), placement)
        add_weight(self, "bias", (out_features,), placement, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        fill_uniform(self.in_features, self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Bilinear(Module):
    """`input1 @ weight[k] @ input2 + bias[k]` for each output k."""

    weight: Parameter
    bias: Parameter | None
    _shown = ("in1_features", "in2_features", "out_features", "bias")

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True, **placement: Unpack[Placement]
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        add_weight(self, "weight", (out_features, in1_features, in2_features), placement)
        add_weight(self, "bias", (out_features,), placement, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        fill_uniform(self.in1_features, self.weight, self.bias)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class _Table(Module):
    """A table of vectors, looked up by integer. The row `padding_idx` starts as zeros and gets no gradient."""

    sparse = False
    weight: Parameter
    _shown: ClassVar[tuple[str, ...]] = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        _weight: Tensor | None,
        placement: Placement,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise AssertionError(f"{name}: padding_idx={padding_idx} is outside the {num_embeddings} rows")
        self.num_embeddings, self.embedding_dim, self.sparse = num_embeddings, embedding_dim, sparse
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        shape = (num_embeddings, embedding_dim)
        if _weight is None:
            add_weight(self, "weight", shape, placement)
            self.reset_parameters()
            return
        check_placement(self, placement)
        if (given := data_of(_weight, name, "_weight").shape) != shape:
            raise AssertionError(f"{name}: _weight must have shape {shape}, got {given}; or use from_pretrained")
        self.weight = Parameter(_weight, requires_grad=_weight.is_floating_point())

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any) -> Self:
        """A table on the memory of `embeddings`. Further arguments are the constructor's, after the two sizes."""
        shape = data_of(embeddings, op := f"{cls.__name__}.from_pretrained", "embeddings").shape
        if len(shape) != 2:
            raise AssertionError(f"{op}: embeddings must have 2 dimensions, got shape {shape}")
        options["_weight"] = embeddings
        return cls(*shape, *args, **options).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0


class Embedding(_Table):
    """A table of vectors, looked up by integer. The row `padding_idx` starts as zeros and gets no gradient.

    With `sparse`, the gradient holds only the rows that were looked up, and a step changes only those.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, placement)
        if _freeze:
            self.weight.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, *options)


class EmbeddingBag(_Table):
    """The "sum", "mean" or "max" of each bag of rows of a table, as `functional.embedding_bag` gives it."""

    _shown = ("num_embeddings", "embedding_dim", "mode", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        check_choice(self, "mode", mode, ("sum", "mean", "max"))
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, placement)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse, per_sample_weights
        return F.embedding_bag(input, self.weight, offsets, *options, self.include_last_offset, self.padding_idx)


class _Dropout(Stateless):
    """It drops only while `training`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p=check_probability(self, "p", p), inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self._call(input, training=self.training)


class Dropout(_Dropout, function=F.dropout):
    """While training, zeroes each element with probability `p` and scales the rest up to keep the mean."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """`Dropout` of whole channels of (batch, channels, length)."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """`Dropout` of whole channels of (batch, channels, height, width)."""


class Dropout3d(_Dropout, function=F.dropout3d):
    """`Dropout` of whole channels of (batch, channels, depth, height, width)."""


class Flatten(Module):
    """Merges a range of dimensions: by default, all but the batch."""

    _shown = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits one dimension into several."""

    _shown = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)
