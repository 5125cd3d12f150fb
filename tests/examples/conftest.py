import importlib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports an example by name, as running one of its neighbours would."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module
