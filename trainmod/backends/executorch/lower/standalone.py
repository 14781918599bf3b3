"""A standalone export's models as `.pte` files, which share one `.ptd`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trainmod.backends.executorch.format import container, external, weight_names
from trainmod.backends.executorch.format.container import Pte
from trainmod.backends.executorch.lower import check_memory
from trainmod.backends.executorch.lower.emit import Emitter, Store
from trainmod.backends.executorch.lower.rewrites import lower
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.io import checksum
from trainmod.io.flatbuffer import Table
from trainmod.io.standalone_folder import ENDING
from trainmod.ir.graph import Graph
from trainmod.ir.plain import PlainModel, PlainProgram, WrittenFiles
from trainmod.ir.value import Value

WEIGHTS = "weights.ptd"


def write(program: PlainProgram, folder: Path) -> WrittenFiles:
    """Write each model, and the frozen weights, into `folder`. This is not atomic."""
    files = {title: f"{title}.pte" for title in program.models}
    options = {"load_mode": "Mmap"} if program.has_budget else {}
    if not program.shares_weights:
        for title, model in program.models.items():
            pte = _lower([model])
            pte.constants.append(bytes(container.OVERREAD))  # a client may map the constants alone
            _write_model(folder / files[title], pte)
        return WrittenFiles(files, None, options)
    pte = _lower(list(program.models.values()))
    checksum.write_sealed(folder / WEIGHTS, external.move_out(pte, keep=(), mappable=True))
    for title, plan in zip(program.models, pte.plans, strict=True):
        _write_model(folder / files[title], _alone(plan, pte))
    return WrittenFiles(files, WEIGHTS, options)


def _write_model(path: Path, pte: Pte) -> None:
    with open(path, "wb") as file:
        file.writelines([*container.pieces(pte), ENDING])


def _lower(models: Sequence[PlainModel]) -> Pte:
    """One program with a plan for each model, so that they share their constants."""
    store = Store({})
    for model in models:
        sizes = Sizes(model.bounds)
        # The next state stands where the gradients did.
        last, end = len(model.outputs) - 1, len(model.graph.results)
        graph = lower(model.graph, sizes, range(0) if model.fallback is None else range(last, end))
        emitter = _PlainEmitter(store, sizes, model, graph)
        outputs = graph.results[: len(model.outputs)]
        if model.fallback is not None:
            emitter.copy_if(graph.results[-1], model.fallback, into=outputs[-1])
        store.pte.plans.append(emitter.plan("forward", [*map(emitter.tensor, outputs)]))
    check_memory(store.pte)
    weight_names.name_by_contents(store.pte)
    return store.pte


def _alone(plan: Table, pte: Pte) -> Pte:
    """A program of `plan`, which it takes over, and of the payloads in `pte` that it uses."""
    alone = Pte(plans=[plan])
    for delegate in plan["delegates"]:
        alone.payloads.append(pte.payloads[delegate["processed"]["index"]])
        delegate["processed"]["index"] = len(alone.payloads) - 1
    return alone


class _PlainEmitter(Emitter):
    def __init__(self, store: Store, sizes: Sizes, model: PlainModel, graph: Graph) -> None:
        self._sources = model.sources
        super().__init__(store, sizes, model.inputs, graph, {})

    def _read_symbols(self, inputs: Sequence[Value]) -> None:
        """Read each size from its one source, so that the graph can compare the others with it."""
        by_name = {x["name"]: x for x in inputs}
        for symbol, (name, axis) in self._sources.items():
            self._code.read_symbol(symbol, self.tensor(by_name[name]), axis)

    def copy_if(self, condition: Value, source: Value, *, into: Value) -> None:
        """Overwrite `into` with `source` if `condition` holds, at no cost if it does not."""
        jump = self._code.jump_unless(self.tensor(condition))
        target = self.tensor(into)
        self._code.call("aten::copy_", [target, self.tensor(source), self._argument(False), target])
        self._code.land(jump)
