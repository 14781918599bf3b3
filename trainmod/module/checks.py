"""The model's own checks of a batch, which fail a run with an index that says which one it was."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

from trainmod.errors import InputError


def code_of(message: str) -> int:
    """The index that the check with this message fails on. It has ten digits, and fits int32."""
    return 10**9 + zlib.crc32(message.encode()) % 10**9


def failed_check(error: BaseException, messages: Iterable[str]) -> InputError | None:
    """The error for the check whose code is in a runtime's `error`, if there is one."""
    for message in messages:
        if str(code_of(message)) in str(error):
            return InputError(f"{message.rstrip('.')}. Weights and buffers are as they were.")
    return None
