"""Rules about the source that the linters cannot state."""

import ast

import pytest

from tests.api.surface import ROOT

PACKAGES = {
    "pserver": ".",
    "pserver_trainer": "trainer",
    "pserver_proto": "proto",
    "pserver_kernels": "kernels",
}


@pytest.fixture(scope="module")
def trees():
    paths = [path for package, root in PACKAGES.items() for path in (ROOT / root / package).rglob("*.py")]
    return {
        str(path.relative_to(ROOT)): ast.parse(path.read_bytes()) for path in paths if "_pb2" not in path.name
    }


def private_members(tree):
    """The private methods and attributes that the module's classes define."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    nodes = [node for kind in classes for node in ast.walk(kind)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    names |= {node.attr for node in nodes if is_own(node) and isinstance(node.ctx, ast.Store)}
    names |= {
        ast.unparse(node.target) for kind in classes for node in kind.body if isinstance(node, ast.AnnAssign)
    }
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def is_own(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def test_no_module_reaches_into_the_private_members_of_another(trees):
    defined = {path: private_members(tree) for path, tree in trees.items()}
    ours = set().union(*defined.values()) - {"_fields"}  # That one is public on a named tuple.
    reaching = [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not is_own(node) and node.attr in ours - defined[path]
    ]
    assert reaching == []


def test_every_class_has_a_docstring(trees):
    bare = [
        f"{path}: {node.name}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []
