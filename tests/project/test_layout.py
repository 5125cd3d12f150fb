"""What the layer check cannot say about the source."""

import ast
import graphlib
from pathlib import Path

import pytest

import aiograd

PACKAGE = Path(aiograd.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("package", ["_backward", "_scheduler", "_atomic"])
def test_no_import_cycle_not_even_for_types(package):
    imports = {
        module_of(path): {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        for path, tree in TREES.items()
        if path.parent.name == package
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports) > 3


def test_every_class_says_what_it_is():
    classes = [(path, node) for path, tree in TREES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert classes and not [f"{module_of(path)}.{node.name}" for path, node in classes if not ast.get_docstring(node)]


def test_reference_counts_are_read_in_one_module():
    assert [module_of(path) for path in TREES if "getrefcount" in path.read_text()] == ["aiograd._atomic.holders"]
