"""The text of a tracked value. Printing it costs nothing, but a test of it is a use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from trainmod.frontends.torch.python_state.observer import is_called_by_model


class Text(str):
    """A real string, as `__str__` must return one. `track` makes a proxy of a fact about it."""

    __slots__ = ("origin", "track")
    origin: str
    track: Callable[[Any], Any]

    def __new__(cls, text: str, origin: str, track: Callable[[Any], Any]) -> Text:
        self = super().__new__(cls, text)
        self.origin, self.track = origin, track
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return str, (self.plain(),)

    def __str__(self) -> str:
        return self

    def __hash__(self) -> int:
        return hash(self.track(self.plain()) if _is_asked_by_model() else self.plain())

    def __int__(self) -> int:
        return int(self.derived(int(self.plain())))

    def __float__(self) -> float:
        return float(self.derived(float(self.plain())))

    def __radd__(self, other: Any) -> Any:
        return self.derived(other + self.plain())

    def plain(self) -> str:
        return str.__str__(self)

    def derived(self, result: Any) -> Any:
        """`result`, which was computed from this text, as the model should get it."""
        if not _is_asked_by_model():
            return result
        if type(result) is str:
            return Text(result, self.origin, self.track)
        if type(result) in (list, tuple):
            return type(result)(map(self.derived, result))
        return self.track(result)


def _is_asked_by_model() -> bool:
    return is_called_by_model(sys._getframe())


def _follow(name: str) -> None:
    def method(self: Text, *args: Any, **kwargs: Any) -> Any:
        plain = [x.plain() if type(x) is Text else x for x in args]
        result = getattr(self.plain(), name)(*plain, **kwargs)
        # A table that the model fills under such keys must find them again.
        is_own_key = name == "__eq__" and type(args[0]) is Text and args[0].origin == self.origin
        return result if is_own_key else self.derived(result)

    setattr(Text, name, method)


for _name in (
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__"),
    *("startswith", "endswith", "count", "find", "rfind", "index", "rindex"),
    *("__add__", "__getitem__", "__format__", "zfill", "ljust", "rjust", "lower", "upper"),
    *("strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "replace"),
    *("split", "rsplit", "partition", "rpartition"),
):
    _follow(_name)
