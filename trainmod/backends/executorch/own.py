"""A `.pte` of ours, whose methods share their weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.format import container, ours, schema
from trainmod.backends.executorch.runtime import Pool, Program
from trainmod.errors import ArtifactError
from trainmod.io import atomic, checksum
from trainmod.module.manifest import Manifest
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.module.training_module import TrainingModule

_REMEMBERED_PROGRAMS = 4
_copy = np.ndarray.copy


class Plan:
    """One of a program's methods, loaded when it is first needed, with no change to `keep`."""

    def __init__(
        self,
        program: Program,
        name: str,
        inputs: Sequence[str],
        outputs: int,
        keep: dict[str, Array],
    ) -> None:
        self.inputs = inputs
        self.native: Any = None
        self._program, self._name, self._count, self._keep = program, name, outputs, keep
        self._generation = -1
        # Bindings that take arrays copy in, at each run, those that they were last given.
        self._in_place = not runtime.takes_arrays()
        # The runtime's own inputs and outputs at their last sizes, or None before a first run.
        self._slots: list[tuple[int, tuple[int, ...], Array]] | None = None
        self._results: list[Array] = []

    def load(self) -> None:
        with Pool.lock:
            if self._generation == Pool.generation:
                return
            self.native = self._slots = None
            self.native = self._program.load(self._name, keep=[*self._keep.values()])
            self._generation = Pool.generation

    def attribute(self, name: str) -> Array:
        return self._program.view(self.native.get_attribute(name))

    def outputs(self, start: int, stop: int) -> list[Array]:
        """These outputs of the last run, in place."""
        return [*map(self._program.view, self.native.get_outputs(clone_outputs=False)[start:stop])]

    def run(self, inputs: Sequence[Array], method: str) -> list[Array]:
        with Pool.lock:
            try:
                if self._generation != Pool.generation or self._slots is None:
                    return self._run_at_new_sizes(inputs)
                # Each call into the runtime costs as much as a small model, so make only the one.
                in_place = self._in_place
                for position, shape, slot in self._slots:
                    array = inputs[position]
                    if array.shape != shape:
                        return self._run_at_new_sizes(inputs)
                    if in_place:
                        slot[...] = array
                if not in_place:
                    self.native.set_inputs(inputs)
                self.native.execute()
            except RuntimeError as error:
                raise runtime.failure(error, method) from None
            return [*map(_copy, self._results)]

    def _run_at_new_sizes(self, inputs: Sequence[Array]) -> list[Array]:
        self.load()
        self._slots = None
        self.native.set_inputs([runtime.as_tensor(np.array(array)) for array in inputs])
        self.native.execute()
        self._results = self.outputs(0, self._count)
        slots = [self.attribute(ours.input_name(name)) for name in self.inputs]
        self._slots = [(position, slot.shape, slot) for position, slot in enumerate(slots)]
        return [*map(_copy, self._results)]


class NativeModule(TrainingModule):
    _backend = "executorch"

    def __init__(
        self, data: bytes, name: str, manifest: Manifest, threads: int | None, seed: int | None
    ) -> None:
        Pool.claim(self, threads)
        self._program = program = Program(data, name)
        self._steps: dict[str, Plan] = {}
        self._inference: dict[tuple[str, tuple[str, ...]], Plan] = {}
        self._cut: dict[tuple[str, tuple[str, ...]], tuple[Plan, list[str]]] = {}
        self._never_stepped = set(manifest.methods)
        state: dict[str, Array] = {}
        joint = {}
        for key, method in manifest.methods.items():
            inputs, first = [port.name for port in method.inputs], len(method.outputs)
            step = self._steps[key] = Plan(program, key, inputs, first, state)
            step.load()
            if step.native.method_meta().num_outputs() != first + 2 * len(method.parameters):
                raise ArtifactError(
                    f"the tables of method {key!r} in {name} disagree with its outputs. Export "
                    "the model again."
                )
            for fqn in (*method.parameters, *method.buffers):
                if fqn not in state:
                    state[fqn] = step.attribute(fqn)
            weights = [state[fqn] for fqn in method.parameters]
            # The runtime gives a method's gradients, which have no names, only once it has run.
            no_gradients = [np.broadcast_to(np.float32(0), weight.shape) for weight in weights]
            joint[key] = [*[None] * first, *no_gradients, *weights]
            names = tuple(port.name for port in method.eval_outputs)
            self._inference[key, names] = Plan(
                program, ours.eval_name(key), inputs, len(names), state
            )
            if (names := method.inference_outputs) and names != tuple(method.needs):
                needed = ours.needs(method, names)
                self._inference[key, names] = Plan(
                    program, ours.predict_name(key), needed, len(names), state
                )
        buffers = {fqn: state[fqn] for m in manifest.methods.values() for fqn in m.buffers}
        super().__init__(manifest, joint, buffers, seed=seed)

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        results = self._steps[method].run(inputs, method)
        if method in self._never_stepped:
            gradients = self._methods[method].gradients
            arrays = self._steps[method].outputs(len(results), len(results) + len(gradients))
            gradients.update(zip(list(gradients), arrays, strict=True))
            self._never_stepped.remove(method)
        return results

    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        for (owner, names), plan in reversed(self._inference.items()):
            if owner == method and {*outputs} <= {*names} and inputs.keys() >= {*plan.inputs}:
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
            program = Program(b"".join(container.pieces(alone)), self._program.name)
            needed = self._needs(method, outputs)
            listed = set(map(schema.name_of, schema.tensors(alone.plans[0])))
            weights = [fqn for fqn in self._arrays if fqn in listed]
            self._cut[method, outputs] = Plan(program, "forward", needed, len(outputs), {}), weights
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
