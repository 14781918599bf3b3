"""Changes that Ctrl-C cannot cut in two.

Python runs a signal's handler only between bytecodes. So a list of calls to functions written in C,
made from a loop written in C, is made whole or not begun, however many signals come.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise, repeat, starmap
from operator import call, is_not, setitem
from typing import Any, TypeAlias

# A function that runs no Python code, such as `setattr` or a ufunc, and then its arguments.
Call: TypeAlias = tuple[Any, ...]

_ALWAYS_FALSE = repeat(False)


def commit(calls: Iterable[Call]) -> bool:
    """Make the calls in turn, with no interrupt between them. `calls` must not be a generator.

    A call that returns False declines: the rest are not made, and the result is False.
    """
    return all(map(is_not, starmap(call, calls), _ALWAYS_FALSE))


def assignment(target: Any, values: Any) -> Call:
    """The call that does `target[...] = values`."""
    return setitem, target, ..., values


def snapshot(arrays: Iterable[Any]) -> Callable[[], object]:
    """Copy the arrays, and return a function that puts their values back, once.

    That function runs no Python code. Called first in an `except` or `finally` block, it cannot be
    forestalled by a second interrupt.
    """
    calls = [(setitem, array, ..., array.copy()) for array in arrays]
    return partial(list, starmap(call, calls))


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` asks the program to stop, or came from a signal's handler."""
    if not isinstance(error, Exception):
        return True
    # A handler may raise any type, but it alone is passed the frame that it was called from.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in pairwise(frames):
        for value in callee.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is caller for argument in arguments):
                return True
    return False
