"""From the user's methods to a Program: trace each, settle what is state, optimise, describe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainmod import passes
from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.drawn import TracedDraws
from trainmod.frontends.torch.sizes.sizing import sized_trace
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import Trace
from trainmod.frontends.torch.weights import Weights, fingerprint
from trainmod.ir import dims, random
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.index_ranges import index_ranges
from trainmod.ir.program import JointMethod, Program
from trainmod.ir.size_conditions import size_conditions
from trainmod.ir.value import FLOAT, Value
from trainmod.module.manifest import RANDOM_STATE, Manifest, MethodManifest, Port
from trainmod.passes.empty_sizes import avoid_empty_operands


@dataclass(frozen=True)
class Request:
    """What the user asks of one method."""

    call: Call
    output_names: tuple[str, ...] | None
    inference_outputs: tuple[str, ...] | None


def assemble(requests: Mapping[str, Request], target: passes.Target, *, bounded: bool) -> Program:
    """With `bounded`, every dynamic dimension gets a greatest size."""
    weights = Weights({name: request.call.model for name, request in requests.items()})
    traces = {name: sized_trace(r.call, weights) for name, r in requests.items()}
    updated = {name for training, _, _ in traces.values() for name in training.updates}
    graphs = []
    for training, evaluation, _ in traces.values():
        if any(value.op is prims.UNIFORM for value in walk(training.results + evaluation.results)):
            training.updates[RANDOM_STATE] = random.advanced_state()
        graphs += [_with_state(t, weights, updated) for t in (training, evaluation)]
    try:
        optimised = iter(passes.optimise(graphs, target))
    except IndexError as error:
        raise ExportError(f"the model indexes a tensor out of range: {error}.") from error

    methods, described = {}, {}
    for name, (training, evaluation, symbols) in traces.items():
        methods[name] = JointMethod(
            tuple(training.inputs.values()), next(optimised), next(optimised)
        )
        described[name] = _describe(
            requests[name], methods[name], training, evaluation, symbols, bounded
        )
        methods[name] = _without_empty_operands(methods[name], described[name])

    arrays = weights.arrays | {RANDOM_STATE: np.zeros(4, FLOAT)}
    state = {n: arrays[n] for m in described.values() for n in m.parameters + m.buffers}
    frozen = weights.frozen(updated)
    manifest = Manifest(
        methods=described,
        state=tuple(Port(name, array.shape, array.dtype.name) for name, array in state.items()),
        frozen_hash=fingerprint(frozen),
        frozen_tensors=len(frozen),
        frozen_values=sum(array.size for array in frozen.values()),
        frozen_bytes=sum(array.nbytes for array in frozen.values()),
    )
    draws = {
        name: (_draws(step), _draws(evaluation)) for name, (step, evaluation, _) in traces.items()
    }
    return Program(manifest, methods, state, draws)


def _without_empty_operands(method: JointMethod, described: MethodManifest) -> JointMethod:
    training, evaluation = (
        avoid_empty_operands(graph, described.symbols, described.conditions)
        for graph in (method.training, method.evaluation)
    )
    return JointMethod(method.inputs, training, evaluation)


def _draws(traced: Trace) -> TracedDraws:
    """An operator's last result is the random one: dropout's mask, or RReLU's slopes."""
    return TracedDraws([results[-1] for _, results in traced.draws], traced.results)


def _with_state(traced: Trace, weights: Weights, updated: set[str]) -> Graph:
    """Buffers are traced as constants. Those that some method updates become state."""
    for name in updated & traced.values_read.keys():
        raise ExportError(
            f"data-dependent control flow cannot be exported: the code {traced.values_read[name]} "
            f"reads the value of buffer {name!r}, which changes at each step. Keep it a tensor."
        )

    def rule(value: Value) -> Value | None:
        if value.op is prims.REFUSED:
            raise ExportError(value["why"])
        is_state = value.op is prims.CONSTANT and value["name"] in updated
        return weights.state(value["name"]) if is_state else None

    return Graph.of(traced.results, traced.order).replace(rule)


def _describe(
    request: Request,
    method: JointMethod,
    training: Trace,
    evaluation: Trace,
    symbols: Symbols,
    bounded: bool,
) -> MethodManifest:
    defaults = [name for name, _ in training.outputs]
    chosen = defaults if request.output_names is None else request.output_names
    if len(chosen) != len(defaults):
        raise ExportError(
            f"output_names has {len(chosen)} names, {list(chosen)}, but the model returns "
            f"{len(defaults)} tensors. Give one name for each; captured outputs name themselves."
        )
    renamed = dict(zip(defaults, chosen, strict=True))
    names, eval_names = (
        [renamed.get(name, name) for name, _ in t.outputs] + list(t.captured)
        for t in (training, evaluation)
    )
    if any(len(set(n)) != len(n) for n in (names, eval_names)):
        raise ExportError(
            f"two outputs have the same name, among {names}. Pass distinct output_names."
        )
    inference = request.inference_outputs
    if inference is None:
        inference = tuple(name for name in eval_names if name != names[0])
    elif not set(inference) <= set(eval_names) or len(set(inference)) != len(inference):
        raise ExportError(
            f"inference_outputs is {list(inference)}, but must be distinct names from {eval_names}."
        )
    bounds = symbols.bounds(bounded)
    everything = method.training.results + method.evaluation.results
    conditions = [*symbols.conditions(), *size_conditions(everything, bounds)]
    return MethodManifest(
        inputs=_ports(list(training.inputs), method.inputs),
        outputs=_ports(names, method.training.results[: len(names)]),
        eval_outputs=_ports(eval_names, method.evaluation.results),
        inference_outputs=inference,
        needs=dict(zip(eval_names, map(method.needs, method.evaluation.results), strict=True)),
        parameters=tuple(training.gradients),
        buffers=tuple(training.updates),
        symbols=bounds,
        conditions=tuple(dict.fromkeys(conditions)),
        index_ranges=index_ranges(method.training.results, method.evaluation.results),
    )


def _ports(names: Sequence[str], values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(
        Port(name, tuple(map(dims.to_extent, value.shape)), value.dtype.name)
        for name, value in zip(names, values, strict=True)
    )
