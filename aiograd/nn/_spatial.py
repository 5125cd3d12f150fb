"""Convolutions and pooling as layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Unpack

from aiograd._ops.core.arguments import as_ints
from aiograd._ops.nn.windows import Sizes, Windows, spatial_size
from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn._module import Module
from aiograd.nn._stateless import OneInput, Stateless
from aiograd.nn._weights import Placement, add_weight, check_choice, fill_uniform
from aiograd.nn.parameter import Parameter


class _Filters(Module):
    """What convolutions of any rank share, plain or transposed."""

    transposed = False
    weight: Parameter
    bias: Parameter | None
    _dims: ClassVar[int]
    _convolve: ClassVar[Callable[..., Tensor]]
    _shown: ClassVar[tuple[str, ...]] = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "bias",
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: groups={groups} must divide both {in_channels} and {out_channels} channels")
        check_choice(self, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = self._per_dim("kernel_size", kernel_size)
        self.stride = self._per_dim("stride", stride)
        self.dilation = self._per_dim("dilation", dilation)
        self.padding = padding if isinstance(padding, str) else self._per_dim("padding", padding)
        self.padding_mode = padding_mode
        if isinstance(padding, str):
            check_choice(self, "padding", padding, ("same", "valid"))
        if padding == "same" and set(self.stride) != {1}:
            raise ValueError(f"{name}: padding='same' needs stride 1, got {stride}; give the padding as a number")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        add_weight(self, "weight", (first, second // groups, *self.kernel_size), placement)
        add_weight(self, "bias", (out_channels,), placement, bias)
        self.reset_parameters()

    def _per_dim(self, name: str, given: Sizes) -> tuple[int, ...]:
        sizes = as_ints((given,), type(self).__name__, name)
        if len(sizes) not in (1, self._dims):
            raise ValueError(f"{type(self).__name__}: {name} must be one integer or {self._dims}, got {given}")
        return sizes * (self._dims // len(sizes))

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        fill_uniform(math.prod(self.weight.shape[1:]), self.weight, self.bias)


class _Conv(_Filters):
    """A plain convolution."""

    def _margins(self) -> list[int]:
        """The padding in the order that `pad` takes: last dimension first, before and after."""
        if not isinstance(self.padding, str):
            return [size for size in reversed(self.padding) for _ in range(2)]
        totals = [step * (size - 1) * (self.padding == "same") for size, step in zip(self.kernel_size, self.dilation)]
        return [size for total in reversed(totals) for size in (total // 2, total - total // 2)]

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses call this with weights of their own making, or override it."""
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        return type(self)._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """Cross-correlation over (batch, channels, length)."""

    _dims, _convolve = 1, F.conv1d


class Conv2d(_Conv):
    """Cross-correlation over (batch, channels, height, width)."""

    _dims, _convolve = 2, F.conv2d


class Conv3d(_Conv):
    """Cross-correlation over (batch, channels, depth, height, width)."""

    _dims, _convolve = 3, F.conv3d


class _ConvTranspose(_Filters):
    """With a stride, several sizes convolve to the same one; `output_padding` or a call's `output_size` picks one."""

    transposed = True
    padding: tuple[int, ...]
    _shown = (*_Filters._shown[:5], "output_padding", *_Filters._shown[5:])

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        **placement: Unpack[Placement],
    ) -> None:
        check_choice(self, "padding_mode", padding_mode, ("zeros",))
        geometry = kernel_size, stride, self._per_dim("padding", padding), dilation
        super().__init__(in_channels, out_channels, *geometry, groups, bias, padding_mode, **placement)
        self.output_padding = self._per_dim("output_padding", output_padding)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        name = type(self).__name__
        size, asked = spatial_size(name, input, self._dims), as_ints((output_size,), name, "output_size")
        asked = asked[-self._dims :] if len(asked) == input.ndim else asked
        spans = Windows(self.kernel_size, self.stride, self.dilation, self.padding, size).span()
        least = tuple(span - 2 * pad for span, pad in zip(spans, self.padding))
        extras = [wanted - smallest for wanted, smallest in zip(asked, least)]
        if len(asked) != self._dims or not all(0 <= extra < step for extra, step in zip(extras, self.stride)):
            most = tuple(smallest + step - 1 for smallest, step in zip(least, self.stride))
            raise ValueError(
                f"{name}: for an input of size {size}, output_size must be from {least} to {most}; got {asked}"
            )
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        options = self.stride, self.padding, extras, self.groups, self.dilation
        return type(self)._convolve(input, self.weight, self.bias, *options)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`, which with a stride lengthens its input."""

    _dims, _convolve = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`, which with a stride enlarges an image."""

    _dims, _convolve = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`, which with a stride enlarges a volume."""

    _dims, _convolve = 3, F.conv_transpose3d


class _MaxPool(OneInput):
    """What max pooling of any rank shares."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        window = _window(kernel_size, stride, padding, ceil_mode)
        super().__init__(**window, dilation=dilation, return_indices=return_indices)


def _window(kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> dict[str, Sizes]:
    stride = kernel_size if stride is None else stride
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The largest value in each window of the last dimension."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest value in each window of the last two dimensions."""


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """The largest value in each window of the last three dimensions."""


class _MaxUnpool(Stateless):
    """What unpooling of any rank shares."""

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._call(input, indices, output_size=output_size)


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d):
    """Puts the results of `MaxPool1d` back at their indices, among zeros."""


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d):
    """Puts the results of `MaxPool2d` back at their indices, among zeros."""


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d):
    """Puts the results of `MaxPool3d` back at their indices, among zeros."""


class AvgPool1d(OneInput, function=F.avg_pool1d):
    """The mean of each window of the last dimension."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(**_window(kernel_size, stride, padding, ceil_mode), count_include_pad=count_include_pad)


class _AvgPool(OneInput):
    """What average pooling of images and of volumes shares."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        window = _window(kernel_size, stride, padding, ceil_mode)
        super().__init__(**window, count_include_pad=count_include_pad, divisor_override=divisor_override)


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """The mean of each window of the last two dimensions."""


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    """The mean of each window of the last three dimensions."""


class _AdaptivePool(OneInput):
    """Pooling to a given size."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptivePool, function=F.adaptive_avg_pool1d):
    """Means of windows chosen so that the last dimension becomes `output_size`."""


class AdaptiveAvgPool2d(_AdaptivePool, function=F.adaptive_avg_pool2d):
    """Means of windows chosen so that the last two dimensions become `output_size`."""


class AdaptiveAvgPool3d(_AdaptivePool, function=F.adaptive_avg_pool3d):
    """Means of windows chosen so that the last three dimensions become `output_size`."""


class _AdaptiveMaxPool(OneInput):
    """Max pooling to a given size."""

    def __init__(self, output_size: int | Sequence[int | None], return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    """Maxima of windows chosen so that the last dimension becomes `output_size`."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    """Maxima of windows chosen so that the last two dimensions become `output_size`."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, function=F.adaptive_max_pool3d):
    """Maxima of windows chosen so that the last three dimensions become `output_size`."""
