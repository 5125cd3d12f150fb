"""NumPy functions as ops, with and without a derivative."""

import asyncio
import collections
import pickle

import numpy as np
import pytest

import aiograd as ag
from aiograd.autograd import forward_ad, functions
from aiograd.library import custom_op, debug_mode
from tests.helpers import leaf


@custom_op("demo::mixed")
def mixed(a, b=None, *, scale=1):
    total = a * scale if b is None else a * scale + b
    return total, np.argmax(total), float(total[0]), [total * 2]


@custom_op(mutates_args=["target"])
def add_into(target, other):
    target += other
    return target


@custom_op(mutates_args=["targets"])
def scale_all(targets, factor):
    for target in targets:
        target *= factor


@custom_op(view_of="x")
def head(x, other=None):
    return x[:1], x * 2


@custom_op(view_of="x")
def halves(x):
    return [x[:1], x[1:]]


def constant(*values):
    return leaf(*values).detach()


def test_float_outputs_fail_only_when_a_pass_reaches_them():
    x, w = leaf(1, 2), leaf(3, 4)
    total, index, number, (listed,) = mixed(constant(1, 1), x, scale=2)
    assert (total.tolist(), index.item(), number, index.requires_grad) == ([3, 4], 1, 3, False)
    assert isinstance(total.grad_fn, functions.NotImplemented) and listed.grad_fn is total.grad_fn
    assert ag.autograd.grad((total * w).sum(), w)[0].tolist() == [3, 4]
    with pytest.raises(NotImplementedError, match="demo::mixed"):
        (listed * w).sum().backward()
    assert w.grad is None


def test_an_op_pickles_by_name():
    assert pickle.loads(pickle.dumps(mixed)) is mixed


def test_nothing_is_recorded_without_need():
    assert not mixed(constant(1, 2))[0].requires_grad
    with ag.no_grad():
        assert not mixed(leaf(1, 2))[0].requires_grad


def test_a_c_function_and_tensors_in_lists():
    assert custom_op("hypot", np.hypot)(leaf(3), constant(4)).tolist() == [5]
    x = leaf(1)
    joined = custom_op("join", lambda parts: np.concatenate(parts))([constant(0), x])
    with pytest.raises(NotImplementedError, match="join"):
        ag.autograd.grad(joined.sum(), x)


def test_a_mutated_argument_is_counted_and_rebased():
    target = constant(1, 2)
    stale = target * leaf(1, 1)
    assert add_into(target, leaf(3, 4)) is target
    assert (target.tolist(), target._version, target.grad_fn.name()) == ([4, 6], 1, "NotImplemented")
    with pytest.raises(RuntimeError, match="modified"):
        stale.sum().backward()


def test_mutated_views_in_a_list_rebase_their_bases():
    bases, counts = [leaf(1, 2) * 1, constant(1, 2)], ag.ones(1, dtype=ag.int64)
    scale_all([base[:1] for base in bases] + [counts], 3)
    assert [(base.tolist(), base._version, base.grad_fn.name()) for base in bases] == [([3, 2], 1, "CopySlices")] * 2
    assert (counts.item(), counts._version, counts.requires_grad) == (3, 1, False)
    with pytest.raises(NotImplementedError, match="scale_all"):
        bases[1].sum().backward()


def test_a_refused_mutation_changes_nothing():
    first, x = constant(1, 2), leaf(1, 2)
    with ag.no_grad():
        unrecorded = (x * 1).requires_grad_()[:1]
    for refused, word in ((x, "leaf"), (x[:1], "leaf"), (unrecorded, "no_grad"), ((x * 1).unbind()[0], "several")):
        with pytest.raises(RuntimeError, match=word):
            scale_all([first, refused], 2)
    assert (first.tolist(), first._version, x.tolist()) == ([1, 2], 0, [1, 2])
    with ag.no_grad():
        scale_all([x], 2)
    assert x.is_leaf and x.tolist() == [2, 4]


@pytest.mark.parametrize("cut", [lambda x: head(x)[0], lambda x: halves(x)[1]])
def test_a_declared_view_cannot_be_written_to(cut):
    base = leaf(1, 2) * 1
    with debug_mode():
        view = cut(base)
    assert view._base is base and head(base)[1]._base is None
    with pytest.raises(RuntimeError, match="no derivative"):
        view.add_(1)
    base.add_(1)
    assert view._version == 1
    with pytest.raises(RuntimeError, match="no derivative"):
        _ = view.grad_fn


@pytest.mark.parametrize(
    ("declaration", "error"),
    [
        ({"view_of": "b"}, ValueError),
        ({"view_of": "a", "mutates_args": ["a"]}, ValueError),
        ({"mutates_args": ["c"]}, ValueError),
        ({"mutates_args": "a"}, TypeError),
    ],
)
def test_other_declarations_are_refused(declaration, error):
    with pytest.raises(error, match="'bad'"):
        custom_op("bad", lambda a, b: a, **declaration)


def test_an_undeclared_alias_becomes_a_copy():
    x = constant(1, 2)
    custom_op("same", lambda a: a)(x).add_(1)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("op", "word"),
    [
        (custom_op("bad", lambda a: a[0][:1]), "alias"),
        (custom_op("bad", lambda a: (a[0] * 2,) * 2), "alias"),
        (custom_op("bad", lambda a: a[0].fill(0)), "mutated"),
        (custom_op("bad", lambda a: a[0] * 2, view_of="a"), "declares a view"),
    ],
)
def test_debug_mode_finds_false_declarations(op, word):
    op([constant(1, 2)])
    with debug_mode(), pytest.raises(RuntimeError, match=word):
        op([constant(1, 2)])


def test_forward_mode_is_refused():
    with forward_ad.dual_level():
        plain = constant(1, 2)
        assert mixed(plain)[2] == 1
        with pytest.raises(NotImplementedError, match="forward mode"):
            scale_all([plain, forward_ad.make_dual(constant(1), constant(1))], 2)
        assert plain.tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["def", "async def", "awaitable"])
async def test_a_registered_derivative(kind):
    @custom_op
    def weighted(parts, weight, *, offset=0):
        return sum(parts) * weight + offset, np.argmax(parts[0])

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.weight = inputs[1]
        seen.append(keyword_only_inputs)

    def backward(ctx, grad, _):
        seen.append(ctx.needs_input_grad)
        return [grad * ctx.weight if needed else None for needed in ctx.needs_input_grad[0]], None

    async def later(*args):
        await asyncio.sleep(0)
        return backward(*args)

    seen, a, b = [], leaf(1, 2), leaf(3, 4)
    chosen = {"def": backward, "async def": later, "awaitable": lambda *args: later(*args)}[kind]
    weighted.register_autograd(chosen, setup_context=setup_context)
    total, index = weighted([a, b], 3, offset=1)
    assert (await ag.autograd.grad_async(total.sum(), b))[0].tolist() == [3, 3]
    assert seen == [{"offset": 1}, ([False, True], False, False)] and not index.requires_grad


def test_the_derivative_of_a_mutation_through_a_view():
    @custom_op(mutates_args=["target"])
    def triple(target):
        target *= 3

    ag.library.register_autograd(triple, lambda ctx, grad: grad * 3)

    def through_view(x):
        y = x * x
        assert triple(y[1:]) is None and y._version == 1
        return y

    assert ag.autograd.gradcheck(through_view, leaf(1, 2)) and ag.autograd.gradgradcheck(through_view, leaf(1, 2))


def test_a_derivative_of_the_wrong_structure_is_refused():
    op = custom_op("total", lambda parts: sum(parts))
    op.register_autograd(lambda ctx, grad: grad)
    with pytest.raises(RuntimeError, match="same structure"):
        op([leaf(1), leaf(2)]).backward()


def test_a_container_without_tensors_reaches_the_function_itself():
    @custom_op
    def scaled(x, factors, log):
        log.append("called")
        return x * factors["absent"]

    log = []
    assert scaled(constant(1, 2), collections.defaultdict(lambda: 3), log).tolist() == [3, 6]
    assert log == ["called"]


def test_a_wrong_call_names_the_op_and_its_parameters():
    with pytest.raises(TypeError, match=r"add_into: .*'other'.*\(target, other\)"):
        add_into(constant(1))
