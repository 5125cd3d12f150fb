"""These tests run where the libraries are installed and PyTorch is not. `ORACLE` names a Python that has it."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

import aiograd

aiograd.compat.install()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("default"))  # the libraries warn of their own affairs


@pytest.fixture
def run():
    """Runs a Python with these libraries, and gives what it printed."""

    def run(python, *arguments, **variables):
        paths = os.pathsep.join([str(Path(__file__).parents[2]), sysconfig.get_path("purelib")])
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **variables}
        ended = subprocess.run([python, *arguments], env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return run
