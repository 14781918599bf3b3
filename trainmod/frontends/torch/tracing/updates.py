"""What a call did to the weights and buffers: the updates to keep, and what cannot be kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.tracing.stand_ins import StandIns
from trainmod.frontends.torch.tracing.tracer import Tracer
from trainmod.ir import ops
from trainmod.ir.value import Value

# A module's table of parameters or buffers, and a key of it.
Place = tuple[Any, str]


def places_of(models: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> dict[str, list[Place]]:
    """Where each of the named tensors is registered. The place that it is named for is first."""
    found: dict[int, dict[tuple[int, str], Place]] = {}
    for module in (module for model in models for module in model.modules()):
        for table in (compat.parameter_table(module), compat.buffer_table(module)):
            for key, x in table.items():
                found.setdefault(id(x), {})[id(table), key] = table, key
    return {name: list(found.get(id(x), {}).values()) for name, x in tensors.items()}


class Changes:
    """Make it just before the call, and ask it afterwards."""

    def __init__(
        self, tracer: Tracer, stand_ins: StandIns, places: Mapping[str, list[Place]]
    ) -> None:
        self._tracer = tracer
        self._stand_ins = stand_ins
        self._places = places
        self._before = {name: self._now(name) for name in stand_ins.tensors}
        self._cells = {name: tracer.bindings.cell(x) for name, x in self._before.items()}
        self._second_names = [
            (name, table, key, table[key]) for name in places for table, key in places[name][1:]
        ]
        self._hooks = self._count_hooks()
        self._values = {name: cell.read() for name, cell in self._cells.items()}

    def _now(self, name: str) -> Tensor:
        if not self._places[name]:
            return self._stand_ins.fakes[name]
        table, key = self._places[name][0]
        x = table[key] if key in table else None  # noqa: SIM401 (a scripted module's has no `get`)
        if x is None:
            raise ExportError(
                f"the forward pass removes {name!r}, or sets it to None. An artifact's weights and "
                "buffers are fixed: keep it, and overwrite its contents instead."
            )
        if x is self._stand_ins.tensors[name]:
            return self._stand_ins.fakes[name]
        return self._stand_ins.of(x)

    def _count_hooks(self) -> dict[str, int]:
        weights = {name: self._stand_ins.fakes[name] for name in self._stand_ins.trained}
        return {
            name: len(compat.gradient_hooks(x)) + len(compat.post_accumulate_hooks(x))
            for name, x in weights.items()
        }

    def rebound(self) -> set[str]:
        """The names under which the call registered another tensor."""
        return {name for name, x in self._before.items() if self._now(name) is not x}

    def moved(self) -> set[str]:
        """The names whose tensor now has other memory."""
        cell = self._tracer.bindings.cell
        return {n for n, old in self._cells.items() if cell(self._now(n)).root is not old.root}

    def _written(self) -> set[str]:
        """The names whose memory the call wrote to."""
        return {name for name, cell in self._cells.items() if cell.read() is not self._values[name]}

    def updates(self, leaves: Mapping[str, Value]) -> dict[str, Value]:
        """The buffers that the call wrote to or replaced, with their new values."""
        for name in self.rebound() & self._stand_ins.trained:
            raise ExportError(
                f"the forward pass replaces the trained weight {name!r} with another tensor, which "
                "no optimizer would hold. Compute with that tensor, and do not assign it."
            )
        for name, table, key, before in self._second_names:
            if key not in table or table[key] is not before:
                raise ExportError(
                    f"{name!r} is also registered as {key!r}, and the forward pass replaces it "
                    "there, so the two would come apart. Register a clone under each name."
                )
        updates = {}
        for name, before in self._values.items():
            value, leaf = self._tracer.read(self._now(name)), leaves[name]
            if value is before:
                continue
            if name in self._stand_ins.trained:
                raise ExportError(
                    f"the forward pass writes to the trained weight {name!r}, as Embedding's "
                    "max_norm does. Only the optimizer may: apply that constraint to "
                    "named_parameters() instead."
                )
            if value.shape != leaf.shape:
                raise ExportError(
                    f"the forward pass changes the shape of buffer {name!r} from {leaf.shape} to "
                    f"{value.shape}. Give it its final shape before the export."
                )
            updates[name] = ops.cast(value, leaf.dtype)
        return updates

    def check_ties(self) -> None:
        """Refuse memory that is shared, and changes, where the artifact would keep two copies."""
        changing = self._written() | self._stand_ins.trained
        for other, name in self._stand_ins.untied:
            if name in changing:
                raise ExportError(
                    f"{other} shares memory with {name!r}, which changes in training, but cannot "
                    "be kept as a view of it. Clone it, or take the view inside forward."
                )
        roots = {name: self._tracer.bindings.cell(self._now(name)).root for name in self._cells}
        for name in sorted(self.moved()):
            for other in sorted(roots.keys() - {name}):
                if roots[other] is roots[name] and changing & {name, other}:
                    raise ExportError(
                        f"the forward pass leaves {name!r} sharing memory with {other!r}, so the "
                        "next write to one would change both. Assign a `.detach().clone()`."
                    )

    def warnings(self, arrays: Sequence[tuple[str, Any]]) -> Iterator[str]:
        """Of what may differ from PyTorch, though one trace cannot tell whether it does."""
        for name, count in self._count_hooks().items():
            if count > self._hooks[name]:
                yield (
                    f"the forward pass adds a hook to {name!r} and leaves it there. If it does so "
                    "at each call, the hooks pile up in PyTorch, but the artifact runs one. "
                    "Register it in __init__."
                )
        changing = self._written() | self._stand_ins.trained
        for path, array in arrays:
            for name in changing.intersection(self._stand_ins.sharing_with(array)):
                yield (
                    f"the NumPy array `{path}` shares memory with {name!r}, which changes in "
                    "training. What forward computes from it with NumPy keeps today's value in "
                    "the artifact. Compute from the tensor, or store a copy."
                )

    def overwritten(self) -> dict[str, Value]:
        """The old value of each tensor that now has another."""
        read = self._tracer.read
        return {name: x for name, x in self._values.items() if read(self._now(name)) is not x}
