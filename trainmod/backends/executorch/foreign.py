"""A training `.pte` that another tool wrote."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from trainmod.arrays import Array, aligned_zeros
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.format import aliases, container, ours, schema, tables
from trainmod.backends.executorch.runtime import LoadedPte, Pool
from trainmod.backends.trial import Trial
from trainmod.errors import ArtifactError
from trainmod.io.flatbuffer import Table
from trainmod.module.manifest import MethodManifest
from trainmod.module.method import TrainedArrays
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.module.signature import JointTables
from trainmod.module.training_module import TrainingModule


class _Step:
    """One training method. It has a program to itself, since methods overwrite each other."""

    def __init__(self, program: LoadedPte, plan: Table, manifest: MethodManifest) -> None:
        self._program, self._name = program, plan["name"]
        self._inputs = tables.entries_of(plan, "inputs")
        self._generation = Pool.generation
        self._method = program.load(self._name, keep=())
        joint_tables = JointTables.of(manifest)
        positions = joint_tables.positions()
        self._output_positions = positions.outputs

        # FQN -> the live array, and its index among the plan's values.
        self.state: dict[str, tuple[Array, int]] = {
            fqn: (self._live(aliases.of_output(position)), plan["outputs"][position])
            for fqn, position in positions.parameters.items()
        }
        buffers = tables.buffers_of(plan, joint_tables)
        indices = {id(value["val"][1]): index for index, value in enumerate(plan["values"])}
        for fqn in manifest.buffers:
            self.state[fqn] = self._live(fqn), indices[id(buffers[fqn])]

        # A gradient may be a view, a constant, or another gradient. Those are copied out.
        self._copied: list[tuple[int, Array]] = []
        entries = [entry for _, entry in tables.entries_of(plan, "outputs")]
        places = [schema.place_of(entry) for entry in entries]
        gradients = {}
        for fqn, position in positions.gradients.items():
            place, entry = places[position], entries[position]
            if place is not None and places.count(place) == 1 and _is_plain(entry):
                gradients[fqn] = self._live(aliases.of_output(position))
            else:
                gradients[fqn] = aligned_zeros(entry["sizes"], np.float32)
                self._copied.append((position, gradients[fqn]))
        weights = {fqn: self.state[fqn][0] for fqn in manifest.parameters}
        self.trained = TrainedArrays(gradients, weights)

    def _live(self, name: str) -> Array:
        return self._program.view(self._method.get_attribute(name))

    def run(self, inputs: list[Array]) -> list[Array]:
        arrays = iter(inputs)
        values = [
            runtime.as_tensor(_laid_out(next(arrays), entry["dim_order"]))
            if kind == "Tensor"
            else entry.get("value")
            for kind, entry in self._inputs
        ]
        with Pool.lock:
            if self._generation != Pool.generation:
                self._reload()
            try:
                flat = self._method.call(values, clone_outputs=False)
            except RuntimeError as error:
                raise runtime.failure(error, self._name) from None
        for position, gradient in self._copied:
            gradient[...] = runtime.as_array(flat[position])
        return [runtime.as_array(flat[position]).copy() for position in self._output_positions]

    def _reload(self) -> None:
        keep = [array for array, _ in self.state.values()]
        self._method = self._program.load(self._name, keep=keep)
        self._generation = Pool.generation


def _is_plain(tensor: Table) -> bool:
    order = list(tensor["dim_order"] or ())
    return not tensor["shape_dynamism"] and order == sorted(order)


def _laid_out(array: Array, order: Sequence[int] | None) -> Array:
    """A copy of `array` whose axes lie in memory in this order. The runtime does not check it."""
    return array.transpose(order or ()).copy().transpose(np.argsort(order or ()).tolist())


class ForeignModule(TrainingModule):
    def __init__(self, data: bytes, name: str, threads: int | None) -> None:
        pte = container.read(data, name)
        aliases.remove(pte)  # a trial is given the bytes that are made below
        manifest = tables.describe(pte, name)
        data = container.as_bytes(aliases.added(pte, manifest.methods))
        runtime.bindings()  # a runtime that does not import is no fault of the file's
        self._data, self._name = data, name
        self._trial = Trial(
            name,
            ForeignModule,
            (data, name, threads),
            import_runtime=runtime.bindings,
            size=len(data) + max(sum(plan["non_const_buffer_sizes"][1:]) for plan in pte.plans),
        )
        self._trial.load()
        Pool.claim(self, threads)
        plans = {plan["name"]: plan for plan in reversed(pte.plans)}
        self._steps = {
            key: _Step(LoadedPte(data, name), plans[key], method)
            for key, method in manifest.methods.items()
        }
        buffers = {
            fqn: self._steps[key].state[fqn][0]
            for key, method in manifest.methods.items()
            for fqn in method.buffers
        }
        trained = {key: step.trained for key, step in self._steps.items()}
        super().__init__(manifest, trained, buffers, seed=None)
        # Two methods may each have their own tensor of one name, and a checkpoint needs both.
        self._arrays = {}
        for key, step in self._steps.items():
            for fqn, (array, _) in step.state.items():
                self._arrays[f"{key}/{fqn}" if fqn in self._arrays else fqn] = array
            method = self._methods[key]
            method.buffers = {fqn: step.state[fqn][0] for fqn in method.buffers}
            method.updated = list(method.buffers.values())

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        self._trial.step(self, method, inputs)
        return self._steps[method].run(inputs)

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        pte = container.read(self._data, self._name)
        aliases.remove(pte)
        plans = {plan["name"]: plan for plan in reversed(pte.plans)}
        live = {
            id(plans[key]["values"][index]["val"][1]): array
            for key, step in self._steps.items()
            for array, index in step.state.values()
        }
        # Tensors that began equal share one block in the file, so each gets a new one.
        old, pte.mutable = pte.mutable, [b""]
        for plan in pte.plans:
            for tensor in schema.tensors(plan):
                if id(tensor) in live:
                    block = live[id(tensor)].transpose(tensor["dim_order"] or ()).tobytes()
                elif tensor["data_buffer_idx"] and schema.place_of(tensor):
                    block = old[tensor["data_buffer_idx"]]
                else:
                    continue
                tensor["data_buffer_idx"] = len(pte.mutable)
                pte.mutable.append(block)
        pte.named[ours.SAVED] = bytes([ours.VERSION])
        container.save(path, pte)

    def _infer(self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]) -> NoReturn:
        raise ArtifactError("this .pte has no eval graph. Export the model with trainmod.export.")

    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> NoReturn:
        self._infer(method, {}, outputs)

    def _release(self) -> None:
        self._steps, self._data = {}, b""
        del self._trial
        Pool.release(self)
