"""Whether a trace failed as eager PyTorch would have on the same way, or only for being a trace."""

from __future__ import annotations

import dis
import linecache
import re
from collections.abc import Iterator
from types import TracebackType

from trainmod.errors import ExportError
from trainmod.frontends.torch.tracing.location import is_users

_OF_TRACING = re.compile(r"Sym[A-Z]|[Ss]ymbolic|[Ff]ake|[Mm]eta\b|numpy|allocated|Number|subclass")
_OF_EAGER = (
    *(RuntimeError, IndexError, ValueError, AssertionError, TypeError, AttributeError),
    *(KeyError, UnboundLocalError, ZeroDivisionError),
)
_OURS = ("trainmod.ir", "trainmod.frontends.torch.operators.rules", "sympy")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def reason(error: ExportError) -> str | None:
    """What the model would raise, or None if the failure may be the trace's own."""
    cause = error.__cause__ or error
    entries = list(_entries(cause.__traceback__))
    if is_deliberate(error):
        return _described(cause)
    for entry in entries:
        # The message of the error could not be made, as it reads a value.
        if is_users(entry.tb_frame.f_code.co_filename) and (line := _line_of_raise(entry)):
            return f"`{linecache.getline(entry.tb_frame.f_code.co_filename, line).strip()}`"
    if type(cause) not in _OF_EAGER or _OF_TRACING.search(str(cause)):
        return None
    modules = (str(entry.tb_frame.f_globals.get("__name__")) for entry in entries)
    return None if any(name.startswith(_OURS) for name in modules) else _described(cause)


def is_deliberate(error: ExportError) -> bool:
    """Whether a `raise` or an `assert` of the model's own is the cause."""
    entries = list(_entries(error.__cause__.__traceback__)) if error.__cause__ else []
    if not entries or not is_users(entries[-1].tb_frame.f_code.co_filename):
        return False
    return dis.opname[entries[-1].tb_frame.f_code.co_code[entries[-1].tb_lasti]] == "RAISE_VARARGS"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _line_of_raise(entry: TracebackType) -> int | None:
    """The line of the `raise` that this frame is bound to come to."""
    for instruction in dis.get_instructions(entry.tb_frame.f_code):
        if instruction.offset < entry.tb_lasti:
            continue
        if instruction.opname == "RAISE_VARARGS" and instruction.positions:
            return instruction.positions.lineno
        if instruction.opcode in _JUMPS or instruction.opname.startswith(("RETURN", "RERAISE")):
            break
    return None
