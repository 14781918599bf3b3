"""Only `frontends/torch/compat.py` touches what is private to torch."""

import ast
import pathlib

import pytest

import trainmod

FRONT_END = pathlib.Path(trainmod.__file__).parent / "frontends" / "torch"
COMPAT = FRONT_END / "compat.py"

# Private to torch, though they have no underscore.
UNMARKED = {"py_kernels", "impl_aten", "decompose", "shape_env", "experimental"}
SIZE_NODE_MEMBERS = {"expr", "hint", "evaluate"}
# Python's own: of `sys`, named tuples, `random` and `subprocess`.
PYTHONS = {"_getframe", "_asdict", "_fields", "_replace", "_inst", "_execute_child"}


def is_private(name):
    return name in UNMARKED or (name.startswith("_") and not name.endswith("_"))


def names_defined(tree):
    """The names that a file gives to its functions, and to attributes of its own objects."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Assign(targets=[ast.Name(id="__slots__")], value=slots):
                yield from ast.literal_eval(slots)


def private_uses(tree, ours=frozenset()):
    """Each private name in `tree`, with its line. Those in `ours` are private to trainmod."""
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import(names=aliases):
                paths = [alias.name.split(".") for alias in aliases]
                names = [part for path in paths if path[0] == "torch" for part in path]
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] == "torch":
                names = module.split(".") + [alias.name for alias in node.names]
            case ast.Attribute(value=ast.Name(id="aten")):
                pass  # the name of an operator
            case ast.Attribute(value=ast.Attribute(attr="node")) if node.attr in SIZE_NODE_MEMBERS:
                yield f"node.{node.attr}", node.lineno
            case ast.Attribute(attr=name) if name not in ours or is_under_torch(node):
                names = [name]
            case ast.Call(func=function, args=[_, ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("attr", "replaced_here")) and name not in ours:
                    names = [name]
        yield from ((name, node.lineno) for name in names if is_private(name))


def is_under_torch(attribute):
    return ast.unparse(attribute).startswith("torch.")


def test_no_other_module_touches_a_private_interface():
    # The import contracts keep torch inside the front end.
    trees = {file: ast.parse(file.read_text()) for file in FRONT_END.rglob("*.py")}
    del trees[COMPAT]
    of_training_module = {"_state"}
    found = []
    for file, tree in trees.items():
        ours = PYTHONS | of_training_module | set(names_defined(tree))
        for name, line in private_uses(tree, ours):
            found.append(f"{file.relative_to(FRONT_END)}:{line}: {name}")
    assert not found, "Put these behind a function of compat.py."


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch._ops import OpOverload",
        "from torch.utils._pytree import tree_leaves",
        "from torch.export.dynamic_shapes import _DimHint",
        "from torch.fx.experimental import symbolic_shapes",
        "torch._check(True)",
        "func._schema.name",
        "op.py_kernels.clear()",
        "size.node.hint",
        "getattr(x, '_base', None)",
        "process.replaced_here(Distribution, '_validate_args', False)",
    ],
)
def test_the_scan_finds(code):
    assert list(private_uses(ast.parse(code)))
