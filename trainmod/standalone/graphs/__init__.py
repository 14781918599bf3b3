"""From a compiled program to the plain models of a standalone export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trainmod.errors import ExportError
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.plain import PlainModel
from trainmod.ir.program import JointMethod
from trainmod.ir.value import FLOAT, Value
from trainmod.module.manifest import MethodManifest
from trainmod.module.signature import split_step
from trainmod.optim.base import Optimizer
from trainmod.standalone.description import LR, NEXT_STATE, STATE
from trainmod.standalone.graphs import guards
from trainmod.standalone.graphs.guards import Guards
from trainmod.standalone.graphs.packing import PackedState
from trainmod.standalone.graphs.update import write_update
from trainmod.standalone.layout import Layout


@dataclass(frozen=True)
class ModelBuilder:
    """Builds the plain models of one method, for a state of this layout and fingerprint."""

    graphs: JointMethod
    method: MethodManifest
    layout: Layout
    fingerprint: Sequence[int]

    def train(self, optimizer: Optimizer, max_norm: float | None) -> PlainModel:
        """The step and the update."""
        state, batch = PackedState(self.layout), self.graphs.inputs
        lr = Value(prims.INPUT, name=LR, shape=(1,), dtype=FLOAT)
        checks = self._guards(state, batch)
        checks.require_rate(lr)
        graph = _on_state(self.graphs.training, batch, state)
        step = split_step(graph.results, self.method.parameters, self.method.buffers)
        for fqn, value in step.updates.items():
            state.write(self.layout.tensors[fqn], value)
        nan_or_zero = write_update(state, optimizer, step.gradients, lr, max_norm)
        nan_or_zero = (nan_or_zero + ops.reshape(step.outputs[0], (1,))) * 0.0
        passed = checks.passed()
        skipped = ops.unary(prims.ISNAN, nan_or_zero) & passed
        whole = Graph.of([*step.outputs, state.next(), skipped], [passed, *graph])
        names = _output_names([port.name for port in self.method.outputs], batch)
        return PlainModel(
            inputs=(*batch, state.value, lr),
            outputs=(*names, NEXT_STATE),
            graph=whole,
            fallback=state.value,
            sources=checks.sources,
            bounds=self.method.symbols,
            reasons=guards.own_reasons(whole, batch, self.method.checks) | checks.reasons,
        )

    def infer(self, outputs: Sequence[str], inputs: Sequence[str]) -> PlainModel:
        """These eval outputs, from these inputs."""
        state = PackedState(self.layout)
        batch = [x for x in self.graphs.inputs if x["name"] in inputs]
        checks = self._guards(state, batch)
        graph = _on_state(self.graphs.evaluation, self.graphs.inputs, state)
        by_name = dict(zip((x.name for x in self.method.eval_outputs), graph.results, strict=True))
        results = [by_name[name] for name in outputs]
        passed, position = checks.passed(), _cheapest(results)
        results[position] = guards.after(passed, results[position])
        whole = Graph.of(results, [passed, *graph])
        return PlainModel(
            inputs=(*batch, state.value),
            outputs=_output_names(outputs, self.graphs.inputs),
            graph=whole,
            sources=checks.sources,
            bounds=self.method.symbols,
            reasons=guards.own_reasons(whole, batch, self.method.checks) | checks.reasons,
        )

    def _guards(self, state: PackedState, batch: Sequence[Value]) -> Guards:
        names = [x["name"] for x in batch]
        sources = {
            size.name: (x["name"], axis)
            for x in reversed(batch)
            for axis, size in enumerate(x.shape)
            if isinstance(size, dims.Symbol)
        }
        checks = Guards(sources)
        checks.require_fingerprint(state, self.fingerprint)
        checks.require_sizes(self.method, [x for x in self.method.inputs if x.name in names])
        return checks


def _on_state(graph: Graph, batch: Sequence[Value], state: PackedState) -> Graph:
    """`graph` with its weights and buffers read from `state`, and on the objects in `batch`."""
    inputs = {x["name"]: x for x in batch}

    def rule(value: Value) -> Value | None:
        if value.op is prims.STATE:
            return state.read(state.layout.tensors[value["name"]])
        return inputs[value["name"]] if value.op is prims.INPUT else None

    return graph.replace(rule)


def _cheapest(results: Sequence[Value]) -> int:
    """The position of the smallest result that has any entries."""
    counts = [dims.example_of(dims.numel(x.shape)) for x in results]
    return counts.index(min(counts, key=lambda count: (count == 0, count)))


def _output_names(names: Sequence[str], batch: Sequence[Value]) -> tuple[str, ...]:
    """`names`, with "_out" after any that an input has, as a graph has one set of names."""
    inputs = {x["name"] for x in batch}
    for name in {STATE, LR, NEXT_STATE} & {*inputs, *names}:
        raise ExportError(f"the name {name!r} is the standalone models' own. Rename that tensor.")
    taken, chosen = {*inputs, *names}, []
    for name in names:
        if name in inputs:
            while name in taken:
                name += "_out"
            taken.add(name)
        chosen.append(name)
    return tuple(chosen)
