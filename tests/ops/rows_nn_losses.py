import math

import numpy as np

from tests.ops.table import call, constant, integers, normal, positive, uniform

F = "nn.functional."
REDUCTIONS = {"mean": np.mean, "sum": np.sum, "none": lambda losses: losses}


def huber(difference, delta):
    clipped = np.minimum(abs(difference), delta)
    return clipped * (abs(difference) - clipped / 2)


def logit_loss(x, y, pos_weight=1):
    return pos_weight * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)


# By op: the loss of each element, and a range for both operands.
PAIRWISE = {
    "mse_loss": (lambda x, y: (x - y) ** 2, -2, 2),
    "l1_loss": (lambda x, y: abs(x - y), -2, 2),
    "smooth_l1_loss": (lambda x, y: huber(x - y, 1), -2, 2),
    "huber_loss": (lambda x, y: huber(x - y, 1), -2, 2),
    "binary_cross_entropy": (lambda x, y: -y * np.log(x) - (1 - y) * np.log(1 - x), 0.1, 0.9),
    "binary_cross_entropy_with_logits": (logit_loss, -2, 2),
    "kl_div": (lambda x, y: y * (np.log(y) - x), 0.1, 0.9),
}


def log_probs(x):
    return x - np.logaddexp.reduce(x, min(1, x.ndim - 1), keepdims=True)


def class_loss(name, x, target, weight=None, ignore_index=-100, reduction="mean", **options):
    """A row whose reference spells every target out as probabilities."""

    def reference(x, target, weight=1):
        scores = np.moveaxis(log_probs(x) if name == "cross_entropy" else x, min(1, x.ndim - 1), -1)
        classes, smoothing = scores.shape[-1], options.get("label_smoothing", 0)
        if target.dtype.kind == "f":
            wanted = np.moveaxis(target, min(1, x.ndim - 1), -1)
            counts, total = True, math.prod(scores.shape[:-1])
        else:
            counts = target != ignore_index
            wanted = (target[..., None] == np.arange(classes)) & counts[..., None]
            total = np.sum(wanted * weight)
        shares = (wanted * (1 - smoothing) + smoothing / classes) * weight
        losses = -np.sum(shares * np.where(shares == 0, 0, scores), -1) * counts
        return losses.sum() / total if reduction == "mean" else REDUCTIONS[reduction](losses)

    operands = (x, target) if weight is None else (x, target, weight)
    return call(F + name, *operands, ignore_index=ignore_index, reduction=reduction, **options).gives(reference)


ROWS = []
for name, (loss, low, high) in PAIRWISE.items():
    for reduction, shape in (("sum", (2, 3)), ("none", (2, 3)), ("mean", (5,)), ("none", ()), ("sum", (0, 2))):
        row = call(F + name, uniform(low, high, *shape), uniform(low, high, *shape), reduction=reduction)
        ROWS.append(row.gives(lambda x, y, loss=loss, reduce=REDUCTIONS[reduction]: reduce(loss(x, y))))

WEIGHT = constant(positive(3))
ROWS += [
    call(F + "mse_loss", normal(3), normal(3), weight=WEIGHT).gives(lambda x, y: (x - y) ** 2 @ WEIGHT / sum(WEIGHT)),
    call(F + "l1_loss", np.ones(2), constant([1, 1])).gives(0.0, gradient=lambda g, x, y: np.zeros(2)),
    call(F + "smooth_l1_loss", normal(9), normal(9), beta=2).gives(lambda x, y: huber(x - y, 2).mean() / 2),
    call(F + "smooth_l1_loss", normal(4), normal(4), beta=0).gives(lambda x, y: abs(x - y).mean()),
    call(F + "huber_loss", normal(9), normal(9), delta=0.5).gives(lambda x, y: huber(x - y, 0.5).mean()),
    call(F + "binary_cross_entropy", uniform(0.1, 0.9, 2, 3), constant(np.ones((2, 3))), WEIGHT).gives(
        lambda x, y, weight: -np.mean(weight * np.log(x))
    ),
    call(F + "binary_cross_entropy", constant([0, 1, 0, 1]), constant([0, 1, 1, 0]), reduction="none").gives(
        [0.0, 0.0, 100.0, 100.0]
    ),
    call(F + "binary_cross_entropy_with_logits", normal(2, 3), uniform(0, 1, 2, 3), pos_weight=WEIGHT).gives(
        lambda x, y: logit_loss(x, y, np.asarray(WEIGHT)).mean()
    ),
    call(F + "binary_cross_entropy_with_logits", np.array([-900.0, 900, 900, 0]), constant([0, 1, 0, 1])).gives(
        (900 + math.log(2)) / 4
    ),
    call(F + "kl_div", normal(2, 3), normal(2, 3), reduction="batchmean", log_target=True).gives(
        lambda x, y: np.sum(np.exp(y) * (y - x)) / 2
    ),
    call(F + "kl_div", normal(2), constant([0, 1]), reduction="sum").gives(lambda x, y: -x[1]),
    call(F + "one_hot", np.array([[2, 0]])).gives([[[0, 0, 1], [1, 0, 0]]]),
    call(F + "one_hot", np.array(1), 3).gives([0, 1, 0]),
]
for name in ("cross_entropy", "nll_loss"):
    for reduction in REDUCTIONS:
        ROWS += [
            class_loss(name, normal(4, 3), integers(0, 3, 4), reduction=reduction),
            class_loss(name, normal(4, 3), np.array([2, -100, 0, 2]), reduction=reduction),
            class_loss(name, normal(2, 3, 4), np.array([[0, 1, 2, 1]] * 2), WEIGHT, 1, reduction),
        ]
    ROWS += [
        class_loss(name, normal(3), np.array(2)),
        class_loss(name, normal(0, 3), integers(0, 3, 0), reduction="sum"),
        class_loss(name, normal(2, 3), np.array([1, 1]), ignore_index=1, reduction="sum"),
    ]
ROWS += [
    class_loss("cross_entropy", np.array([[1000.0, 999, -1000], [-math.inf, 0, 1]]), np.array([1, 2])),
    class_loss("cross_entropy", normal(4, 3), np.array([2, -100, 0, 2]), WEIGHT, label_smoothing=0.2),
    class_loss("cross_entropy", normal(2, 3, 2), uniform(0, 1, 2, 3, 2), WEIGHT, label_smoothing=0.1),
    class_loss("cross_entropy", normal(3), uniform(0, 1, 3), reduction="none"),
    class_loss("cross_entropy", normal(4, 3), np.array([2, 1, 0, 2]), ignore_index=2),
    class_loss("cross_entropy", normal(4, 3), np.array([2, 1, 0, 2], np.uint8), label_smoothing=0.2, reduction="none"),
    class_loss("nll_loss", normal(2, 3, 2), np.array([[0, -100], [2, 1]]), reduction="none"),
]


def distance(x, y, p=2, eps=1e-6):
    return np.linalg.norm(x - y + eps, p, -1)


def cosine_loss(x, y, signs, margin):
    cosine = np.sum(x * y, 1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    return np.where(signs > 0, 1 - cosine, np.maximum(cosine - margin, 0)).mean()


def triplet_loss(anchor, near, far, margin):
    return np.maximum(
        margin + distance(anchor, near) - np.minimum(distance(anchor, far), distance(near, far)), 0
    ).mean()


def stirling(n):
    return np.where(n > 1, np.log(np.sqrt(2 * math.pi * n) * (n / math.e) ** n), 0)


SIGNS = constant([1, -1, -1, 1])
ROWS += [
    call(F + "margin_ranking_loss", normal(4), normal(4), SIGNS, 0.5).gives(
        lambda x, y, signs, margin: np.maximum(margin - signs * (x - y), 0).mean()
    ),
    call(F + "hinge_embedding_loss", normal(2, 4), SIGNS, 0.2, reduction="none").gives(
        lambda x, signs, margin: np.where(signs > 0, x, np.maximum(margin - x, 0))
    ),
    call(F + "cosine_embedding_loss", normal(4, 3), normal(4, 3), SIGNS, -0.3).gives(cosine_loss),
    call(F + "triplet_margin_loss", normal(4, 3), normal(4, 3), normal(4, 3), 0.7, swap=True).gives(triplet_loss),
    call(F + "soft_margin_loss", normal(4), SIGNS).gives(lambda x, signs: np.logaddexp(0, -signs * x).mean()),
    call(F + "multilabel_soft_margin_loss", normal(2, 3), uniform(0, 1, 2, 3), positive(3), reduction="none").gives(
        lambda x, y, weight: np.mean(logit_loss(x, y) * weight, 1)
    ),
    call(F + "poisson_nll_loss", normal(3), np.array([0.5, 2, 5]), full=True).gives(
        lambda x, y: np.mean(np.exp(x) - x * y + stirling(y))
    ),
    call(F + "gaussian_nll_loss", normal(2, 3), normal(2, 3), positive(2), True).gives(
        lambda x, y, var, _: np.mean(np.log(2 * math.pi * var)[:, None] + (x - y) ** 2 / var[:, None]) / 2
    ),
    call(F + "pairwise_distance", normal(2, 3), normal(3), 3).gives(distance),
    call(F + "pdist", normal(3, 2)).gives(lambda x: distance(x[[0, 0, 1]], x[[1, 2, 2]], 2, 0)),
]
