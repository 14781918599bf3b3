"""The names of the weights that XNNPACK packs when it loads a program.

Its weight cache, which the Android and Apple builds turn on, is one for the process and knows a
packed weight by its name alone. So a name is a hash of all that the packed bytes depend on.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainmod.backends.executorch.format import xnnpack
from trainmod.backends.executorch.format.container import Pte
from trainmod.io.checksum import Buffer
from trainmod.io.flatbuffer import Table

_NUMBERED = re.compile(r"weight_\d+")


def numbered(index: int) -> str:
    """A name that is unique only in its own program, until `name_by_contents` replaces it."""
    return f"weight_{index}"


def any_numbered(names: Iterable[str]) -> bool:
    return any(map(_NUMBERED.fullmatch, names))


def name_by_contents(pte: Pte) -> None:
    """Replace the numbered names, in the named data and in each delegate that uses them."""
    blocks = {name: pte.named.pop(name) for name in list(pte.named) if _NUMBERED.fullmatch(name)}
    digests = {name: _sha256(block) for name, block in blocks.items()}
    # An old payload -> the new one, and its weights' names.
    renamed: dict[bytes, tuple[Buffer, list[str]]] = {}
    payloads = list(pte.payloads)
    for delegate in (delegate for plan in pte.plans for delegate in plan["delegates"]):
        specs = delegate["compile_specs"]
        if not any_numbered(str(spec["value"], "utf-8") for spec in specs):
            continue
        index = delegate["processed"]["index"]
        old = bytes(payloads[index])
        if old not in renamed:
            graph = xnnpack.read(old)
            constants = graph["constants"][1:]
            identity = _identity(graph, [digests[entry["named_key"]] for entry in constants])
            names = [f"{identity}_{position}" for position in range(len(constants))]
            for entry, name in zip(constants, names, strict=True):
                pte.named[name] = blocks[entry["named_key"]]
                entry["named_key"] = name
            renamed[old] = xnnpack.write(graph), names
        pte.payloads[index], names = renamed[old]
        delegate["compile_specs"] = [
            spec | {"value": name.encode()} for spec, name in zip(specs, names, strict=True)
        ]


def _identity(graph: Table, digests: list[str]) -> str:
    """A hash of a node and its weights. The batch's size is left out, as packing ignores it."""
    tensors = [xnnpack.tensor_of(value) for value in graph["values"]]
    layouts = [(tensor["datatype"], tensor["dims"]) for tensor in tensors if tensor["constant"]]
    return _sha256(repr((graph["nodes"], layouts, digests)).encode())


def _sha256(data: Buffer) -> str:
    import hashlib  # it brings in OpenSSL, which a file with no numbered weights does not need

    return hashlib.sha256(data).hexdigest()
