"""Transformers, packed sequences and parametrizations, with PyTorch's weights: outputs, gradients and errors."""

import inspect
import itertools

import numpy as np
import pytest
import torch

import aiograd
from tests.parity.test_nn import compare, normal

SOURCE, TARGET = normal(5, 2, 8), normal(3, 2, 8)
SOURCE_PADDING, TARGET_PADDING = np.arange(5) >= np.array([[5], [3]]), np.arange(3) >= np.array([[2], [3]])


def causal(queries, keys):
    return ~np.tri(queries, keys, dtype=bool)


def plain(value):
    """Comparable between the libraries."""
    if isinstance(value, torch.Tensor | aiograd.Tensor):
        array = value.detach().numpy()
        return str(array.dtype), array.shape, (array.round(4) if array.dtype.kind == "f" else array).tolist()
    if isinstance(value, dict):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    return (type(value).__name__, [*map(plain, value)]) if isinstance(value, list | tuple) else value


def outcome(expression, names):
    try:
        return plain(eval(expression, names))
    except (NameError, SyntaxError):
        raise
    except Exception as error:
        return type(error)


DECODER_CALLS = [
    ([TARGET, SOURCE], {}),
    ([TARGET, SOURCE, causal(3, 3), causal(3, 5), TARGET_PADDING, SOURCE_PADDING], {}),
    ([TARGET, SOURCE, normal(4, 3, 3), normal(3, 5)], {}),
    ([TARGET[:, 0], SOURCE[:, 0], causal(3, 3), causal(3, 5)], {"tgt_is_causal": True, "memory_is_causal": True}),
]


@pytest.mark.parametrize(("inputs", "call"), DECODER_CALLS)
@pytest.mark.parametrize("settings", [{}, {"activation": "gelu", "norm_first": True, "bias": False}])
def test_a_decoder(inputs, call, settings, tmp_path):
    def layer(lib):
        return lib.nn.TransformerDecoderLayer(8, 2, 5, 0.0, **settings)

    compare(layer, inputs, call, tmp_path / "w")
    compare(lambda lib: lib.nn.TransformerDecoder(layer(lib), 2, lib.nn.LayerNorm(8)), inputs, call, tmp_path / "w")


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer(batch_first, tmp_path):
    inputs = [each.swapaxes(0, 1) if batch_first else each for each in (SOURCE, TARGET)]
    inputs += [causal(5, 5), causal(3, 3), causal(3, 5), SOURCE_PADDING, TARGET_PADDING, SOURCE_PADDING]
    compare(lambda lib: lib.nn.Transformer(8, 2, 2, 1, 5, 0.0, batch_first=batch_first), inputs, {}, tmp_path / "w")


def test_a_transformers_initial_weights_and_arguments():
    ours, theirs = (lib.nn.Transformer(64, 2, 2, 2, 256, batch_first=True) for lib in (aiograd, torch))
    for (name, found), expected in zip(ours.state_dict().items(), theirs.state_dict().values(), strict=True):
        assert found.abs().max().item() == pytest.approx(expected.abs().max().item(), rel=0.25), name
    assert [name for name, _ in ours.named_modules()] == [name for name, _ in theirs.named_modules()]
    for name, method in itertools.product(
        ["Transformer", "TransformerDecoder", "TransformerDecoderLayer"], ["__init__", "forward"]
    ):
        ours, theirs = (
            [
                (key, each.default)
                for key, each in inspect.signature(getattr(getattr(lib.nn, name), method)).parameters.items()
                if key not in ("placement", "device", "dtype", "activation")
            ]
            for lib in (aiograd, torch)
        )
        assert ours == theirs


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 4, 1, 4], [5, 5, 5, 5]])
@pytest.mark.parametrize(
    ("name", "settings", "start"),
    [
        ("RNN", {"nonlinearity": "relu"}, None),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, normal(4, 4, 3)),
        ("GRU", {"num_layers": 2, "dropout": 1.0}, None),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}, (normal(4, 4, 2), normal(4, 4, 3))),
    ],
)
def test_a_recurrent_layer_on_a_packed_batch(name, settings, start, lengths, tmp_path):
    def build(lib):
        class Packing(getattr(lib.nn, name)):
            def forward(self, x, hx):
                rnn, first = lib.nn.utils.rnn, self.batch_first
                packed = rnn.pack_padded_sequence(x, lengths, first, lengths == sorted(lengths, reverse=True))
                output, end = super().forward(packed, hx)
                return output.data, end, rnn.pad_packed_sequence(output, first, -1.0, 6)[0]

        return Packing(2, 3, **settings)

    compare(build, [normal(4, 5, 2) if settings.get("batch_first") else normal(5, 4, 2), start], {}, tmp_path / "w")


def parametrizations(lib):
    class Scaled(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = lib.nn.Parameter(lib.tensor(2.0))

        def forward(self, x):
            return self.scale * x

        def right_inverse(self, x):
            return x / self.scale

    class Product(lib.nn.Module):
        def forward(self, a, b):
            return a * b

        def right_inverse(self, x):
            return x[:1] * 0 + 2, x / 2

    class Flat(lib.nn.Module):
        def forward(self, x):
            return x.reshape(2, 2)

        def right_inverse(self, x):
            return x.flatten()

    class Wide(lib.nn.Module):
        def forward(self, x):
            return x.double()

    def made(*chain, buffer=False, **options):
        module, weight = lib.nn.Module(), lib.tensor([[1.0, 2.0], [3.0, 4.0]])
        module.register_buffer("w", weight) if buffer else module.register_parameter("w", lib.nn.Parameter(weight))
        module.b = lib.nn.Parameter(lib.ones(1))
        for each in chain:
            lib.nn.utils.parametrize.register_parametrization(module, "w", each(), **options)
        return module

    def seen(module, *assigned):
        for value in assigned:
            module.w = value
        return type(module).__name__, module.w, dict(module.state_dict()), dict(module.named_parameters())

    return {"Scaled": Scaled, "Product": Product, "Flat": Flat, "Wide": Wide, "made": made, "seen": seen}


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, None])
def test_weight_norm(dim, tmp_path):
    def build(lib):
        weight_norm = lib.nn.utils.parametrizations.weight_norm
        return weight_norm(weight_norm(lib.nn.Conv1d(2, 3, 4), dim=dim), "bias")

    compare(build, [SOURCE], {}, tmp_path / "w")


def test_a_chain_on_a_recurrent_layer(tmp_path):
    def build(lib):
        layer, kinds = lib.nn.LSTM(8, 3), parametrizations(lib)
        for name in ("Product", "Scaled"):
            lib.nn.utils.parametrize.register_parametrization(layer, "weight_hh_l0", kinds[name]())
        return layer

    compare(build, [SOURCE], {}, tmp_path / "w")


EXPRESSIONS = """
nn.Transformer.generate_square_subsequent_mask(3)
nn.Transformer.generate_square_subsequent_mask(0, dtype=lib.float64)
nn.Transformer(4, 2, 1, 1, 4, batch_first=True)(lib.ones(3, 2, 4), lib.ones(2, 2, 4))
nn.Transformer(4, 2, 1, 1, 4, batch_first=True)(lib.ones(3, 2, 4), lib.ones(3, 2, 5))
nn.TransformerDecoderLayer(4, 2, activation="tanh")
pack(x, [2, 3], enforce_sorted=False)
pack(x, T([3.0, 2.0]))
pack(x, np.array([2, 2, 1]), True)
pack(x, [2, 3])
pack(x, [3, 0])
pack(x, [3])
pack(x[:0], [1, 1])
pack(x[0], [1, 1])
rnn.PackedSequence(x)
rnn.PackedSequence(x, T([3]), T([1, 2, 0])).long()
rnn.pad_packed_sequence(pack(x, [1, 2, 1], True, False), True, 7, 4)
rnn.pad_packed_sequence(pack(x.long(), [3, 1]), padding_value=1.7)
rnn.pad_packed_sequence(pack(x, [3, 1]), total_length=2)
rnn.pad_sequence([x, x[:1], x[:0]], True, -1, "left")
rnn.pad_sequence([x[:0], x[:0]])
rnn.pad_sequence(x)
rnn.pad_sequence([T([1]), T([1.5, 2])], padding_value=-1.0)
rnn.pad_sequence([T([True]), T([False, False])], padding_value=-1)
rnn.pad_sequence([])
rnn.pad_sequence([x, x.T])
rnn.pad_sequence([T(1.0)])
rnn.pad_sequence([x], padding_side="top")
rnn.unpad_sequence(x.clone(), T([0, 2]))
rnn.pack_sequence([x[:1], x, x[1:]], False)
rnn.unpack_sequence(rnn.pack_sequence([x[:1], x, x[1:]], False))
lib.autograd.grad((rnn.pad_sequence([leaf[:1], leaf], padding_side="left") * x[..., None]).sum(), leaf)
nn.GRU(1, 2)(pack(x, [3, 1]))
nn.GRU(1, 2)(pack(x[..., None], [3, 1]), lib.zeros(1, 3, 2))
seen(made(Scaled, Scaled))
seen(made(Scaled, Scaled), x[:2].clone())
seen(made(Product, Scaled), x[:2].clone())
seen(made(Product, buffer=True))
seen(made(Scaled, buffer=True), x[:2].clone())
seen(made(Flat), x[1:].clone())
seen(made(Wide))
seen(made(Scaled, Wide))
seen(made(Scaled, Flat))
seen(made(Scaled, Wide, unsafe=True))
seen(made(Wide, unsafe=True), x[:2])
seen(made(Scaled), x[:2].double())
seen(made(Scaled), nn.Parameter(x[:2]))
seen(P.remove_parametrizations(made(Scaled), "w"))
seen(P.remove_parametrizations(made(Scaled), "w", False))
seen(P.remove_parametrizations(made(Flat), "w"))
seen(P.remove_parametrizations(made(Wide, unsafe=True), "w"))
seen(P.remove_parametrizations(made(Product), "w"))
seen(P.remove_parametrizations(made(Product, buffer=True), "w"))
P.remove_parametrizations(made(Product), "w", False)
P.remove_parametrizations(made(), "w")
P.register_parametrization(made(), "absent", Scaled())
P.register_parametrization(made().eval(), "w", Scaled()).parametrizations.w[0].training
P.is_parametrized(made()), P.is_parametrized(made(Flat)), P.is_parametrized(made(Flat), "b")
P.ParametrizationList([Scaled(), Scaled()], x.clone())()
P.ParametrizationList([], x)
[*(m := weight_norm(made(), "w")).load_state_dict({"w_g": x[1:, :1], "w_v": x[:2], "b": x[0, :1]})], seen(m)
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_same_result_or_error(expression):
    def names(lib):
        utils, x = lib.nn.utils, lib.arange(6.0).reshape(3, 2)
        return parametrizations(lib) | {
            "lib": lib, "np": np, "nn": lib.nn, "T": lib.tensor, "x": x, "leaf": x.clone().requires_grad_(),
            "rnn": utils.rnn, "pack": utils.rnn.pack_padded_sequence, "P": utils.parametrize,
            "weight_norm": utils.parametrizations.weight_norm,
        }  # fmt: skip

    assert outcome(expression, names(aiograd)) == outcome(expression, names(torch))
