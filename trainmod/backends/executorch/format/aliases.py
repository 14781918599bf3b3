"""Named tensors over a method's outputs, added to the copy of a program that the runtime loads.

From 1.6 the runtime gives a method's outputs only once it has run, but a named tensor at any time.
ExecuTorch's own recipe leaves the weights without names.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from trainmod.backends.executorch.format import schema
from trainmod.backends.executorch.format.container import Pte
from trainmod.io.flatbuffer import Table

_PREFIX = "__trainmod_output_"


def of_output(position: int) -> str:
    """The name of the alias of a method's output."""
    return f"{_PREFIX}{position}"


def added(pte: Pte, methods: Collection[str]) -> Pte:
    """`pte` with an alias, after the other values, of each planned output of these methods."""
    plans = [
        plan | {"values": [*plan["values"], *_aliases(plan)]} if plan["name"] in methods else plan
        for plan in pte.plans
    ]
    return dataclasses.replace(pte, plans=plans)


def remove(pte: Pte) -> None:
    for plan in pte.plans:
        used = max((*plan["inputs"], *plan["outputs"]), default=-1) + 1
        while len(plan["values"]) > used and _is_alias(plan["values"][-1]):
            plan["values"].pop()


def _aliases(plan: Table) -> list[Table]:
    aliases = []
    for position, index in enumerate(plan["outputs"]):
        kind, tensor = plan["values"][index]["val"]
        if kind == "Tensor" and schema.place_of(tensor) is not None:
            info = {"fully_qualified_name": of_output(position)}
            alias = tensor | {"data_buffer_idx": 0, "extra_tensor_info": info}
            aliases.append({"val": (kind, alias)})
    return aliases


def _is_alias(value: Table) -> bool:
    kind, tensor = value["val"]
    return kind == "Tensor" and (schema.name_of(tensor) or "").startswith(_PREFIX)
