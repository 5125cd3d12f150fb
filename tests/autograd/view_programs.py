"""Steps for the state machines on views and in-place writes. Each works on either library's tensors."""

from hypothesis import strategies as st

SHAPE = (2, 3)
START = [[0.5, -1.0, 1.5], [2.0, -0.25, 0.75]]

VIEWS = {
    "first": lambda x: x[0] if x.ndim else x[None],
    "last of each": lambda x: x[..., -1] if x.ndim else x[...],
    "tail": lambda x: x[..., 1:] if x.ndim and x.shape[-1] > 1 else x[...],
    "every other": lambda x: x[..., ::2] if x.ndim else x[...],
    "transposed": lambda x: x.transpose(0, -1),
    "unsqueezed": lambda x: x.unsqueeze(0) if x.ndim < 3 else x.squeeze(),
    "flat": lambda x: x.view(-1) if x.is_contiguous() else x[...],
}

# Each is the in-place form, then the same out of place. `other` is a scalar tensor.
WRITES = {
    "add": (lambda x, other: x.add_(other), lambda x, other: x + other),
    "mul": (lambda x, other: x.mul_(other), lambda x, other: x * other),
    "halve": (lambda x, other: x.mul_(0.5), lambda x, other: x * 0.5),
    "sin": (lambda x, other: x.sin_(), lambda x, other: x.sin()),
    "copy": (lambda x, other: x.copy_(other), lambda x, other: x * 0 + other),
    "assign": (lambda x, other: x.__setitem__(..., other), lambda x, other: x * 0 + other),
    "zero": (lambda x, other: x.zero_(), lambda x, other: x * 0),
}

places = st.integers(0, 50)


def named(table):
    return st.sampled_from(sorted(table))


def pick(items, place):
    """Counted from the newest, so that small numbers build long chains."""
    return items[-1 - place % len(items)]


def blend(tensor):
    """A scalar that depends on every element, and whose node saves only a copy."""
    return (tensor + 1).sin().mean()


def two_orders(library, loss, leaves):
    """The gradient of `loss`, then the gradient of that one's squared length."""
    first = library.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    length = sum((each * each).sum() for each in first) + leaves[0].sum() * 0
    second = library.autograd.grad(length, leaves, retain_graph=True, materialize_grads=True)
    return [each.tolist() for each in (*first, *second)]
