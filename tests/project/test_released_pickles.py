"""A pickle that format 1's release wrote: a model in training, and public classes and functions by reference."""

from pathlib import Path

from tests.helpers import run_program

PROGRAM = """
    import pickle, pkgutil
    saved = pickle.loads(open({path!r}, "rb").read())  # before aiograd has been imported
    import numpy as np, aiograd as ag
    (model, optimizer), x = pickle.loads(saved["parts"]), ag.tensor([[1.0, 2.0], [0.0, 5.0], [3.0, -1.0]])
    for expected in saved["losses"]:
        optimizer.zero_grad()
        (loss := (model(x) * x).sum()).backward()
        optimizer.step()
        np.testing.assert_allclose(loss.item(), expected, 1e-3)
    assert ag.rand(2, generator=model.generator).tolist() == saved["draw"]
    assert model.where is ag.device("cpu:1") and model.check is ag.check_cancelled
    assert all(value is pkgutil.resolve_name(name) for name, value in saved["names"].items())
    print(saved["values"][0].finished, repr(saved["values"][1]))
"""


def test_it_loads_and_training_goes_on():
    path = Path(__file__).with_name("objects_format_1.pickle")
    assert run_program(PROGRAM.format(path=str(path))) == "3 Overloaded('busy')"
