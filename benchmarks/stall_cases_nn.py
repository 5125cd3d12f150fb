"""The cases of `stalls.py` for products, linear algebra and the ops of `nn.functional`."""

from dataclasses import replace

import numpy as np
from stalls import constant, floats, integers, mask, op

N = 16_000_000
LONG, SQUARE, SHORT_ROWS, LONG_ROWS = (N,), (4000, 4000), (N // 4, 4), (4, N // 4)
ONE_CALL = "one LAPACK call"
WITH_GIL = "a LAPACK call with at most 500 results, for which NumPy keeps the GIL"


def halves(*shape, **options):
    return floats(*shape, dtype=np.float16, **options)


def counts(*shape):
    return integers(-9, 9, *shape)


def probabilities(*shape):
    return floats(*shape, low=0.01, high=0.99)


def definite(*shape):
    """Positive-definite in either triangle, with distinct eigenvalues."""
    noise, size = floats(*shape, low=-0.5, high=0.5), shape[-1]
    return replace(noise, make=lambda: noise.make() + np.diag(np.arange(size, 2 * size, dtype=np.float32)))


def nn(name, *args, **kwargs):
    return op(f"nn.functional.{name}", *args, **kwargs)


PRODUCTS = [
    *(
        op("matmul", make(*a), make(*b))
        for make, side in [(floats, 1500), (halves, 800), (counts, 500)]
        for a, b in [
            ((side, side), (side, side)),
            ((16, side // 2, side // 2), (16, side // 2, 64)),
            ((1_000_000, 3, 3), (1_000_000, 3, 3)),
            (LONG, LONG),
            (SQUARE, (4000,)),
            ((4000,), SQUARE),
            (LONG_ROWS, SHORT_ROWS),
            (SHORT_ROWS, (4, 4)),
            ((4000, 1), (1, 4000)),
        ]
    ),
    op("matmul", halves(400, 400), constant(halves(400, 400))),
    op("matmul", floats(8, 1, 500, 500), floats(8, 500, 500)),
    op("mm", floats(4000, 2), floats(2, 4000)),
    op("bmm", floats(1_000_000, 1, 16), floats(1_000_000, 16, 1)),
    op("mv", floats(*SHORT_ROWS), floats(4)),
    op("mv", floats(*LONG_ROWS), floats(N // 4)),
    op("dot", floats(4 * N), floats(4 * N)),
    op("outer", floats(4000), floats(4000)),
    op("addmm", floats(4000), floats(4000, 64), floats(64, 4000)),
    op("addmv", floats(4000), floats(*SQUARE), floats(4000)),
    op("baddbmm", floats(500), floats(64, 500, 64), floats(64, 64, 500), beta=0),
    op("tensordot", floats(250, 250, 250), floats(250, 250, 16), ([0, 2], [1, 0])),
    op("inner", floats(2000, 500), floats(2000, 500)),
    op("kron", floats(64, 64), floats(64, 64)),
    *(op("einsum", "bij,bkj->bik", make(8, 300, 300), make(8, 300, 300)) for make in (floats, halves, counts)),
    op("einsum", "ij,ij->i", floats(*SHORT_ROWS), floats(*SHORT_ROWS)),
    nn("linear", floats(16, 250, 256), floats(4000, 256), floats(4000)),
    nn("linear", halves(1000, 500), halves(1000, 500), halves(1000)),
    nn("linear", halves(4000, 4), halves(4000, 4), halves(4000)),
    nn("linear", floats(*SHORT_ROWS), floats(4, 4), floats(4)),
]

BATCHES = [(200_000, 3, 3), (200, 100, 100)]
THIN = [(100_000, 50), (50, 100_000)]
SQUARE_OPS = ["cholesky", "det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet", "svd", "svdvals"]
LINEAR_ALGEBRA = [
    *(op(f"linalg.{name}", definite(*shape)) for name in SQUARE_OPS for shape in BATCHES),
    *(op(f"linalg.{name}", definite(1200, 1200)).uncancellable(ONE_CALL) for name in SQUARE_OPS),
    op("linalg.eigvalsh", definite(500, 500)).uncut(WITH_GIL),
    op("linalg.svdvals", definite(500, 500)).uncut(WITH_GIL),
    *(op(f"linalg.{name}", constant(definite(2500, 2500))) for name in ("det", "slogdet")),
    *(op("linalg.qr", constant(floats(*shape))) for shape in THIN),
    *(op("linalg.svdvals", constant(floats(*shape))) for shape in THIN),
    op("linalg.qr", floats(*THIN[0])),
    op("linalg.qr", floats(8000, 500)).uncut(WITH_GIL),
    op("linalg.qr", constant(floats(4000, 400)), "complete").uncut(WITH_GIL),
    *(op(f"linalg.{name}", floats(*THIN[0])).uncancellable(ONE_CALL) for name in ("svdvals", "pinv")),
    *(op("linalg.solve", definite(*shape), floats(*shape)) for shape in BATCHES),
    op("linalg.solve", definite(1200, 1200), floats(1200)).uncancellable(ONE_CALL),
    op("linalg.solve", definite(16, 16), floats(16, 500_000)),
    *(op("linalg.solve_triangular", definite(*shape), floats(*shape), upper=False) for shape in BATCHES),
    op("linalg.solve_triangular", definite(2000, 2000), floats(2000, 2000), upper=False),
    op("linalg.solve_triangular", definite(16, 16), floats(16, 500_000), upper=True),
    op("linalg.matrix_power", floats(1000, 1000), 3),
    op("linalg.matrix_power", floats(*SQUARE), 0),
    op("matrix_power", counts(500, 500), 2),
    *(op(name, definite(*BATCHES[0])) for name in ("det", "inverse", "logdet", "pinverse", "slogdet")),
    *(op("linalg.cross", make(4_000_000, 3), make(4_000_000, 3)) for make in (floats, halves, counts)),
    op("cross", floats(3, 4_000_000), floats(3, 1)),
]

AXES = [(LONG, 0), (SQUARE, 0), (SQUARE, 1), (SHORT_ROWS, 0), (SHORT_ROWS, 1), (LONG_ROWS, 0)]
NORMS = [
    *(op("linalg.vector_norm", floats(*shape), 2, dim) for shape, dim in AXES),
    *(op("linalg.vector_norm", floats(N), order) for order in (0, 1, 3, np.inf)),
    op("linalg.vector_norm", halves(N)),
    op("linalg.matrix_norm", floats(*SQUARE), 1),
    op("linalg.norm", floats(*SQUARE)),
    op("norm", floats(*SQUARE)),
    op("dist", floats(N), floats(N)),
    op("cdist", floats(4000, 16), floats(4000, 16)),
    op("cdist", floats(1000, 16), floats(1000, 16), 1),
    nn("normalize", floats(*SQUARE)),
    nn("cosine_similarity", floats(*SQUARE), floats(*SQUARE)),
]

SOFTMAXES = [
    *(op(name, floats(*shape), dim) for name in ("softmax", "log_softmax", "logsumexp") for shape, dim in AXES),
    nn("softmax", halves(*SQUARE), 1),
    nn("log_softmax", floats(250, 250, 250), 1),
]

ACTIVATIONS = [
    *(
        nn(name, make(size))
        for name in [
            *("relu", "relu6", "leaky_relu", "elu", "selu", "hardtanh", "hardsigmoid", "hardswish", "silu", "mish"),
            *("softplus", "logsigmoid", "softsign", "glu", "gelu", "dropout"),
        ]
        for make, size in [(floats, N), (halves, N // 4)]
    ),
    nn("gelu", floats(N), "tanh"),
    nn("gelu", floats(N // 4, dtype=np.float64)),
    nn("dropout1d", floats(1000, 4000, 4)),
    nn("dropout2d", floats(16, 16, 250, 250)),
]

CLASSES = [SQUARE, SHORT_ROWS, LONG_ROWS, (4, 4, 1000, 1000)]
LOSSES = [
    *(
        nn(name, floats(*shape), integers(0, shape[1], shape[0], *shape[2:]))
        for name in ("cross_entropy", "nll_loss")
        for shape in CLASSES
    ),
    nn("cross_entropy", floats(*SHORT_ROWS), integers(0, 4, N // 4), ignore_index=0),
    nn("cross_entropy", halves(*SQUARE), integers(0, 4000, 4000)),
    nn("cross_entropy", floats(*SQUARE), probabilities(*SQUARE)),
    nn("cross_entropy", floats(*SHORT_ROWS), integers(0, 4, N // 4), constant(probabilities(4)), label_smoothing=0.1),
    *(nn(name, floats(N), floats(N)) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")),
    *(
        nn(name, probabilities(N), probabilities(N))
        for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
    ),
    nn("binary_cross_entropy", halves(N // 4, low=0.1), halves(N // 4, low=0.1)),
    nn("one_hot", integers(0, 4, N // 4)),
    nn("one_hot", integers(0, 4000, 4000), 4000),
]

IMAGES = [(64, 16, 125, 125), (1, 1, 4000, 4000), (250_000, 4, 4, 4)]
LAYERS = [
    *(nn("conv2d", floats(*shape), floats(shape[1], shape[1], 3, 3), floats(shape[1]), 1, 1) for shape in IMAGES),
    *(nn("conv2d", make(8, 32, 64, 64), make(32, 32, 3, 3)) for make in (halves, counts)),
    nn("conv2d", floats(1, 1024, 16, 256), floats(1024, 1024, 3, 3), None, 2),
    nn("conv2d", floats(1, 8, 3, 500_000), floats(8, 8, 3, 3)),
    nn("conv2d", floats(8, 64, 125, 125), floats(64, 1, 3, 3), groups=64),
    nn("conv1d", floats(1, 1, N), floats(1, 1, 5)),
    nn("conv1d", floats(1, 1, 30_000), floats(1, 1, 4000)),
    *(nn(name, floats(*shape), 3, 2, 1) for name in ("max_pool2d", "avg_pool2d") for shape in IMAGES),
    *(nn(name, floats(1, 1, N), size) for name in ("max_pool1d", "avg_pool1d") for size in (2, 1000)),
    nn("max_pool2d", floats(*IMAGES[0]), 2, return_indices=True),
    nn("max_pool2d", halves(16, 16, 125, 125), 2),
    nn("max_pool2d", counts(*IMAGES[0]), 2),
    *(nn("adaptive_avg_pool2d", floats(*shape), size) for shape in IMAGES for size in (1, 3)),
    nn("adaptive_avg_pool1d", floats(1, 1, N), 1000),
    *(nn("pad", floats(*IMAGES[0]), (2, 2, 2, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")),
    nn("pad", floats(N), (2, 2)),
    nn("embedding", integers(0, 250_000, 250_000), floats(250_000, 64)),
    nn("embedding", integers(0, 1000, N // 2), floats(1000, 2), 0, scale_grad_by_freq=True),
    nn("embedding", integers(0, 250_000, 250_000), floats(250_000, 64), max_norm=1.0).uncancellable("a write is whole"),
    nn("embedding", integers(0, 50_000, 100_000), halves(50_000, 64)),
    nn("embedding", integers(0, 250_000, 250_000), floats(250_000, 64), sparse=True),
    nn("embedding", integers(0, 1000, N // 2), floats(1000, 2), 0, sparse=True),
    *(
        nn("embedding_bag", integers(0, 250_000, *bags), floats(250_000, 64), mode=mode, padding_idx=0)
        for mode in ("sum", "mean", "max")
        for bags in [(25_000, 10), (1, 250_000)]
    ),
    nn("embedding_bag", integers(0, 1000, N // 4, 2), floats(1000, 2), sparse=True),
    nn(
        "embedding_bag",
        integers(0, 50_000, 10_000, 10),
        halves(50_000, 64),
        mode="sum",
        per_sample_weights=halves(10_000, 10),
    ),
    *(
        nn("scaled_dot_product_attention", floats(*batch, queries, 64), *[floats(*batch, keys, 64)] * 2)
        for batch, queries, keys in [((4, 8), 1000, 1000), ((), 64, 250_000), ((), 250_000, 16), ((50_000,), 4, 4)]
    ),
    nn("scaled_dot_product_attention", *[halves(4, 8, 500, 64)] * 3, is_causal=True),
    nn("scaled_dot_product_attention", *[floats(4000, 16)] * 3, mask(*SQUARE)),
    nn("scaled_dot_product_attention", *[floats(4000, 16)] * 3, floats(*SQUARE)),
    nn("scaled_dot_product_attention", *[floats(4000, 16)] * 3, dropout_p=0.1, is_causal=True),
]

NORMALIZATIONS = [
    *(nn("layer_norm", floats(*shape), shape[-1:], *[floats(shape[-1])] * 2) for shape in (LONG, SQUARE, SHORT_ROWS)),
    nn("rms_norm", floats(*SQUARE), (4000,), floats(4000)),
    *(nn("group_norm", floats(*shape), 1, *[floats(shape[1])] * 2) for shape in IMAGES),
    *(
        nn("batch_norm", floats(*shape), *[constant(probabilities(shape[1]))] * 2, *[floats(shape[1])] * 2, True)
        for shape in (*IMAGES, SQUARE)
    ),
    nn("batch_norm", floats(*SQUARE), *[constant(probabilities(4000))] * 2),
]

CASES = [*PRODUCTS, *LINEAR_ALGEBRA, *NORMS, *SOFTMAXES, *ACTIVATIONS, *LOSSES, *LAYERS, *NORMALIZATIONS]
EXEMPT = {}
