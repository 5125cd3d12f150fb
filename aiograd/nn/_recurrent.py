"""RNN, LSTM and GRU, as single steps and as stacks that run over a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, Unpack, overload

from aiograd._ops.copies import cat, stack
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.factories import zeros
from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn._module import Module
from aiograd.nn._packed import PackedSequence, checked_batch_sizes
from aiograd.nn._weights import Placement, add_weight, check_choice, check_probability, fill_uniform

# The hidden state, then for an LSTM the cell state.
State: TypeAlias = Sequence[Tensor]


class _Weights(NamedTuple):
    """Of one layer in one direction, in PyTorch's order and by its names."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


class _Recurrent(Module):
    """The weights of `_gates` gates, laid out as in PyTorch."""

    _gates: ClassVar[int]
    _shown: ClassVar[tuple[str, ...]] = ("input_size", "hidden_size", "bias")

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        self._check_at_least_one(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias, self.proj_size = input_size, hidden_size, bias, proj_size

    def _check_at_least_one(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if as_int(size, type(self).__name__, name) < 1:
                raise ValueError(f"{type(self).__name__}: {name} must be at least 1, got {size}")

    def _state_widths(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _advance(self, from_input: Tensor, state: State, weights: _Weights) -> State:
        """One step in time. `from_input` is the input's share of the gates."""
        raise NotImplementedError

    def _add_weights(self, suffix: str, input_size: int, placement: Placement) -> None:
        gates = self._gates * self.hidden_size
        add_weight(self, f"weight_ih{suffix}", (gates, input_size), placement)
        add_weight(self, f"weight_hh{suffix}", (gates, self._state_widths()[0]), placement)
        add_weight(self, f"bias_ih{suffix}", (gates,), placement, self.bias)
        add_weight(self, f"bias_hh{suffix}", (gates,), placement, self.bias)
        add_weight(self, f"weight_hr{suffix}", (self.proj_size, self.hidden_size), placement, self.proj_size > 0)

    def _weights(self, suffix: str) -> _Weights:
        return _Weights(*(getattr(self, name + suffix) for name in _Weights._fields))

    def reset_parameters(self) -> None:
        """Draw new initial weights."""
        fill_uniform(self.hidden_size, *self.parameters())

    def _check_input(self, input: Tensor, dims: tuple[int, int]) -> None:
        name = type(self).__name__
        shape = data_of(input, name).shape
        if len(shape) not in dims:
            raise ValueError(f"{name}: the input must have {dims[0]} or {dims[1]} dimensions, got shape {shape}")
        if shape[-1] != self.input_size:
            raise RuntimeError(f"{name}: the input's last size must be input_size={self.input_size}, got shape {shape}")

    def _initial_state(self, given: Any, input: Tensor, leading: Sequence[int]) -> State:
        name, shapes = type(self).__name__, [(*leading, width) for width in self._state_widths()]
        if given is None:
            return [zeros(shape, dtype=input.dtype, device=input.device) for shape in shapes]
        state: State = given if isinstance(given, tuple | list) else [given]
        found = [data_of(part, name, "hx").shape for part in state]
        if found != shapes:
            expected, got = (" and ".join(map(str, each)) for each in (shapes, found))
            raise RuntimeError(f"{name}: for this input, hx must have shape {expected}, got {got}")
        return state


class _Elman(_Recurrent):
    """The cell of `RNN`."""

    _gates = 1

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        check_choice(self, "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity

    def _state_widths(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _advance(self, from_input: Tensor, state: State, weights: _Weights) -> State:
        total = from_input + F.linear(state[0], weights.weight_hh, weights.bias_hh)
        return (total.tanh() if self.nonlinearity == "tanh" else total.relu(),)


class _LongShortTermMemory(_Recurrent):
    """The cell of `LSTM`."""

    _gates = 4

    def _state_widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _advance(self, from_input: Tensor, state: State, weights: _Weights) -> State:
        hidden, cell = state
        gates = from_input + F.linear(hidden, weights.weight_hh, weights.bias_hh)
        write, keep, candidate, read = gates.chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * cell.tanh()
        return hidden if weights.weight_hr is None else F.linear(hidden, weights.weight_hr), cell


class _GatedRecurrentUnit(_Recurrent):
    """The cell of `GRU`."""

    _gates = 3

    def _state_widths(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _advance(self, from_input: Tensor, state: State, weights: _Weights) -> State:
        (hidden,), sizes = state, [2 * self.hidden_size, self.hidden_size]
        input_gates, input_new = from_input.split(sizes, -1)
        hidden_gates, hidden_new = F.linear(hidden, weights.weight_hh, weights.bias_hh).split(sizes, -1)
        reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
        candidate = (input_new + reset * hidden_new).tanh()
        return (candidate + keep * (hidden - candidate),)


def _for_user(state: State) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else [part.index_select(1, order) for part in state]


def _rejoined(running: State, resting: State) -> State:
    return [cat(parts) for parts in zip(running, resting)] if resting else running


class _Steps(NamedTuple):
    """Where the time steps lie: along dimension `time`, or packed, with `sizes` rows each."""

    time: int
    sizes: list[int] | None = None

    def cut(self, whole: Tensor) -> list[tuple[Tensor, int | None]]:
        """Each step, with its number of rows if that may vary."""
        if self.sizes is None:
            return [(step, None) for step in whole.unbind(self.time)]
        return list(zip(whole.split(self.sizes), self.sizes))

    def join(self, steps: list[Tensor]) -> Tensor:
        return stack(steps, self.time) if self.sizes is None else cat(steps)


class _Cell(_Recurrent):
    """One time step."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, **placement: Unpack[Placement]) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, placement)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> Any:
        """The next state, from an input of shape (batch, input_size) or (input_size,). `hx` defaults to zeros."""
        self._check_input(input, (1, 2))
        state, weights = self._initial_state(hx, input, input.shape[:-1]), self._weights("")
        return _for_user(self._advance(F.linear(input, weights.weight_ih, weights.bias_ih), state, weights))


class _Stack(_Recurrent):
    """Layers of cells over a whole sequence."""

    _shown: ClassVar[tuple[str, ...]] = (
        "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional"
    )  # fmt: skip

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(input_size, hidden_size, bias, proj_size)
        self._check_at_least_one(num_layers=num_layers)
        if proj_size and not (isinstance(self, _LongShortTermMemory) and 0 < proj_size < hidden_size):
            raise ValueError(f"{type(self).__name__}: proj_size={proj_size} needs an LSTM with a larger hidden_size")
        self.num_layers, self.batch_first, self.bidirectional = num_layers, batch_first, bidirectional
        self.dropout = check_probability(self, "dropout", dropout)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            width = len(self._directions) * self._state_widths()[0] if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", width, placement)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing, as the weights need no special layout. It is here for code written for PyTorch."""

    @overload
    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> tuple[Tensor, Any]: ...
    @overload
    def forward(self, input: PackedSequence, hx: Tensor | State | None = None) -> tuple[PackedSequence, Any]: ...
    def forward(self, input: Tensor | PackedSequence, hx: Tensor | State | None = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and the final state of each layer and direction.

        The input is (length, batch, input_size), with `batch_first` (batch, length, input_size), or without a batch.
        A `PackedSequence` gives a packed output, and each sequence's state at its own end.
        """
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx)
        self._check_input(input, (2, 3))
        time = 1 if self.batch_first and input.ndim == 3 else 0
        if not input.shape[time]:
            raise RuntimeError(f"{type(self).__name__}: the sequence is empty, of shape {tuple(input.shape)}")
        batch = input.shape[1 - time : 2 - time] if input.ndim == 3 else ()
        initial = self._initial_state(hx, input, (self.num_layers * len(self._directions), *batch))
        output, final = self._run(input, _Steps(time), initial)
        return output, _for_user(final)

    def _run_packed(self, packed: PackedSequence, hx: Tensor | State | None) -> tuple[PackedSequence, Any]:
        name, data = type(self).__name__, packed.data
        sizes = checked_batch_sizes(name, packed)
        if data.shape[1:] != (self.input_size,):
            raise RuntimeError(
                f"{name}: packed data must have shape (steps, input_size={self.input_size}), got {tuple(data.shape)}"
            )
        initial = self._initial_state(hx, data, (self.num_layers * len(self._directions), sizes[0]))
        output, final = self._run(data, _Steps(0, sizes), _reordered(initial, packed.sorted_indices))
        return packed._replace(data=output), _for_user(_reordered(final, packed.unsorted_indices))

    def _run(self, input: Tensor, steps: _Steps, initial: State) -> tuple[Tensor, State]:
        starts, ends = zip(*(part.unbind() for part in initial)), []
        for layer in range(self.num_layers):
            if layer:
                input = F.dropout(input, self.dropout, self.training)
            outputs = []
            for direction in self._directions:
                weights = self._weights(f"_l{layer}{direction}")
                output, end = self._scan(input, steps, -1 if direction else 1, next(starts), weights)
                outputs.append(output)
                ends.append(end)
            input = cat(outputs, -1) if self.bidirectional else outputs[0]
        return input, [stack(parts) for parts in zip(*ends)]

    def _scan(self, input: Tensor, steps: _Steps, stride: int, state: State, weights: _Weights) -> tuple[Tensor, State]:
        outputs, running = [], None
        resting: State = ()  # of the packed sequences that have ended or, going backward, are yet to start
        # The input's share of the gates for all steps is one large product, which is far quicker than many small.
        for from_input, rows in steps.cut(F.linear(input, weights.weight_ih, weights.bias_ih))[::stride]:
            if rows is not None and rows != running:
                state, resting = zip(*(part.split([rows, len(part) - rows]) for part in _rejoined(state, resting)))
                running = rows
            state = self._advance(from_input, state, weights)
            outputs.append(state[0])
        return steps.join(outputs[::stride]), _rejoined(state, resting)


class RNNCell(_Cell, _Elman):
    """One step of an `RNN`. Its state is one tensor."""

    _shown = (*_Cell._shown, "nonlinearity")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(input_size, hidden_size, bias, **placement)
        self._set_nonlinearity(nonlinearity)


class LSTMCell(_Cell, _LongShortTermMemory):
    """One step of an LSTM. Its state is the pair (hidden, cell)."""


class GRUCell(_Cell, _GatedRecurrentUnit):
    """One step of a GRU. Its state is one tensor."""


class RNN(_Stack, _Elman):
    """A recurrent network without gates (Elman), through "tanh" or "relu". Returns `output, hidden`."""

    _shown = (*_Stack._shown, "nonlinearity")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, **placement)
        self._set_nonlinearity(nonlinearity)


class LSTM(_Stack, _LongShortTermMemory):
    """Long short-term memory (Hochreiter and Schmidhuber). Returns `output, (hidden, cell)`."""


class GRU(_Stack, _GatedRecurrentUnit):
    """Gated recurrent units (Cho et al.). Returns `output, hidden`."""
