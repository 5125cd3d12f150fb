"""`install` changes the whole process, so the scenarios run in one of their own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)


def test_the_scenarios_hold():
    ended = python(
        "-m",
        "aiograd.compat",
        "-m",
        "pytest",
        "-q",
        "--assert=plain",
        "-p",
        "no:cacheprovider",
        "tests/compat/scenarios.py",
    )
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout + ended.stderr


def test_a_script_runs_as_it_would_alone(tmp_path):
    (tmp_path / "neighbour.py").write_text("import torch\nONE = torch.ones(1)")
    (tmp_path / "script.py").write_text(
        "import sys, neighbour\nprint(__name__, sys.argv[1:], neighbour.ONE)\nsys.exit(3)"
    )
    ended = python("-m", "aiograd.compat", tmp_path / "script.py", "-m", "--help", "--", "x")
    assert (ended.returncode, ended.stdout) == (3, "__main__ ['-m', '--help', '--', 'x'] tensor([1.])\n")
    assert "there is no file" in python("-m", "aiograd.compat", "absent.py").stderr


def test_it_refuses_once_pytorch_is_imported_and_then_changes_nothing():
    program = """
import sys, types, numpy, aiograd.compat
sys.modules["torch"] = types.ModuleType("torch")
try:
    aiograd.compat.install()
finally:
    print(isinstance(aiograd.ones(1).dtype, numpy.dtype))
"""
    ended = python("-c", program)
    assert "PyTorch is already imported" in ended.stderr and ended.stdout == "True\n"
