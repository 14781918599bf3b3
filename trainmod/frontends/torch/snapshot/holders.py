"""Each kind of mutable Python object, seen as a table whose entries can be read and put back.

Writes go through the built-in base type, so that no method of a subclass runs.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from trainmod.frontends.torch import compat

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()


class Holder:
    """`target`, and the entries that it had when the holder was made."""

    # Whether the entries are the target's own objects, and not copies of its contents.
    has_references = True

    def __init__(self, target: Any, path: str) -> None:
        self.target = target
        self.path = path
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        """Set one entry, or remove it if `value` is MISSING."""
        raise NotImplementedError

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)

    def same(self, before: Any, after: Any) -> bool:
        return before is after

    def differences(self) -> list[tuple[Any, Any, Any]]:
        """The key, old value and new value of each entry that is not what it was."""
        now = self.read()
        entries = ((k, self.saved.get(k, MISSING), now.get(k, MISSING)) for k in self.saved | now)
        return [entry for entry in entries if not self.same(*entry[1:])]

    def restore(self) -> None:
        for key, before, _ in self.differences():
            self.write(key, before)


class Attributes(Holder):
    """A dict whose keys read as attributes, such as an instance's `__dict__`."""

    @property
    def _base(self) -> Any:
        is_ordered = isinstance(self.target, collections.OrderedDict)
        return collections.OrderedDict if is_ordered else dict

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.target))

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base.__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            self._base.__delitem__(self.target, key)

    def restore(self) -> None:
        if not self.saved and not dict.__len__(self.target):
            return
        super().restore()
        if list(self._base.keys(self.target)) != list(self.saved):
            self._base.clear(self.target)
            for key, value in self.saved.items():
                self.write(key, value)


class Items(Attributes):
    def path_of(self, key: Any) -> str:
        is_plain = isinstance(key, str | int | float | tuple | None)
        return f"{self.path}[{repr(key) if is_plain else type(key).__name__}]"


class Global(Holder):
    """One name of a Python module. The module's other names are not the model's."""

    def __init__(self, namespace: dict[str, Any], name: str, path: str) -> None:
        self._name = name
        super().__init__(namespace, path)

    def read(self) -> dict[Any, Any]:
        return {self._name: self.target.get(self._name, MISSING)}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.target.pop(key, None)
        else:
            self.target[key] = value


class Sequence(Holder):
    """A list or a deque."""

    @property
    def _base(self) -> Any:
        return list if isinstance(self.target, list) else collections.deque

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self._base.__iter__(self.target)))

    def path_of(self, key: Any) -> str:
        return f"{self.path}[{key}]"

    def write(self, key: Any, value: Any) -> None:
        self._fill(x for x in (self.read() | {key: value}).values() if x is not MISSING)

    def restore(self) -> None:
        if self.differences():
            self._fill(self.saved.values())

    def _fill(self, items: Iterable[Any]) -> None:
        self._base.clear(self.target)
        self._base.extend(self.target, items)


class Members(Holder):
    """A set, in which each member is its own key."""

    def read(self) -> dict[Any, Any]:
        return {x: x for x in set.__iter__(self.target)}

    def path_of(self, key: Any) -> str:
        return self.path

    def write(self, key: Any, value: Any) -> None:
        set.discard(self.target, key)
        if value is not MISSING:
            set.add(self.target, value)


class Slots(Holder):
    """The attributes that `__slots__` declares."""

    def __init__(self, target: Any, members: dict[str, Any], path: str) -> None:
        self._members = members
        super().__init__(target, path)

    def read(self) -> dict[Any, Any]:
        entries = {}
        for name, member in self._members.items():
            with contextlib.suppress(AttributeError):
                entries[name] = member.__get__(self.target)
        return entries

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._members[key].__set__(self.target, value)
        elif key in self.read():
            self._members[key].__delete__(self.target)


class ClassAttributes(Holder):
    def read(self) -> dict[Any, Any]:
        # Python adds some of its own on first use, such as __annotations__ and __slotnames__.
        return {
            name: value
            for name, value in vars(self.target).items()
            if not name.startswith("__") or isinstance(value, types.FunctionType)
        }

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.target, key, value)
        elif key in vars(self.target):
            type.__delattr__(self.target, key)


class Single(Holder):
    """An object with one entry, whose path is the object's."""

    def path_of(self, key: Any) -> str:
        return self.path


class ClosureCell(Single):
    def read(self) -> dict[Any, Any]:
        try:
            return {None: self.target.cell_contents}
        except ValueError:
            return {}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


class ArrayContents(Single):
    has_references = False

    def read(self) -> dict[Any, Any]:
        return {None: np.array(self.target, subok=False)}

    def same(self, before: Any, after: Any) -> bool:
        return bool(before.shape == after.shape and before.tobytes() == after.tobytes())

    def write(self, key: Any, value: Any) -> None:
        if self.target.shape != np.shape(value):
            self.target.resize(np.shape(value), refcheck=False)
        np.copyto(np.asarray(self.target), value)


class Bytes(Single):
    """A bytearray or an `array.array`."""

    has_references = False

    def read(self) -> dict[Any, Any]:
        return {None: self.target[:]}

    def same(self, before: Any, after: Any) -> bool:
        return bytes(before) == bytes(after)

    def write(self, key: Any, value: Any) -> None:
        self.target[:] = value


class GeneratorState(Single):
    """A random generator of Python, NumPy or torch."""

    has_references = False
    TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)

    def read(self) -> dict[Any, Any]:
        if isinstance(self.target, random.Random):
            return {None: random.Random.getstate(self.target)}
        if isinstance(self.target, np.random.BitGenerator):
            return {None: self.target.state}
        return {None: self.target.get_state()}

    def same(self, before: Any, after: Any) -> bool:
        if isinstance(before, dict):
            return all(self.same(before[key], after[key]) for key in before)
        if isinstance(self.target, np.random.RandomState) and isinstance(before, tuple):
            return all(map(self.same, before, after))
        if isinstance(before, np.ndarray | torch.Tensor):
            return bool((before == after).all())
        return bool(before == after)

    def write(self, key: Any, value: Any) -> None:
        if isinstance(self.target, random.Random):
            random.Random.setstate(self.target, value)
        elif isinstance(self.target, np.random.BitGenerator):
            self.target.state = value
        else:
            self.target.set_state(value)


class Count(Single):
    """An `itertools.count`. It cannot be wound back, so a new one takes its place."""

    has_references = False

    def __init__(self, target: Any, path: str, owner: Holder, key: Any) -> None:
        self._owner, self._key = owner, key
        super().__init__(target, path)

    def read(self) -> dict[Any, Any]:
        now = self._owner.read().get(self._key)
        text = repr(now if isinstance(now, itertools.count) else self.target)
        return {None: int(text.partition("(")[2].rstrip(")").split(",")[0])}

    def same(self, before: Any, after: Any) -> bool:
        return bool(before == after)

    def write(self, key: Any, value: Any) -> None:
        step = repr(self.target).rstrip(")").partition(",")[2] or 1
        self._owner.saved[self._key] = itertools.count(value, int(step))
        self._owner.write(self._key, self._owner.saved[self._key])


class TensorFields(Holder):
    """What Python code can set on a tensor, apart from its contents."""

    def __init__(self, target: Any, path: str) -> None:
        super().__init__(target, path)
        self._data = target.data

    def read(self) -> dict[Any, Any]:
        x = self.target
        return {"requires_grad": x.requires_grad, "grad": x.grad if _is_leaf(x) else None}

    def write(self, key: Any, value: Any) -> None:
        if _is_leaf(self.target):
            setattr(self.target, key, value)

    def restore(self) -> None:
        x, data = self.target, self._data
        if x.layout == torch.strided and not x.is_nested and _place(x) != _place(data):
            x.data = data
        super().restore()


def _is_leaf(x: torch.Tensor) -> bool:
    try:
        return x.is_leaf
    except RuntimeError:  # one of several views, such as `chunk` gives, of a tensor since written
        return False


def _place(x: torch.Tensor) -> tuple[Any, ...]:
    return compat.storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype


class TensorContents(Single):
    has_references = False

    def read(self) -> dict[Any, Any]:
        return {None: self.target.detach().clone()}

    def same(self, before: Any, after: Any) -> bool:
        if before.shape != after.shape or before.dtype != after.dtype:
            return False
        return bool(((before == after) | ((before != before) & (after != after))).all())

    def write(self, key: Any, value: Any) -> None:
        self.target.data.copy_(value)


class ScriptedMode(Holder):
    """A TorchScript module keeps `training` outside its `__dict__`."""

    def read(self) -> dict[Any, Any]:
        return {"training": self.target.training}

    def write(self, key: Any, value: Any) -> None:
        self.target.training = value


class Cache(Holder):
    """A `functools.lru_cache`. New entries cannot be told from old, so all of them are dropped."""

    def __init__(self, target: Any, path: str) -> None:
        super().__init__(target, path)
        self._misses = target.cache_info().misses

    def read(self) -> dict[Any, Any]:
        return {}

    def restore(self) -> None:
        if self.target.cache_info().misses != self._misses:
            self.target.cache_clear()
            self._misses = 0
