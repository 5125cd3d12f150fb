PYTHON ?= python3

.PHONY: test parity lint demo bench soak

test: .venv/installed
	.venv/bin/python -m pytest -q -n 2

# The tests that use PyTorch as the oracle.
parity: .venv-parity/installed
	.venv-parity/bin/python -m pytest -q -n 2 tests/parity/test_*.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

demo: .venv/installed
	.venv/bin/python examples/digits_service.py

soak: .venv/installed
	.venv/bin/python -m tests.soak

bench: .venv-parity/installed
	.venv-parity/bin/python benchmarks/speed.py
	.venv-parity/bin/python benchmarks/service.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e '.[test,lint]'
	touch $@

.venv-parity/installed: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/pip install -q torch==2.13.0
	.venv-parity/bin/pip install -q -e '.[test]' expecttest transformers
	touch $@
