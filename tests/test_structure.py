"""Rules on the source that import-linter cannot state."""

import ast
import graphlib
import pkgutil
import re

import pytest

from tests.support import ROOT
from trainmod.backends.table import BACKENDS

TABLE = "trainmod.backends.table"


def parsed(package):
    """Each of a package's modules, by name. A stub stands for an extension module."""
    modules = {}
    for file in [*(ROOT / package).rglob("*.py"), *(ROOT / package).rglob("*.pyi")]:
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = ast.parse(file.read_text())
    return modules


def functions_of(backend):
    """The functions that a row names, as "module:name"."""
    named = (backend.checker, backend.limiter, backend.loader, backend.writer)
    named += (
        backend.modeller,
        backend.standalone_writer,
        backend.standalone_runner,
        backend.standalone_modeller,
    )
    return [f"trainmod.backends.{function}" for function in named if function]


def imported_by(tree, modules):
    """Those of `modules` that `tree` imports anywhere, in a function or for typing too."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in modules else node.module)
    return found & modules.keys()


@pytest.mark.parametrize("package", ["trainmod", "benchmarks"])
def test_there_is_no_import_circle(package):
    modules = parsed(package)
    imports = {name: imported_by(tree, modules) for name, tree in modules.items()}
    if TABLE in imports:
        imports[TABLE] |= {name.partition(":")[0] for row in BACKENDS for name in functions_of(row)}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the circle


@pytest.mark.parametrize("row", BACKENDS, ids=lambda row: row.name)
def test_a_rows_functions_exist(row):
    assert all(callable(pkgutil.resolve_name(name)) for name in functions_of(row))


@pytest.mark.parametrize("row", BACKENDS, ids=lambda row: row.name)
def test_only_the_table_and_its_own_package_name_a_backend(row):
    own_package = "trainmod.backends." + row.loader.partition(".")[0]
    # The name itself, or the start of a dotted path. Messages and docstrings may mention it.
    pattern = re.compile(re.escape(row.name) + r"(\.\S*)?")
    naming = [
        f"{name}:{node.lineno}"
        for name, tree in parsed("trainmod").items()
        if name != TABLE and not name.startswith(own_package)
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and pattern.fullmatch(str(node.value))
    ]
    assert not naming
