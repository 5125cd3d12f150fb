"""What every row of the op table is tested for."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import aiograd
from aiograd._graph import gradients as engine_gradients
from aiograd._ops.core.op_node import OpNode, each_guard
from aiograd._tensor.out import PlusOut
from aiograd.autograd import forward_ad
from tests.ops.table import all_rows, resolve
from tests.ops.trial import (
    Trial,
    assert_all_close,
    flatten,
    is_leaf,
    leaf_arrays,
    make_tensor,
    map_arrays,
    noise,
    to_array,
)

STEP = 1e-6
# Factories, random draws and questions about dtypes have no derivative to test, and tests of their own.
NOT_OPS = {f"aiograd._ops.{family}" for family in ("factories", "random", "inspecting", "core.generator")}


def for_rows(condition=lambda row: True):
    rows = {name: row for name, row in all_rows().items() if condition(row)}
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


def inplace_form(row):
    method = getattr(aiograd.Tensor, f"{row.name.removeprefix('Tensor.')}_", None)
    if row.name == "detach":  # `detach_` writes no values
        return None
    return method if row.args and isinstance(row.args[0], np.ndarray) else None


def expected_values(row):
    if not callable(row.reference):
        return list(row.reference) if isinstance(row.reference, tuple) else [row.reference]
    with np.errstate(all="ignore"):
        return flatten(row.reference(*map_arrays(np.array, row.args)))


def slopes(row, directions, measure):
    """Central differences of `measure(trial)`, a list of arrays. They are 0 where a value is not finite."""
    ahead, behind = (measure(Trial(row, offsets=[step * each for each in directions])) for step in (STEP, -STEP))
    with np.errstate(invalid="ignore"):
        return [np.where(np.isfinite(a + b), a - b, 0) / (2 * STEP) for a, b in zip(ahead, behind)]


def differentiable_values(trial):
    return list(map(to_array, trial.differentiable))


def inner(left, right):
    """Terms with a weight of 0 in `left` are left out, even if not finite."""
    return sum(np.sum(a * np.where(a == 0, 0, b)) for a, b in zip(left, right, strict=True))


def without_out(function):
    link = getattr(function, "__wrapped__", None)
    return link.__wrapped__ if isinstance(link, PlusOut) else function


def test_every_public_op_has_a_row():
    covered = {without_out(resolve(aiograd, row.name)) for row in all_rows().values()}
    covered |= {inplace_form(row) for row in all_rows().values()}
    missing = []
    for owner in (aiograd, aiograd.Tensor, aiograd.nn.functional, aiograd.linalg, aiograd.special):
        for name in getattr(owner, "__all__", None) or vars(owner):
            member = without_out(getattr(owner, name))
            module = getattr(member, "__module__", "")
            is_op = module.startswith("aiograd._ops") and module not in NOT_OPS and not isinstance(member, type)
            if is_op and not name.startswith("_") and member not in covered:
                missing.append(f"{owner.__name__}.{name}")
    assert not missing


@for_rows()
def test_values_and_memory(row):
    trial = Trial(row)
    if row.reference is not None:
        assert_all_close(trial.values(), expected_values(row), row.tolerance)
    outputs = [each for each in flatten(trial.result) if isinstance(each, aiograd.Tensor)]
    for output in outputs:
        assert type(output._data) is type(trial.tensors[0]._data)
        shares = [np.may_share_memory(output._data, tensor._data) for tensor in trial.tensors]
        if output.numel():
            assert any(shares) == row.view
        # Memory that is shared has one count of writes, or a node would miss a write.
        assert all(output._writes is tensor._writes for tensor, shared in zip(trial.tensors, shares) if shared)
    if not any(tensor._version for tensor in trial.tensors):
        originals = []
        map_arrays(originals.append, (row.args, row.kwargs))
        assert_all_close(list(map(to_array, trial.tensors)), originals, 0)


@for_rows(leaf_arrays)
def test_derivatives(row):
    trial, leaves = Trial(row), leaf_arrays(row)
    found, upstream = trial.gradients(), trial.upstream()
    if row.gradient is not None:
        expected = row.gradient(upstream[0] if upstream else None, *map_arrays(np.array, row.args))
        assert_all_close(found, flatten(expected), 1e-9)
    else:
        assert trial.differentiable or all(each.dtype.kind != "f" for each in trial.values())
        for number, direction in enumerate(noise(2, leaves)):
            alone = [direction if at == number else np.zeros_like(leaf) for at, leaf in enumerate(leaves)]
            expected = inner(upstream, slopes(row, alone, differentiable_values))
            assert np.sum(found[number] * direction) == pytest.approx(expected, rel=1e-5, abs=1e-6)
    # A recorded pass uses the rules themselves, where a plain one may take a fused path.
    assert_all_close(trial.gradients(create_graph=True), found, 1e-9)
    if not trial.differentiable:
        return

    directions = noise(3, leaves)
    with forward_ad.dual_level():
        dual = Trial(row, prepare=lambda leaf, at: forward_ad.make_dual(leaf, make_tensor(aiograd, directions[at])))
        tangents = [to_array(forward_ad.unpack_dual(output).tangent) for output in dual.differentiable]
    assert [tangent.shape for tangent in tangents] == [each.shape for each in upstream]
    for_leaves, for_upstream = trial.second_order(directions)
    if row.rescales_gradient:
        assert_all_close(tangents, slopes(row, directions, differentiable_values), 1e-5)
    if all(np.isfinite(each).all() for each in found):
        for pushed in [for_upstream] if row.rescales_gradient else [tangents, for_upstream]:
            assert inner(upstream, pushed) == pytest.approx(inner(directions, found), rel=1e-8, abs=1e-8)
    if row.gradient is None:
        assert_all_close(for_leaves, slopes(row, directions, Trial.gradients), 1e-5)


@pytest.mark.sampled(3)
@for_rows(lambda row: row.any_layout)
def test_memory_layout_makes_no_difference(row):
    plain, strided = Trial(row), Trial(row, strided=True)
    assert_all_close(strided.values() + strided.gradients(), plain.values() + plain.gradients(), 1e-9)


@for_rows(lambda row: row.keeps_dtype and leaf_arrays(row))
def test_float32_stays_float32_on_every_edge(row, monkeypatch):
    conform, seen = engine_gradients.conform, set()

    def watching(grad, edge, *rest):
        seen.add(grad.dtype)
        return conform(grad, edge, *rest)

    for name, module in list(sys.modules.items()):
        if name.startswith(("aiograd._backward", "aiograd._graph")) and getattr(module, "conform", None) is conform:
            monkeypatch.setattr(module, "conform", watching)
    narrow, wide = Trial(row, dtype=np.float32), Trial(row)
    values, found = narrow.values(), narrow.gradients()
    seen.update(
        each.dtype for each in (*values, *found, *narrow.gradients(create_graph=True)) if each.dtype.kind == "f"
    )
    assert seen == {aiograd.float32}
    if row.reference is not None:
        assert_all_close(values + found, wide.values() + wide.gradients(), 2e-3)


def fits_in_place(row):
    if inplace_form(row) is None or row.reference is None:
        return False
    expected = np.asarray(expected_values(row)[0])
    return row.view or (expected.shape == row.args[0].shape and aiograd.can_cast(expected.dtype, row.args[0].dtype))


@for_rows(fits_in_place)
def test_inplace_form(row):
    plain = Trial(row)
    written = Trial(row, function=inplace_form(row), prepare=lambda leaf, at: leaf.clone())
    assert written.result is written.tensors[0]
    assert written.result._version == 1
    assert_all_close(written.values(), [plain.values()[0].astype(row.args[0].dtype)], 1e-12)
    if plain.differentiable:
        assert_all_close(written.gradients(), plain.gradients(), 1e-12)
    if plain.differentiable and is_leaf(row.args[0]):
        with pytest.raises(RuntimeError, match="leaf"):
            Trial(row, function=inplace_form(row))


@for_rows(lambda row: row.numpy)
def test_numpy_dispatch(row):
    plain, dispatched = Trial(row), Trial(replace(row, kwargs={}, then=None), function=row.reference)
    assert all(isinstance(output, aiograd.Tensor) for output in dispatched.outputs)
    assert_all_close(dispatched.values() + dispatched.gradients(), plain.values() + plain.gradients(), 1e-9)


def recording_of(output):
    node = output.grad_fn
    if not isinstance(node, OpNode):
        return type(node)
    guarded = [position for _, _, position in each_guard(node._guards)]
    kept = [position for position, value in enumerate(node._kept) if value is not None]
    return type(node), kept, guarded, node._guards is None, node._cost, [edge is None for edge in node._edges]


@pytest.mark.sampled(6)
@for_rows(lambda row: leaf_arrays(row))
@pytest.mark.parametrize("constant", [None, 0, 1])
def test_unrolled_code_records_as_the_general_code_does(row, constant):
    def trial():
        return Trial(row, prepare=lambda leaf, at: leaf.detach() if at == constant else leaf)

    unrolled = trial()
    with aiograd.autograd.set_detect_anomaly(True):  # any mode that is not plain takes the general code
        general = trial()
    assert list(map(recording_of, unrolled.differentiable)) == list(map(recording_of, general.differentiable))
    assert_all_close(unrolled.values() + unrolled.gradients(), general.values() + general.gradients(), 1e-12)
