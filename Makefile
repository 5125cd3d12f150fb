PYTHON ?= python3

.PHONY: test test-programs test-debug test-pythons test-anyio test-tables interleavings released parity libraries lint docs api install-check demo bench soak

# These start servers, clusters or a process for each page of the manual.
PROGRAMS = tests/distributed tests/examples tests/project/test_docs.py

test: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(PROGRAMS))

test-programs: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --dist worksteal $(PROGRAMS)

test-debug: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --asyncio-debug -k "asyncio or uvloop"

test-pythons:
	tools/test_pythons.sh

# 4.7 to 4.15 swallow any cancel whose __context__ is one of theirs.
test-anyio: .venv/installed
	for version in 4.0.0 4.15.0; do \
		.venv/bin/pip install -q --no-deps --upgrade --target .venv/anyio-$$version anyio==$$version sniffio && \
		PYTHONPATH=.venv/anyio-$$version .venv/bin/python -m pytest -q -n 2 -k "cancel or anyio or deadline" \
			tests/scheduler tests/backward tests/optim tests/serialization || exit 1; \
	done

test-tables: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --dist worksteal --every-row -m sampled

interleavings: .venv/installed
	.venv/bin/python -m pytest -q -n 2 --every-line tests/atomic/test_interleavings.py

released: .venv/installed
	.venv/bin/python tools/released.py

# The tests that use PyTorch as the oracle.
parity: .venv-parity/installed
	.venv-parity/bin/python -m pytest -q -n 2 tests/parity/test_*.py

# PyTorch's libraries on aiograd, where there is no PyTorch. The parity environment lends the oracle.
libraries: .venv-libraries/installed .venv-parity/installed
	ORACLE=.venv-parity/bin/python .venv-libraries/bin/python -m pytest -q -n 2 tests/libraries/test_*.py

lint: .venv/tools-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/mypy tests/project/typed_program.py
	.venv/bin/pyright --pythonpath .venv/bin/python tests/project/typed_program.py
	.venv/bin/lint-imports

docs: .venv/tools-installed
	.venv/bin/mkdocs build

api: .venv/installed
	.venv/bin/python tools/api_reference.py

install-check: .venv/tools-installed
	PYTHON=$(PYTHON) tools/check_install.sh

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits_service.py

soak: .venv/installed
	.venv/bin/python -m tests.soak

bench: .venv-parity/installed .venv-libraries/installed
	.venv-parity/bin/python benchmarks/speed.py
	.venv-parity/bin/python benchmarks/speed.py --ours captured
	.venv-parity/bin/python benchmarks/speed.py --ours captured --adam
	.venv-parity/bin/python benchmarks/floor.py
	.venv-parity/bin/python benchmarks/service.py
	.venv-parity/bin/python benchmarks/learning.py
	.venv-parity/bin/python benchmarks/transforms.py
	.venv-parity/bin/python benchmarks/layers.py
	.venv-libraries/bin/python benchmarks/libraries.py .venv-parity/bin/python
	.venv-parity/bin/python benchmarks/stalls.py
	.venv-parity/bin/python benchmarks/digits.py
	.venv-parity/bin/python benchmarks/remote.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e '.[test]'
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q --no-compile -e '.[uvloop,native]' fastapi uvicorn httpx scikit-learn tqdm
	touch $@

.venv/tools-installed: .venv/installed
	.venv/bin/pip install -q -e '.[tools]'
	touch $@

.venv-parity/installed: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/pip install -q torch==2.13.0
	.venv-parity/bin/pip install -q -e '.[test]' expecttest autograd
	touch $@

.venv-libraries/installed: pyproject.toml tests/libraries/requirements.txt tests/libraries/requiring_torch.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install -q -e '.[safetensors]' -r tests/libraries/requirements.txt
	.venv-libraries/bin/pip install -q --no-deps -r tests/libraries/requiring_torch.txt
	touch $@
