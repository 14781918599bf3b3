"""A `.pte` of ours, whose methods share their weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch.format import container, ours, schema
from trainmod.backends.executorch.plan import Plan
from trainmod.backends.executorch.runtime import LoadedPte, Pool
from trainmod.errors import ArtifactError
from trainmod.io.blob import Blob
from trainmod.module.manifest import Manifest, MethodManifest
from trainmod.module.method import TrainedArrays
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.module.row_gradients import DENSE_SWITCH, RowGradient, fill_from_rows, tensor_names
from trainmod.module.shortcut import BoundStep
from trainmod.module.signature import JointTables
from trainmod.module.training_module import TrainingModule

_REMEMBERED_PROGRAMS = 4


class OwnModule(TrainingModule):
    def __init__(
        self,
        data: bytes | Blob,
        name: str,
        manifest: Manifest,
        threads: int | None,
        seed: int | None,
    ) -> None:
        Pool.claim(self, threads)
        self._program = program = LoadedPte(data, name)
        self._is_mapped = isinstance(data, Blob)
        self._steps: dict[str, Plan] = {}
        self._inference: dict[tuple[str, tuple[str, ...]], Plan] = {}
        self._cut: dict[tuple[str, tuple[str, ...]], tuple[Plan, list[str]]] = {}
        # For each method that has made a step, the gradients that it gives as rows.
        self._tables: dict[str, list[RowGradient]] = {}
        state: dict[str, Array] = {}
        trained = {}
        for key, method in manifest.methods.items():
            if method.trains:
                self._steps[key] = _load_step(program, key, method, state)
            self._inference |= _inference_plans(program, key, method, state)
            weights = {fqn: state[fqn] for fqn in method.parameters}
            # The runtime gives a method's gradients, which have no names, only once it has run.
            zeros = {fqn: np.broadcast_to(np.float32(0), x.shape) for fqn, x in weights.items()}
            trained[key] = TrainedArrays(gradients=zeros, parameters=weights)
        buffers = {fqn: state[fqn] for m in manifest.methods.values() for fqn in m.buffers}
        super().__init__(manifest, trained, buffers, seed=seed)

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        self._program.check_unchanged()
        step = self._steps[method]
        results = step.run(inputs, method)
        if method not in self._tables:
            self._take_gradients(method)
        if step.watched:
            fill_from_rows(self._tables[method], step.watched)
        return results

    def _bound_step(self, method: str) -> BoundStep | None:
        return None if self._is_mapped else self._steps[method].as_bound_step()

    def _take_gradients(self, name: str) -> None:
        method = self._methods[name]
        positions = JointTables.of(method.manifest).positions().gradients
        arrays = self._steps[name].outputs(positions.values())
        method.gradients.update(zip(positions, arrays, strict=True))
        tables = method.manifest.row_gradients
        self._tables[name] = [RowGradient(method.gradients[fqn]) for fqn in tables]

    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        self._program.check_unchanged()
        for (owner, names), plan in reversed(self._inference.items()):
            if owner == method and set(outputs) <= set(names) and set(plan.inputs) <= set(inputs):
                results = plan.run([inputs[name] for name in plan.inputs], method)
                return [results[names.index(name)] for name in outputs]
        plan, weights = self._cut_plan(method, outputs)
        plan.load()
        for fqn in weights:
            plan.attribute(fqn)[...] = self._arrays[fqn]
        return plan.run([inputs[name] for name in plan.inputs], method)

    def _cut_plan(self, method: str, outputs: tuple[str, ...]) -> tuple[Plan, list[str]]:
        """A program of its own for outputs that no method in the file gives from these inputs."""
        if (method, outputs) not in self._cut:
            if len(self._cut) >= _REMEMBERED_PROGRAMS:
                del self._cut[next(iter(self._cut))]
            alone = ours.stand_alone(*self._pruned(method, outputs), state=None)
            program = self._program.part(alone)
            needed = self._needs(method, outputs)
            listed = set(map(schema.name_of, schema.tensors(alone.plans[0])))
            weights = [fqn for fqn in self._arrays if fqn in listed]
            trims = self._manifest.methods[method].trims_outputs
            plan = Plan(program, "forward", needed, len(outputs), {}, trims=trims)
            self._cut[method, outputs] = plan, weights
        return self._cut[method, outputs]

    @functools.cached_property
    def _parsed(self) -> container.Pte:
        return container.read(self._program.data, self._program.name)

    @property
    def _contents(self) -> container.Pte:
        self._program.check_unchanged()
        return self._parsed

    def _pruned(self, method: str, outputs: tuple[str, ...]) -> tuple[container.Pte, Any]:
        described = self._manifest.methods[method]
        return self._contents, ours.prune(self._contents, method, described, outputs, "forward")

    def _state_bytes(self) -> dict[str, memoryview]:
        return {fqn: a.reshape(-1).view(np.uint8).data for fqn, a in self._arrays.items()}

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        pte, state = self._contents, self._state_bytes()
        for plan in pte.plans:
            for tensor in schema.tensors(plan):
                if (fqn := schema.name_of(tensor)) in state and tensor["data_buffer_idx"]:
                    pte.mutable[tensor["data_buffer_idx"]] = state[fqn]
        container.save(path, pte)

    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> None:
        container.save(path, ours.stand_alone(*self._pruned(method, outputs), self._state_bytes()))

    def _release(self) -> None:
        self._steps, self._inference, self._cut, self._tables = {}, {}, {}, {}
        del self._program
        self.__dict__.pop("_parsed", None)
        Pool.release(self)


def _load_step(
    program: LoadedPte, name: str, method: MethodManifest, state: dict[str, Array]
) -> Plan:
    """Load a method's training step, and add its weights and buffers to `state`."""
    inputs = [port.name for port in method.inputs]
    rows = [tensor for fqn in method.row_gradients for tensor in tensor_names(name, fqn)]
    step = Plan(
        program, name, inputs, len(method.outputs), state, trims=method.trims_outputs, watched=rows
    )
    step.load()
    if step.output_count() != JointTables.of(method).length:
        raise ArtifactError(
            f"the tables of method {name!r} in {program.name} disagree with its outputs. Export "
            "the model again."
        )
    for fqn in (*method.parameters, *method.buffers):
        if fqn not in state:
            state[fqn] = step.attribute(fqn)
    if rows:  # being in `state`, it stays off when a method is loaded again
        state[DENSE_SWITCH] = step.attribute(DENSE_SWITCH)
        state[DENSE_SWITCH][...] = False
    return step


def _inference_plans(
    program: LoadedPte, name: str, method: MethodManifest, state: dict[str, Array]
) -> dict[tuple[str, tuple[str, ...]], Plan]:
    """The file's plans for `evaluate` and `predict`, by method and the outputs that they give."""
    inputs = [port.name for port in method.inputs]
    evaluated = tuple(port.name for port in method.eval_outputs)
    plan = functools.partial(Plan, program, keep=state, trims=method.trims_outputs)
    plans = {(name, evaluated): plan(ours.eval_name(name), inputs, len(evaluated))}
    predicted = method.inference_outputs
    if predicted and predicted != evaluated:
        needed = method.inputs_for(predicted)
        plans[name, predicted] = plan(ours.predict_name(name), needed, len(predicted))
    return plans
