"""All that `export` asks of PyTorch: trace the user's methods, and verify what was written."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainmod.errors import ExportError
from trainmod.frontends.torch import caches, verification
from trainmod.frontends.torch.arguments import MethodArguments, check_arguments
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.drawn import TracedDraws
from trainmod.frontends.torch.quantising import Quantiser
from trainmod.frontends.torch.sizes.sizing import sized_trace
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.checkpointing import marked_graph
from trainmod.frontends.torch.tracing.joint import Trace
from trainmod.frontends.torch.weights import Weights
from trainmod.ir import primitives as prims
from trainmod.ir import random
from trainmod.ir.graph import Graph, walk
from trainmod.ir.program import JointMethod
from trainmod.ir.traced import SizeFacts, TracedMethod, TracedProgram
from trainmod.ir.value import FLOAT, Value
from trainmod.module.manifest import RANDOM_STATE, Manifest
from trainmod.module.training_module import TrainingModule

# A runtime that plans its memory takes the example's size where a Dim has no max.
_ROOM_TO_GROW = 1024


class TorchFrontEnd:
    """One export's models. `options` are `export`'s, with `example_inputs`."""

    def __init__(self, model: Any, *, quantize: object = None, **options: Any) -> None:
        self._quantiser = Quantiser(quantize, model)
        with self._quantiser.unpacked():
            self._methods = check_arguments(model, options)
        # From `trace`: what each method's random operators draw, in a step and in eval mode.
        self.draws: dict[str, tuple[TracedDraws, TracedDraws]] = {}

    def trace(self) -> TracedProgram:
        """Trace each method, and settle which tensors are state."""
        with self._quantiser.unpacked():
            return self._quantiser.narrowed(*self._trace())

    def _trace(self) -> tuple[TracedProgram, Weights]:
        calls = {name: method.call for name, method in self._methods.items()}
        weights = Weights(
            {name: call.model for name, call in calls.items() if call.trains},
            [call for call in calls.values() if not call.trains],
        )
        traces = {name: sized_trace(call, weights) for name, call in calls.items()}
        updated = {fqn for training, _, _ in traces.values() for fqn in training.updates}

        # An inference method reads dropout's counter, which only a step can advance.
        inferred = [traces[name][1] for name, call in calls.items() if not call.trains]
        inference_draws = any(map(_is_random, inferred))

        methods = {}
        for name, (training, evaluation, symbols) in traces.items():
            is_random = inference_draws or _is_random(training) or _is_random(evaluation)
            if calls[name].trains and is_random:
                training.updates[RANDOM_STATE] = random.advanced_state()
            graphs = JointMethod(
                inputs=tuple(training.inputs.values()),
                training=_with_state(training, weights, updated),
                evaluation=_with_state(evaluation, weights, updated),
            )
            arguments = self._methods[name]
            outputs, eval_outputs = _output_names(arguments, training, evaluation)
            methods[name] = TracedMethod(
                graphs=graphs,
                outputs=outputs,
                parameters=tuple(training.gradients),
                buffers=tuple(training.updates),
                eval_outputs=eval_outputs,
                inference_outputs=_inference_outputs(arguments, eval_outputs, losses=outputs[:1]),
                sizes=_size_facts(symbols, calls[name]),
            )
            self.draws[name] = _draws(training), _draws(evaluation)

        arrays = weights.arrays | {RANDOM_STATE: np.zeros(4, FLOAT)}
        state = {fqn: arrays[fqn] for m in methods.values() for fqn in m.parameters + m.buffers}
        traced = TracedProgram(methods=methods, state=state, frozen=weights.frozen(updated))
        return traced, weights

    def verify(self, module: TrainingModule, manifest: Manifest) -> None:
        """Raise `ExportError` unless `module`, made from what `trace` gave, matches PyTorch."""
        with self._quantiser.unpacked():
            subjects = {
                name: verification.Subject(
                    method.call.model,
                    method.example_inputs,
                    method.capture,
                    self.draws[name],
                    stored=self._quantiser.stored(method.call),
                    approximate=self._quantiser.rounds_activations,
                    trains=method.call.trains,
                    fqns=method.call.fqns,
                    reads_values=method.call.findings.ways.reads_values,
                )
                for name, method in self._methods.items()
            }
            verification.verify(module, manifest, subjects)

    def warnings(self) -> list[str]:
        """What tracing found that the user should know, though it is no reason to refuse."""
        methods = self._methods.values()
        found = {text for method in methods for text in method.call.findings.warnings}
        return [*sorted(found), *self._quantiser.warnings]


def _is_random(traced: Trace) -> bool:
    return any(x.op is prims.UNIFORM for x in walk(traced.results))


def _size_facts(symbols: Symbols, call: Call) -> SizeFacts:
    lengths = {caches.length_name(cache) for cache in call.input_caches}
    examples = {
        name: size + _ROOM_TO_GROW if size == 0 or name in lengths else size
        for name, size in symbols.example_sizes.items()
    }
    return SizeFacts(
        bounds=symbols.bounds(),
        examples=examples,
        conditions=symbols.conditions(),
    )


def _draws(traced: Trace) -> TracedDraws:
    # An operator's last result is the random one: dropout's mask, or RReLU's slopes.
    return TracedDraws([results[-1] for _, results in traced.draws], traced.results)


def _with_state(traced: Trace, weights: Weights, updated: set[str]) -> Graph:
    """The graph of `traced`, with state in place of each buffer that some method updates."""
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

    return marked_graph(traced.results, traced.order, traced.repeated).replace(rule)


def _output_names(
    arguments: MethodArguments, training: Trace, evaluation: Trace
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the step's outputs, and of the eval outputs."""
    named = training if arguments.call.trains else evaluation
    renamed = _renamed(arguments, [name for name, _ in named.outputs])

    def names_of(traced: Trace) -> tuple[str, ...]:
        returned = [renamed.get(name, name) for name, _ in traced.outputs]
        return (*returned, *traced.captured)

    outputs, eval_outputs = names_of(training), names_of(evaluation)
    if _has_repeats(outputs) or _has_repeats(eval_outputs):
        raise ExportError(
            f"two outputs have the same name, among {list(outputs or eval_outputs)}. Pass distinct "
            "output_names."
        )
    if not (outputs or eval_outputs):
        raise ExportError(f"{type(arguments.call.model).__name__} returns no tensor. Return one.")
    return outputs, eval_outputs


def _renamed(arguments: MethodArguments, defaults: list[str]) -> dict[str, str]:
    """The user's name for each output. One name may stand for all the tensors of a cache."""
    chosen = defaults if arguments.output_names is None else arguments.output_names
    if len(chosen) == len(defaults):
        return dict(zip(defaults, chosen, strict=True))
    stems = {name: arguments.call.findings.output_caches.get(name, name) for name in defaults}
    distinct = list(dict.fromkeys(stems.values()))
    if len(chosen) != len(distinct):
        raise ExportError(
            f"output_names has {len(chosen)} names, {list(chosen)}, but the model returns "
            f"{len(defaults)} tensors. Give one name for each; captured outputs name themselves."
        )
    return {
        name: chosen[distinct.index(stem)] + name.removeprefix(stem) for name, stem in stems.items()
    }


def _inference_outputs(
    arguments: MethodArguments, eval_outputs: tuple[str, ...], *, losses: tuple[str, ...]
) -> tuple[str, ...]:
    chosen = arguments.inference_outputs
    if chosen is None:
        return tuple(name for name in eval_outputs if name not in losses)
    if _has_repeats(chosen) or not set(chosen) <= set(eval_outputs):
        raise ExportError(
            f"inference_outputs is {list(chosen)}, but must be distinct names from "
            f"{list(eval_outputs)}."
        )
    return chosen


def _has_repeats(names: tuple[str, ...]) -> bool:
    return len(set(names)) != len(names)
