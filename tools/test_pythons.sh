#!/usr/bin/env bash
# Runs the tests on Python 3.13 and on free-threaded 3.14, and says so when one cannot be found.
set -euo pipefail
cd "$(dirname "$0")/.."

# Prints the path of an interpreter: from PATH, from pyenv, or installed from conda-forge.
find_python() {
    local name=$1 prefix=$PWD/.venv-conda-$1
    shift
    for candidate in "$name" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/"$name" "$prefix/bin/python"; do
        if "$candidate" -c '' 2> /dev/null; then
            command -v "$candidate"
            return
        fi
    done
    if command -v micromamba > /dev/null && micromamba create -q -y -p "$prefix" -c conda-forge "$@" >&2; then
        echo "$prefix/bin/python"
    fi
}

run_on() {
    local name=$1 packages=$2 python
    shift 2
    python=$(find_python "$name" "$@")
    if [ -z "$python" ]; then
        echo "SKIPPED: $name was not found, and micromamba could not install it"
        return
    fi
    "$python" -m venv ".venv-$name"
    # shellcheck disable=SC2086
    ".venv-$name/bin/pip" install -q $packages
    ".venv-$name/bin/python" -VV
    # What is left out is about kernels and examples, not the interpreter, and would take CI past its half hour.
    ".venv-$name/bin/python" -m pytest -q -n 2 --dist worksteal -rsf \
        --ignore tests/examples --ignore tests/project/test_docs.py --ignore tests/ops/test_table.py \
        --ignore tests/cuda --ignore tests/distributions
}

run_on python3.13 "-e .[test]" python=3.13
# Not every package has a free-threaded build; the tests that need the others say that they were skipped.
packages="pytest pytest-asyncio pytest-timeout pytest-xdist hypothesis pandas scipy safetensors filelock tqdm"
PYTHON_GIL=0 run_on python3.14t "--only-binary=pandas,scipy,safetensors -e . $packages" python-freethreading=3.14
