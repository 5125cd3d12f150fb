"""Programs written for PyTorch's libraries keep the same numbers on aiograd."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("with_*.py"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_gives_what_it_does_on_pytorch(program, run, tmp_path):
    run(os.environ["ORACLE"], program, tmp_path / "theirs.npz")
    run(sys.executable, "-m", "aiograd.compat", program, tmp_path / "ours.npz", EXPECTED_LIBRARY="aiograd")
    with np.load(tmp_path / "ours.npz") as ours, np.load(tmp_path / "theirs.npz") as theirs:
        assert ours.files == theirs.files
        floor = 1e-3 * np.median([np.abs(each).max() for each in theirs.values()])  # some gradients are only rounding
        for name, expected in theirs.items():
            margin = 2e-3 * max(np.abs(expected).max(), floor)
            np.testing.assert_allclose(ours[name], expected, 0, margin, err_msg=name, strict=True)


def test_an_installed_pytorch_stays_unloaded(run):
    program = Path(__file__).with_name("programs") / "with_einops.py"
    assert "arrays" in run(os.environ["ORACLE"], "-m", "aiograd.compat", program, EXPECTED_LIBRARY="aiograd")
