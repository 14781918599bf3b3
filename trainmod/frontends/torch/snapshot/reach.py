"""Finding the Python objects that a model's code can reach and change."""

from __future__ import annotations

import array
import collections
import dis
import functools
import glob
import itertools
import random
import re
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.snapshot import holders
from trainmod.frontends.torch.snapshot.holders import Holder

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
# Their objects belong to the process, or mirror something outside it that cannot be put back.
_OPAQUE = re.compile(
    r"(logging|threading|_?io|socket|ssl|asyncio|concurrent|multiprocessing|subprocess|tempfile"
    r"|typing|enum|pathlib|importlib|unittest|_pytest|sympy|tqdm|wandb|mlflow|loguru|rich"
    r"|trainmod(?!\.frontends\.onnx\.module)"
    r"|matplotlib|pandas|IPython|ipykernel|tensorboardX?|torch\.utils\.(tensorboard|data)"
    r"|torch\.(_ops|_library|_subclasses|_dynamo(?!\.eval_frame)|fx\.(graph|node|experimental)))"
    r"(\.|$)"
)
_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "trainmod"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_CACHE = type(functools.cache(len))
_DATA = {
    *(dict, list, set, collections.deque, collections.defaultdict, collections.Counter),
    *(np.ndarray, Tensor, _CACHE),
}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    collections.defaultdict: ("default_factory",),
    np.random.Generator: ("bit_generator",),
}


class Reach:
    """A breadth-first walk, so that each object gets its shortest path.

    It goes through all data, and through the user's own code to the globals that it names. Of an
    installed library's code it follows only `forward` and `__call__`, within their file, and to
    plain data.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.arrays: list[tuple[str, Any]] = []
        self.iterators: list[tuple[str, Any]] = []
        # With each object, so that its id is not reused.
        self._seen: dict[Any, Any] = {}
        self._data: collections.deque[tuple[Any, str]] = collections.deque()
        # Code waits for data: `encoder.step` is a better path than one through a global.
        self._code: collections.deque[tuple[Any, str]] = collections.deque()
        for path, root in roots.items():
            self._add(root, path)
        while self._data or self._code:
            self._visit(*(self._data or self._code).popleft())

    def _is_new(self, key: Any, x: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = x
        return is_new

    def _add(self, x: Any, path: str) -> None:
        if type(x) not in _ATOMS and self._is_new(id(x), x):
            is_code = issubclass(type(x), type | types.FunctionType)
            (self._code if is_code else self._data).append((x, path))

    def _hold(self, holder: Holder, keys: Iterable[Any] | None = None) -> None:
        """Keep `holder`, and walk on through its entries, or only those with `keys`."""
        self.holders.append(holder)
        for key in holder.saved if keys is None else keys:
            x = holder.saved[key]
            if type(x) is itertools.count and re.fullmatch(r"count\([-\d, ]+\)", repr(x)):
                self.holders.append(holders.Count(x, holder.path_of(key), holder, key))
            elif type(x) not in _ATOMS and x is not holders.MISSING:
                self._add(x, holder.path_of(key))

    def _visit(self, x: Any, path: str) -> None:
        # Not isinstance, which a proxy answers by running its own code.
        kind = type(x)
        if issubclass(kind, type):
            self._visit_class(x)
        elif kind is types.FunctionType:
            self._visit_function(x)
        elif not issubclass(kind, types.ModuleType) and not _is_opaque(kind):
            self._visit_attributes(x, path)
            self._visit_contents(x, path)
            self._add(kind, "")

    def _visit_attributes(self, x: Any, path: str) -> None:
        kind = type(x)
        if kind.__dictoffset__ and kind not in weakref.ProxyTypes:
            attributes = object.__getattribute__(x, "__dict__")
            for name in compat.MODULE_TABLES if issubclass(kind, nn.Module) else ():
                registry = attributes.get(name)
                if isinstance(registry, dict) and self._is_new(id(registry), registry):
                    self._hold(holders.Attributes(registry, path))
            if isinstance(attributes, dict) and self._is_new(id(attributes), attributes):
                self._hold(holders.Attributes(attributes, path))
        if members := _slots(kind):
            self._hold(holders.Slots(x, members, path))
        for wrapper, names in _WRAPPERS.items():
            for name in names if issubclass(kind, wrapper) else ():
                self._add(getattr(x, name), f"{path}.{name}")

    def _visit_contents(self, x: Any, path: str) -> None:
        kind = type(x)
        if issubclass(kind, dict):
            self._hold(holders.Items(x, path))
            for key in dict.keys(x):
                self._add(key, f"a key of {path}")
        elif issubclass(kind, list | collections.deque):
            self._hold(holders.Sequence(x, path))
        elif issubclass(kind, set):
            self._hold(holders.Members(x, path))
        elif issubclass(kind, tuple | frozenset):
            for i, item in enumerate(x):
                self._add(item, f"{path}[{i}]")
        elif kind is types.MappingProxyType:
            for key, item in x.items():
                self._add(item, f"{path}[{key!r}]")
        elif issubclass(kind, Tensor):
            self._visit_tensor(x, path)
        elif issubclass(kind, np.ndarray):
            self.arrays.append((path, x))
            if x.flags.writeable and not isinstance(x, np.memmap):
                self.holders.append(holders.ArrayContents(x, path))
            for i, item in enumerate(x.flat if x.dtype == object else ()):
                self._add(item, f"{path}.flat[{i}]")
        elif issubclass(kind, bytearray | array.array):
            self.holders.append(holders.Bytes(x, path))
        elif issubclass(kind, holders.GeneratorState.TYPES):
            if not isinstance(x, random.SystemRandom):
                self.holders.append(holders.GeneratorState(x, path))
        elif issubclass(kind, weakref.ref):
            self._add(weakref.ref.__call__(x), f"{path}()")
        elif issubclass(kind, compat.RecursiveScriptModule):
            self.holders.append(holders.ScriptedMode(x, path))
        elif kind is _CACHE:
            self.holders.append(holders.Cache(x, path))
        elif hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
            self.iterators.append((path, x))

    def _visit_tensor(self, x: Tensor, path: str) -> None:
        if nn.parameter.is_lazy(x):
            return
        self.tensors.append((path, x))
        self._hold(holders.TensorFields(x, path), keys=())
        for name in compat.TENSOR_HOOK_TABLES:
            self._add(getattr(x, name), f"{path}.{name}")

    def _visit_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._add(base, "")
        if _is_framework(kind.__module__) or _is_opaque(kind):
            return
        holder = holders.ClassAttributes(kind, kind.__name__)
        names = list(holder.saved)
        if _is_installed(kind.__module__):
            names = [n for n in names if n in ("forward", "__call__") or _is_data(holder.saved[n])]
        self._hold(holder, names)

    def _visit_function(self, function: types.FunctionType) -> None:
        name, code, namespace = function.__name__, function.__code__, function.__globals__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(id(cell), cell):
                self._hold(holders.ClosureCell(cell, variable))
        module = namespace.get("__name__")
        if _is_framework(module):
            return
        self._hold(holders.Attributes(vars(function), name))
        self._add(function.__defaults__, f"{name}.__defaults__")
        self._add(function.__kwdefaults__, f"{name}.__kwdefaults__")
        variables, attributes = _names(code)
        for variable in variables:
            x = namespace.get(variable)
            if not _is_installed(module) or (variable in namespace and _is_data(x)):
                self._visit_global(namespace, variable, "", attributes)
            elif type(x) is types.FunctionType and x.__module__ == module:
                self._add(x, variable)

    def _visit_global(
        self, namespace: dict[str, Any], name: str, path: str, attributes: tuple[str, ...]
    ) -> None:
        if self._is_new((id(namespace), name), namespace):
            self._hold(holders.Global(namespace, name, path))
        x: Any = namespace.get(name)
        if type(x) is types.ModuleType and self._is_new((id(x), attributes), x):
            is_users = not _is_framework(x.__name__) and not _is_installed(x.__name__)
            for attribute in attributes if is_users else ():
                if attribute in vars(x):
                    self._visit_global(vars(x), attribute, x.__name__, attributes)


def _is_data(x: Any) -> bool:
    return type(x) in _ATOMS or type(x) in _DATA


def _is_opaque(kind: type) -> bool:
    return any(_OPAQUE.match(str(base.__module__)) for base in _own_bases(kind))


def _own_bases(kind: type) -> list[type]:
    """A user's class may derive from `Generic`, and is still the user's."""
    return [kind, *(base for base in kind.__mro__ if base.__module__ in ("logging", "threading"))]


def _is_framework(module: Any) -> bool:
    package = str(module).partition(".")[0]
    has_file = getattr(sys.modules.get(package), "__file__", None) is not None
    # A user's file may have the name of a standard module, such as code.py.
    return package in _FRAMEWORKS and (
        package == "trainmod" or not has_file or _is_installed(package)
    )


def _is_installed(module: Any) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or not isinstance(file, str):
        return False
    package = sys.modules.get(module.partition(".")[0])
    return file.startswith(_INSTALLED) or _has_record(getattr(package, "__file__", None))


@functools.cache
def _has_record(file: str | None) -> bool:
    """Whether pip put the package with this `__init__.py` there, as `pip install --target` does."""
    folder = Path(file or "").parent
    return any(folder.parent.glob(f"{glob.escape(folder.name)}-*.dist-info/RECORD"))


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that `code` names, in its inner functions too."""
    variables = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    attributes = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_variables, inner_attributes = _names(constant)
            variables += inner_variables
            attributes += inner_attributes
    return tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(attributes))
