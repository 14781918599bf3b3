from typing import Any

from trainmod.interrupts import Call

def plan(
    rule: int, rows: tuple[object, ...], groups: int, fresh: bool, threads: int, /
) -> object: ...
def update(plan: object, gradients: object, updates: list[Any], count: Call, /) -> bool: ...
