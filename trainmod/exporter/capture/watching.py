"""Tracing a method while watching the Python around it."""

from __future__ import annotations

from collections.abc import Mapping

from trainmod.exporter.calling import Call
from trainmod.exporter.capture.joint import Trace, trace
from trainmod.exporter.capture.symbols import Symbols
from trainmod.exporter.ir.value import Value


def watched_trace(call: Call, leaves: Mapping[str, Value]) -> tuple[Trace, Trace, Symbols]:
    return trace(call, leaves)
