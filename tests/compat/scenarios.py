"""What holds under the facade. `test_facade.py` runs these."""

import argparse
import copy
import dataclasses
import enum
import importlib
import importlib.metadata
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import aiograd as ag
from aiograd.compat._table import MODULES


@pytest.mark.parametrize("path", MODULES)
def test_every_name_in_the_table_exists(path):
    module = importlib.import_module(f"torch.{path}".rstrip("."))
    assert all(hasattr(module, name) for name in dir(module)) and not hasattr(module, "invented")


def test_it_is_aiograd_and_says_so():
    ag.compat.install()
    assert torch.Tensor is ag.Tensor and torch.nn.modules.batchnorm.BatchNorm2d is ag.nn.BatchNorm2d
    assert importlib.metadata.version("torch") == torch.__version__ and (2, 9) < torch.__version__ >= "2.9.1"
    assert not hasattr(torch.distributed, "remote") and not torch.distributed.is_available()
    with pytest.raises(AttributeError, match=r"aiograd.*torch\.stft"):
        torch.stft  # noqa: B018
    for use in torch.nn.parallel.DistributedDataParallel, lambda x: torch.autocast("cpu"), lambda x: x.to(torch.cfloat):
        with pytest.raises(NotImplementedError, match="aiograd"):
            use(torch.ones(1))
    with pytest.raises(RuntimeError, match="aiograd knows device mps by name only"):
        torch.ones(1).to(torch.device("mps"))
    assert torch.compile(len) is torch.compile(mode="default")(len) is torch.jit.script(len) is len


def test_the_version_compares_as_one():
    version = type(torch.__version__)("2.13.0+cpu")
    assert version == "2.13" and version == (2, 13, 0) and (version != "2.13.0") is False and version != "nightly"
    assert "2.9" < version < "2.14rc1" and "2.13.0rc1" < version < "2.13.1a0" and "2.13.0.dev1" < version <= (2, 13)
    assert {version: 1}["2.13.0+cpu"] == 1


def test_dtypes():
    x = torch.arange(3).to(torch.half)
    assert x.dtype is torch.float16 and x.dtype.is_floating_point and str(x.long().dtype) == "torch.int64"
    assert np.zeros(1, x.dtype).dtype == np.float16 == x.numpy().dtype and x.dtype == ag.float16
    assert pickle.loads(pickle.dumps(x.dtype)) is copy.deepcopy(x.dtype) is torch.promote_types(torch.int8, x.dtype)
    assert torch.get_default_dtype() is torch.float32 != torch.bfloat16 and x.view(torch.int16).dtype is torch.int16
    with pytest.warns(UserWarning, match="aiograd has no bfloat16"):
        assert x.bfloat16().dtype is torch.float32


def test_foreach():
    xs, ys = [torch.ones(2), torch.ones(1)], [torch.full((2,), 2.0), torch.full((1,), 4.0)]
    assert torch._foreach_add_(xs, ys, alpha=2) is None
    torch._foreach_addcdiv_(xs, ys, ys, [1, -1])
    assert [each.tolist() for each in torch._foreach_maximum(xs, 7)] == [[7, 7], [8]]
    assert [each.item() for each in torch._foreach_norm(ys, ord=1)] == [4, 4]
    with pytest.raises(RuntimeError, match="equally long"):
        torch._foreach_mul_(xs, ys[:1])


def test_deprecated_forms():
    x = torch.ones(2)
    assert x.add_(0.5, x).addcmul_(2, x, x).tolist() == [6, 6] and x.add(1, alpha=2).tolist() == [8, 8]
    left, values, right = (matrix := torch.randn(3, 2)).svd()
    torch.testing.assert_close(left * values @ right.T, matrix)


def test_the_composed_ops():
    values, runs, counts = torch.tensor([1, 1, 2, 1]).unique_consecutive(True, True)
    assert (values.tolist(), runs.tolist(), counts.tolist()) == ([1, 2, 1], [0, 0, 1, 2], [2, 1, 1])
    assert torch.histc(torch.tensor([0.0, 1, 3, 9]), 3, 0, 3).tolist() == [1, 1, 1]
    logits = torch.tensor([[0.0, 99]], requires_grad=True)
    assert (choice := torch.nn.functional.gumbel_softmax(logits, hard=True)).tolist() == [[0, 1]] and choice.grad_fn


def test_threads_are_as_set():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    with threadpoolctl.threadpool_limits():  # which restores them
        for count in 1, 2:
            torch.set_num_threads(count)
            assert torch.get_num_threads() == count
        with pytest.raises(ValueError, match="at least 1"):
            torch.set_num_threads(0)
        assert torch.get_num_threads() == 2


def test_constructors_take_pytorchs_order():
    nn, x = torch.nn, torch.tensor([[1.0, 2], [3, 4]])
    assert nn.LayerNorm(2, 1e-5, True, True, "cpu", torch.double).weight.dtype is torch.double
    assert nn.Conv2d(1, 1, 1, 1, 0, 1, 1, True, "zeros", "meta").weight.is_meta
    assert nn.MSELoss(size_average=False)(x, 0 * x) == 30 and nn.L1Loss(None, False)(x, 0 * x).shape == (2, 2)
    assert nn.NLLLoss(None, None, 0, None, "sum")(x, torch.tensor([0, 1])) == -4
    for wrong in lambda: nn.Linear(1, 1, True, None, None, 1), lambda: nn.MSELoss(None, None, "sum", 1):
        with pytest.raises(TypeError):
            wrong()


def test_scripts_for_several_gpus_and_mixed_precision_run_plainly():
    model = torch.nn.DataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.constant(model.module.weight, 3)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler()
    scaler.scale(model(torch.ones(1)).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert model.state_dict()["module.weight"] == 2.5 and not scaler.is_enabled()
    with pytest.raises(NotImplementedError, match="aiograd"):
        torch.amp.GradScaler("cpu")


def test_it_tells_when_a_transform_is_running():
    def answer(x):
        return x * torch._C._are_functorch_transforms_active()

    assert answer(torch.ones(1)) == 0 and torch.func.vmap(answer)(torch.ones(1)) == 1


def test_ctc_counts_the_alignments():
    scores = torch.zeros(2, 2, 2).log_softmax(2)  # "1" is spelt 11, 01 or 10, and "11" needs three steps
    losses = torch.nn.functional.ctc_loss(scores, torch.tensor([1, 1, 1]), [2, 2], [1, 2], reduction="none")
    assert (-losses).exp().tolist() == pytest.approx([0.75, 0])


def test_factories_take_the_strided_layout_only():
    assert torch.ones(1, layout=torch.zeros(1).layout, pin_memory=False).tolist() == [1]
    with pytest.raises(NotImplementedError, match=r"aiograd.*sparse_coo"):
        torch.zeros(1, layout=torch.sparse_coo)


def test_lu_factors_rebuild_the_matrix():
    matrix = torch.tensor([[0.0, 2], [4, 1]])
    factors = torch.linalg.lu_factor(matrix)
    assert factors.pivots.tolist() == [2, 2] and torch.linalg.multi_dot(torch.lu_unpack(*factors)).equal(matrix)
    assert torch.linalg.lu_solve(*factors, matrix).equal(torch.eye(2))
    with pytest.raises(RuntimeError, match="pivot 2 is 0"):
        torch.linalg.lu_factor(torch.ones(2, 2))


def test_settings_are_saved_as_dicts(tmp_path):
    settings = dataclasses.make_dataclass("Settings", ["kind"])(enum.Enum("Kind", {"A": "a"}).A)
    for given, expected in (settings, {"kind": "a"}), ({"args": argparse.Namespace(lr=2)}, {"args": {"lr": 2}}):
        with pytest.warns(UserWarning, match="aiograd.*as a dict"):
            torch.save(given, tmp_path / "settings")
        assert torch.load(tmp_path / "settings") == expected


def test_safetensors_tells_tied_weights_from_others(tmp_path):
    def model():
        layers = torch.nn.Sequential(*[torch.nn.Linear(300, 300, bias=False) for _ in range(3)])
        layers[1].weight, layers[2].weight.data = layers[0].weight, layers[2].weight.detach() * 2
        return layers

    safetensors.torch.save_model(source := model(), tmp_path / "model")
    assert [*safetensors.torch.load_file(tmp_path / "model")] == ["0.weight", "2.weight"]
    safetensors.torch.load_model(target := model(), tmp_path / "model")
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    assert source[0].weight[2].storage_offset() == 600


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_load_never_unpickles(tmp_path):
    torch.save({"x": torch.ones(1)}, tmp_path / "ours.pt")
    assert torch.load(tmp_path / "ours.pt", map_location="cpu", weights_only=True)["x"].item() == 1
    (tmp_path / "theirs.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(Exception, match="pickle"):
        torch.load(tmp_path / "theirs.pt", weights_only=False)


@pytest.mark.one_loop
async def test_aiograds_own_steps_and_capture_go_on_working():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 9)).double()
    optimizer, ids, losses = torch.optim.Adam(model.parameters(), 0.1, fused=True), torch.arange(9), []
    loss_of = ag.capture(lambda ids: torch.nn.functional.cross_entropy(model(ids), ids))
    for _ in range(8):
        async with ag.optim.transaction(optimizer):
            await (loss := loss_of(ids)).backward_async()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2 and loss_of.statistics().replays
    assert torch.func.hessian(lambda x: x.softmax(0)[0])(torch.ones(2)).dtype is torch.float32


def test_built_in_losses_count_as_instances_of_the_private_base():
    base = torch.nn.modules.loss._Loss
    assert isinstance(torch.nn.MSELoss(), base) and not isinstance(torch.nn.ReLU(), base)
