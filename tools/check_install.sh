#!/usr/bin/env bash
# Installs aiograd in empty environments outside the checkout, and runs the README's first example in each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$checkout/.venv/bin/python" -m build --outdir "$scratch/dist" "$checkout" > "$scratch/build.log" 2>&1 ||
    { cat "$scratch/build.log"; exit 1; }
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$checkout/README.md" > "$scratch/example.py"
cd "$scratch"

check() {
    local name=$1
    shift
    "${PYTHON:-python3}" -m venv "$name"
    "$name/bin/pip" install -q "$@"
    "$name/bin/python" -W error example.py > printed.txt
    grep -qxF '7.00' printed.txt
    "$name/bin/python" "$checkout/tools/missing_extras.py"
    echo "installed from $name: the README's example runs with $("$name/bin/pip" list --format freeze | grep -iE '^(numpy|anyio)=' | xargs)"
}

check wheel dist/*.whl
check sdist dist/*.tar.gz
check git "git+file://$checkout"
check wheel-on-lowest-versions dist/*.whl numpy==2.0.0 anyio==4.0.0
