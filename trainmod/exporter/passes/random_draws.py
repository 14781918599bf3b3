"""Write out the hash behind each random draw."""

from __future__ import annotations

from trainmod.exporter.ir import random
from trainmod.exporter.ir.value import Value, rewrite


def expand_draws(roots: list[Value]) -> list[Value]:
    return rewrite(roots, lambda new, _: random.expand(new) if new.op == "uniform" else None)
