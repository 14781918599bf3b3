"""A `.pte` of ours, whose methods share their weights and read their inputs in place."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.runtime import Pool, Program
from trainmod.errors import ArtifactError
from trainmod.formats import atomic, checksum
from trainmod.formats.manifest import Manifest
from trainmod.formats.optimizer_record import OptimizerRecord
from trainmod.formats.pte import container, ours, schema
from trainmod.module import TrainingModule

_REMEMBERED_PROGRAMS = 4


class Plan:
    """One method of a program, loaded when it is first needed."""

    def __init__(self, program: Program, name: str, inputs: Sequence[str], outputs: int) -> None:
        self.program = program
        self.inputs = inputs
        self.native: Any = None
        self.generation = -1
        self._name = name
        self._count = outputs
        self._shapes: list[tuple[int, ...]] | None = None
        self._slots: list[Array] = []
        self._results: list[Array] = []

    def load(self, keep: Iterable[Array] = ()) -> None:
        """Load the method, which resets its weights, and then put back those in `keep`."""
        kept = [(array, array.copy()) for array in keep]
        try:
            with Pool.lock:
                self.native, self._shapes, self.generation = None, None, -1
                self.native = self.program.load(self._name)
                self.generation = Pool.generation
        finally:
            for array, values in kept:
                array[...] = values

    def attribute(self, name: str) -> Array:
        return self.program.view(self.native.get_attribute(name))

    def run(self, inputs: Sequence[Array], method: str) -> list[Array]:
        shapes = [array.shape for array in inputs]
        try:
            if shapes == self._shapes:
                # The runtime's calls cost more than small models do, so make only the one.
                for slot, array in zip(self._slots, inputs, strict=True):
                    slot[...] = array
                self.native.execute()
            else:
                self._shapes = None
                self.native.set_inputs([runtime.as_tensor(np.array(array)) for array in inputs])
                self.native.execute()
                self._slots = [self.attribute(ours.input_name(name)) for name in self.inputs]
                results = self.native.get_outputs(clone_outputs=False)[: self._count]
                self._results = [self.program.view(tensor) for tensor in results]
                self._shapes = shapes
        except RuntimeError as error:
            raise runtime.failure(error, method) from None
        return [result.copy() for result in self._results]


class NativeModule(TrainingModule):
    _backend = "executorch"
    _step_is_atomic = True

    def __init__(
        self, data: bytes, name: str, manifest: Manifest, threads: int | None, seed: int | None
    ) -> None:
        Pool.claim(self, threads)
        self._program = program = Program(data, name)
        self._steps: dict[str, Plan] = {}
        self._inference: dict[tuple[str, tuple[str, ...]], Plan] = {}
        self._cut: dict[tuple[str, tuple[str, ...]], tuple[Plan, list[str]]] = {}
        state: dict[str, Array] = {}
        joint = {}
        for key, method in manifest.methods.items():
            inputs, first = [port.name for port in method.inputs], len(method.outputs)
            step = self._steps[key] = Plan(program, key, inputs, first)
            step.load()
            flat = step.native.get_outputs(clone_outputs=False)
            arrays = [program.view(tensor) for tensor in flat[first:]]
            count = len(method.parameters)
            if len(arrays) != 2 * count:
                raise ArtifactError(
                    f"the tables of method {key!r} in {name} disagree with its outputs. Export "
                    "the model again."
                )
            weights = map(state.setdefault, method.parameters, arrays[count:])
            joint[key] = [*[None] * first, *arrays[:count], *weights]
            state |= {fqn: step.attribute(fqn) for fqn in method.buffers if fqn not in state}
            names = tuple(port.name for port in method.eval_outputs)
            self._inference[key, names] = Plan(program, ours.eval_name(key), inputs, len(names))
            if (names := method.inference_outputs) and names != tuple(method.needs):
                needed = ours.needs(method, names)
                self._inference[key, names] = Plan(
                    program, ours.predict_name(key), needed, len(names)
                )
        buffers = {fqn: state[fqn] for m in manifest.methods.values() for fqn in m.buffers}
        super().__init__(manifest, joint, buffers, seed=seed)

    def _run(self, plan: Plan, inputs: Sequence[Array], method: str) -> list[Array]:
        with Pool.lock:
            if plan.generation != Pool.generation:
                plan.load(keep=self._arrays.values())
            return plan.run(inputs, method)

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        return self._run(self._steps[method], inputs, method)

    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        for (owner, names), plan in reversed(self._inference.items()):
            if owner == method and {*outputs} <= {*names} and inputs.keys() >= {*plan.inputs}:
                results = self._run(plan, [inputs[name] for name in plan.inputs], method)
                return [results[names.index(name)] for name in outputs]
        plan, weights = self._cut_plan(method, outputs)
        with Pool.lock:
            if plan.generation != Pool.generation:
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
            program = Program(b"".join(container.pieces(alone)), self._program.name)
            needed = self._needs(method, outputs)
            listed = set(map(schema.name_of, schema.tensors(alone.plans[0])))
            weights = [fqn for fqn in self._arrays if fqn in listed]
            self._cut[method, outputs] = Plan(program, "forward", needed, len(outputs)), weights
        return self._cut[method, outputs]

    @functools.cached_property
    def _contents(self) -> container.Pte:
        return container.read(self._program.data, self._program.name)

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
        write(path, pte)

    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> None:
        write(path, ours.stand_alone(*self._pruned(method, outputs), self._state_bytes()))

    def _release(self) -> None:
        self._steps, self._inference, self._cut = {}, {}, {}
        del self._program
        self.__dict__.pop("_contents", None)
        Pool.release(self)


def write(path: Path, pte: container.Pte) -> None:
    with atomic.staged(path) as temporary:
        checksum.write_sealed(temporary, container.pieces(pte))
