"""Every layer takes PyTorch's weights as they are, and gives its outputs, gradients and initial distribution."""

import inspect

import numpy as np
import pytest
import safetensors.torch
import torch

import aiograd

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape)


def case(name, *args, inputs, call=None, **settings):
    return pytest.param(name, args, settings, inputs, call or {}, id=name)


IMAGES, SERIES, CHANCES, CLASSES = normal(2, 4, 7, 6), normal(3, 4, 9), RANDOM.random((5, 3)), np.array([0, 2, 1, 2, 0])
QUERY, KEY = normal(3, 2, 8), normal(5, 2, 8)
PADDING, CAUSAL = np.arange(5) >= np.array([[5], [3]]), ~np.tri(5, dtype=bool)
PLAIN = "Identity Flatten ReLU ReLU6 SELU SiLU Mish Hardswish Sigmoid Tanh LogSigmoid LeakyReLU ELU GELU GLU"
PLAIN += " Hardtanh Softplus Hardsigmoid Softsign CELU Hardshrink Softshrink Tanhshrink PReLU"
VOLUMES, SIGNS = normal(2, 4, 4, 5, 3), np.array([1, -1, -1, 1, -1])
CASES = [
    *(case(name, inputs=[4 * IMAGES]) for name in PLAIN.split()),
    *(case(name, 1, inputs=[IMAGES]) for name in ("Softmax", "LogSoftmax", "GLU", "Dropout", "Dropout2d")),
    *(case(name, 0.3, inputs=[IMAGES]) for name in ("LeakyReLU", "ELU", "Hardtanh", "Softplus")),
    *(case(name, 1, inputs=[SERIES]) for name in ("Dropout1d", "AdaptiveAvgPool1d")),
    *(
        case(f"{kind}Pad{count}d", 1, *[0.5] * (kind == "Constant"), inputs=[SERIES if count == 1 else IMAGES])
        for kind in ("Constant", "Zero", "Reflection", "Replication", "Circular")
        for count in (1, 2, 3)
    ),
    case("GELU", "tanh", inputs=[IMAGES]),
    case("Unflatten", 1, (2, 2), inputs=[IMAGES]),
    case("Linear", 6, 3, inputs=[IMAGES]),
    case("Linear", 6, 3, False, inputs=[normal(6)]),
    case("Embedding", 4, 3, -2, inputs=[CLASSES]),
    case("Embedding", 4, 3, max_norm=0.5, scale_grad_by_freq=True, inputs=[CLASSES]),
    case("EmbeddingBag", 4, 3, inputs=[CLASSES.reshape(1, -1)]),
    case("EmbeddingBag", 4, 3, 0.5, mode="max", padding_idx=-2, inputs=[CLASSES.reshape(-1), np.array([0, 1, 1])]),
    case("Conv1d", 4, 6, 3, 2, 1, 2, 2, inputs=[SERIES]),
    case("Conv1d", 4, 2, 4, padding="same", padding_mode="reflect", bias=False, inputs=[SERIES[0]]),
    case("Conv2d", 4, 3, (3, 2), padding=(2, 1), padding_mode="circular", inputs=[IMAGES]),
    case("Conv2d", 4, 3, 3, padding="valid", padding_mode="replicate", inputs=[IMAGES]),
    case("Conv2d", 4, 4, 3, padding="same", groups=4, inputs=[IMAGES]),
    case("MaxPool1d", 2, inputs=[SERIES]),
    case("MaxPool2d", 3, 2, 1, ceil_mode=True, return_indices=True, inputs=[IMAGES]),
    case("AvgPool1d", 3, 2, 1, True, False, inputs=[SERIES]),
    case("AvgPool2d", (3, 2), divisor_override=2, inputs=[IMAGES]),
    case("AdaptiveAvgPool2d", (3, None), inputs=[IMAGES]),
    case("LayerNorm", (7, 6), inputs=[IMAGES]),
    case("LayerNorm", 6, bias=False, inputs=[IMAGES]),
    case("RMSNorm", 6, inputs=[IMAGES]),
    case("GroupNorm", 2, 4, inputs=[IMAGES]),
    case("BatchNorm1d", 4, momentum=None, inputs=[SERIES]),
    case("BatchNorm1d", 3, affine=False, inputs=[CHANCES]),
    case("BatchNorm2d", 4, inputs=[IMAGES]),
    case("BatchNorm2d", 4, track_running_stats=False, inputs=[IMAGES]),
    *(case(name, inputs=[normal(5, 3), CHANCES]) for name in ("MSELoss", "L1Loss", "SmoothL1Loss", "CrossEntropyLoss")),
    case("HuberLoss", "none", 0.5, inputs=[normal(5, 3), CHANCES]),
    case("KLDivLoss", reduction="batchmean", inputs=[normal(5, 3), CHANCES]),
    case("NLLLoss", CHANCES[0], ignore_index=1, inputs=[normal(5, 3), CLASSES]),
    case("CrossEntropyLoss", CHANCES[0], label_smoothing=0.1, inputs=[normal(5, 3), CLASSES]),
    case("BCELoss", CHANCES[0], inputs=[CHANCES, CHANCES[::-1]]),
    case("BCEWithLogitsLoss", pos_weight=CHANCES[0], reduction="sum", inputs=[normal(5, 3), CHANCES]),
    *(case(name, 0.25, inputs=[IMAGES]) for name in ("CELU", "Hardshrink", "Softshrink")),
    *(case(name, 2, inputs=[IMAGES]) for name in ("Softmin", "PixelShuffle", "AdaptiveMaxPool2d", "Unfold")),
    *(case(name, 2, inputs=[VOLUMES]) for name in ("MaxPool3d", "AvgPool3d", "AdaptiveAvgPool3d")),
    *(case(name, scale_factor=1.5, inputs=[IMAGES]) for name in ("UpsamplingNearest2d", "UpsamplingBilinear2d")),
    case("Upsample", None, (1.7, 0.6), "bicubic", False, True, inputs=[IMAGES]),
    case("Threshold", 0.1, 2, inputs=[IMAGES]),
    case("PReLU", 4, inputs=[IMAGES]),
    case("Dropout3d", 1, inputs=[VOLUMES]),
    case("Bilinear", 3, 2, 4, inputs=[CHANCES, normal(5, 2)]),
    case("PixelUnshuffle", 2, inputs=[IMAGES[:, :, 1:]]),
    case("Fold", (4, 6), 2, 1, 1, (2, 3), inputs=[SERIES]),
    case("Conv3d", 4, 2, (3, 2, 3), padding="same", padding_mode="replicate", inputs=[VOLUMES]),
    case("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2, inputs=[SERIES[0]]),
    case("ConvTranspose2d", 4, 3, 3, 2, 1, inputs=[IMAGES], call={"output_size": (2, 3, 13, 12)}),
    case("ConvTranspose3d", 4, 2, 2, bias=False, dilation=2, inputs=[VOLUMES]),
    case("AdaptiveMaxPool1d", 4, True, inputs=[SERIES]),
    case("AdaptiveMaxPool3d", (3, None, 2), True, inputs=[VOLUMES]),
    case("MaxUnpool1d", 2, inputs=[normal(1, 2), np.array([[0, 4]])], call={"output_size": [5]}),
    case("MaxUnpool2d", 3, 2, 1, inputs=[normal(1, 1, 2), np.array([[[0, 2]]])]),
    case("MaxUnpool3d", 2, inputs=[normal(1, 1, 1, 2), np.array([[[[5, 14]]]])]),
    case("BatchNorm3d", 4, inputs=[VOLUMES]),
    case("InstanceNorm1d", 4, momentum=None, track_running_stats=True, inputs=[SERIES[0]]),
    case("InstanceNorm2d", 4, affine=True, track_running_stats=True, inputs=[IMAGES]),
    case("InstanceNorm3d", 4, inputs=[VOLUMES]),
    *(case(name, inputs=[normal(5), SIGNS]) for name in ("SoftMarginLoss", "HingeEmbeddingLoss")),
    *(case(name, 1, 0.1, inputs=[normal(5, 3), CHANCES]) for name in ("CosineSimilarity", "PairwiseDistance")),
    case("MarginRankingLoss", 0.5, inputs=[normal(5), normal(5), SIGNS]),
    case("CosineEmbeddingLoss", reduction="none", inputs=[normal(5, 3), CHANCES, SIGNS]),
    case("TripletMarginLoss", 2, 1, swap=True, inputs=[normal(5, 3), normal(5, 3), CHANCES]),
    case("MultiLabelSoftMarginLoss", CHANCES[0], inputs=[normal(5, 3), CHANCES]),
    case("PoissonNLLLoss", False, True, inputs=[CHANCES, 3 * CHANCES[::-1]]),
    case("GaussianNLLLoss", full=True, eps=0.4, inputs=[normal(5, 3), normal(5, 3), CHANCES]),
    case("MultiheadAttention", 8, 2, inputs=[QUERY, KEY, KEY + 1, PADDING]),
    case("MultiheadAttention", 8, 2, inputs=[QUERY[:, 0], KEY[:, 0], KEY[:, 1], PADDING[1], True, CAUSAL[:3], False]),
    case("MultiheadAttention", 8, 4, inputs=[QUERY, KEY, KEY, normal(2, 5), False, normal(8, 3, 5)]),
    case("MultiheadAttention", 8, 2, 0, False, True, True, inputs=[QUERY, KEY, KEY, PADDING, True, CAUSAL[:3]]),
    case(
        "MultiheadAttention", 8, 2, kdim=3, vdim=4, batch_first=True, inputs=[QUERY, normal(3, 6, 3), normal(3, 6, 4)]
    ),
    case("TransformerEncoderLayer", 8, 2, 5, 0.0, inputs=[KEY, CAUSAL, PADDING]),
    case("TransformerEncoderLayer", 8, 2, 5, 0.0, "gelu", 1e-3, True, True, False, inputs=[KEY]),
    case("TransformerEncoderLayer", 8, 2, 5, 0.0, inputs=[KEY[:, 0], CAUSAL], call={"is_causal": True}),
    case("RNNCell", 3, 4, inputs=[CHANCES, normal(5, 4)]),
    case("RNNCell", 3, 4, False, "relu", inputs=[CHANCES[0]]),
    case("RNN", 8, 3, inputs=[KEY]),
    case("RNN", 8, 3, 2, "relu", False, True, 0, True, inputs=[KEY, normal(4, 5, 3)]),
    case("LSTMCell", 3, 4, inputs=[CHANCES, (normal(5, 4), normal(5, 4))]),
    case("GRUCell", 3, 4, False, inputs=[CHANCES[0]]),
    case("LSTM", 8, 3, inputs=[KEY]),
    case("LSTM", 8, 3, 2, True, True, 0, True, 2, inputs=[KEY, (normal(4, 5, 2), normal(4, 5, 3))]),
    case("LSTM", 8, 3, 2, False, True, 1.0, inputs=[KEY[:, 0], (normal(2, 3), normal(2, 3))]),
    case("GRU", 8, 3, 3, bidirectional=True, inputs=[KEY, normal(6, 2, 3)]),
    case("GRU", 8, 3, batch_first=True, inputs=[KEY[:, 0]]),
]


def tensors(lib, value, needs_grad=False):
    if isinstance(value, np.ndarray):
        return lib.tensor(value.copy(), requires_grad=needs_grad and value.dtype.kind == "f")
    if isinstance(value, dict):
        return {key: tensors(lib, item) for key, item in value.items()}
    return tuple(tensors(lib, item, needs_grad) for item in value) if isinstance(value, list | tuple) else value


def flat(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in flat(item)]
    return [value] if hasattr(value, "requires_grad") else []


def results(lib, layer, inputs, call):
    """Outputs and gradients while training and after, then the state."""
    found = []
    for training in (True, True, False):
        given = tensors(lib, inputs, needs_grad=True)
        outputs = flat(layer.train(training)(*given, **call))
        random = np.random.default_rng(1)
        sum((output * lib.tensor(random.normal(size=output.shape))).sum() for output in outputs).backward()
        found += [*outputs, *(tensor.grad for tensor in flat(given))]
    found += [*(parameter.grad for parameter in layer.parameters()), *layer.state_dict().values()]
    return [None if tensor is None else tensor.detach().numpy() for tensor in found]


def compare(build, inputs, call, path):
    ours, theirs = build(aiograd).double(), build(torch).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    safetensors.torch.save_file(theirs.state_dict(), path)
    ours.load_state_dict(aiograd.load(path))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for actual, expected in zip(
        results(aiograd, ours, inputs, call), results(torch, theirs, inputs, call), strict=True
    ):
        if actual is not None or expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, strict=True)
    aiograd.save(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))


@pytest.mark.parametrize(("name", "args", "settings", "inputs", "call"), CASES)
def test_a_layer(name, args, settings, inputs, call, tmp_path):
    compare(
        lambda lib: getattr(lib.nn, name)(*tensors(lib, args), **tensors(lib, settings)), inputs, call, tmp_path / "w"
    )


def test_an_encoder(tmp_path):
    def build(lib):
        layer = lib.nn.TransformerEncoderLayer(8, 2, 5, 0.0)
        return lib.nn.TransformerEncoder(layer, 2, lib.nn.LayerNorm(8), enable_nested_tensor=False)

    compare(build, [KEY, CAUSAL, PADDING], {}, tmp_path / "w")


def test_every_layer_has_a_case():
    containers = {
        "Buffer",
        "Module",
        "ModuleDict",
        "ModuleList",
        "Parameter",
        "ParameterDict",
        "ParameterList",
        "Sequential",
        "Transformer",
        "TransformerDecoder",
        "TransformerDecoderLayer",
        "TransformerEncoder",
    }
    assert {name for name in aiograd.nn.__all__ if name[0].isupper()} - containers == {case.id for case in CASES}


@pytest.mark.parametrize("name", sorted({case.id for case in CASES}))
def test_arguments_have_pytorchs_names_and_defaults(name):
    stacked = name in ("RNN", "LSTM", "GRU")
    ours = inspect.signature(getattr(aiograd.nn, name).__init__).parameters
    theirs = inspect.signature((torch.nn.RNNBase if stacked else getattr(torch.nn, name)).__init__).parameters
    for argument in ours.keys() - {"placement", "activation", *(["nonlinearity"] if stacked else [])}:
        assert ours[argument].default == theirs[argument].default, argument


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(30, 3000),
        lambda nn: nn.Embedding(100, 100, 0),
        lambda nn: nn.EmbeddingBag(100, 100, padding_idx=0),
        lambda nn: nn.Conv2d(6, 3000, 3, groups=2),
        lambda nn: nn.ConvTranspose2d(6, 3000, 3, groups=2),
        lambda nn: nn.Bilinear(4, 9, 3000),
        lambda nn: nn.PReLU(3),
        lambda nn: nn.BatchNorm1d(3),
        lambda nn: nn.LSTM(20, 700),
        lambda nn: nn.GRUCell(20, 1000),
        lambda nn: nn.MultiheadAttention(1500, 2, add_bias_kv=True, kdim=10, vdim=20),
        lambda nn: nn.MultiheadAttention(100, 2),
    ],
)
def test_initial_weights_have_pytorchs_distribution(build):
    aiograd.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = build(aiograd.nn).state_dict(), build(torch.nn).state_dict()
    for key in theirs:
        actual, expected = (np.quantile(each[key].numpy(), [0.03, 0.3, 0.7, 0.97]) for each in (ours, theirs))
        np.testing.assert_allclose(actual, expected, atol=0.1 * abs(expected).max(), err_msg=key)


def test_a_real_pt_file_is_refused_and_real_bfloat16_loads(tmp_path):
    state, path = {"w": torch.randn(3, 4).bfloat16()}, tmp_path / "model.pt"
    for as_zip in (True, False):
        torch.save(state, path, _use_new_zipfile_serialization=as_zip)
        with pytest.raises(RuntimeError, match="pickle"):
            aiograd.load(path)
    safetensors.torch.save_file(state, path)
    np.testing.assert_array_equal(aiograd.load(path)["w"].numpy(), state["w"].float().numpy(), strict=True)


def test_the_utilities_and_a_parameter_dict():
    def outcome(lib):
        utils, table = lib.nn.utils, lib.nn.ParameterDict({"b": lib.tensor(CHANCES), "a": lib.tensor(QUERY)})
        vector = utils.parameters_to_vector(table.parameters())
        vector.sin().sum().backward()
        norm = utils.get_total_norm([each.grad for each in table.values()], 3)
        utils.clip_grads_with_norm_(table.parameters(), 0.5, norm)
        longer = lib.cat([vector.detach().flip(0), norm[None]])
        utils.vector_to_parameters(longer, table.parameters())
        longer += 1
        return [each.detach().numpy() for each in (vector, norm, *table.values(), table["a"].grad, table["b"].grad)]

    for actual, expected in zip(outcome(aiograd), outcome(torch), strict=True):
        np.testing.assert_allclose(actual, expected, strict=True)
