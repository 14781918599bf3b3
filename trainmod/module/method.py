"""One method of a loaded module: its signature, its live arrays and its input checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainmod.arrays import Array, outputs_named
from trainmod.errors import ArtifactError
from trainmod.module.inputs import InputChecker
from trainmod.module.manifest import RANDOM_STATE, MethodManifest, Port
from trainmod.module.shortcut import Shortcut, allows_shortcut
from trainmod.module.signature import JointTables, Signature, TensorSpec


class TrainedArrays(NamedTuple):
    """A method's live arrays, by FQN in the order of its tables."""

    gradients: dict[str, Array]
    parameters: dict[str, Array]


class LoadedMethod:
    def __init__(
        self,
        name: str,
        manifest: MethodManifest,
        trained: TrainedArrays,
        buffers: Mapping[str, Array],
        eval_ports: tuple[Port, ...] | None,
    ) -> None:
        if eval_ports is None:
            eval_ports = manifest.inputs if manifest.eval_outputs else ()
        self.name = name
        self.manifest = manifest
        outputs = manifest.outputs if manifest.trains else manifest.eval_outputs
        tables = JointTables(len(outputs), manifest.parameters)
        self.signature = Signature(
            inputs=_specs(manifest.inputs),
            outputs=_specs(outputs),
            eval_inputs=_specs(eval_ports),
            eval_outputs=_specs(manifest.eval_outputs),
            fqns=tables.fqns,
            gradients_index=tables.gradients_index,
            parameters_index=tables.parameters_index,
        )
        self.gradients, self.parameters = trained
        for fqn, weight in self.parameters.items():
            if self.gradients[fqn].shape != weight.shape:
                raise ArtifactError(
                    f"the training tables of method {name!r} disagree with its outputs: {fqn!r} "
                    f"has shape {weight.shape}, but its gradient {self.gradients[fqn].shape}. "
                    "Export the model again."
                )
        self.updated = [buffers[fqn] for fqn in manifest.buffers]
        self.buffers = {fqn: buffers[fqn] for fqn in manifest.buffers if fqn != RANDOM_STATE}
        self.no_gradients: str | None = "it has not made a step yet"
        self.shortcut: Shortcut | None = None
        # Whether to ask the backend for one after the next step.
        self.wants_shortcut = allows_shortcut(manifest)
        self.step_outputs = outputs_named(tuple(port.name for port in manifest.outputs))
        self.step_inputs = InputChecker("a step", name, manifest, manifest.inputs)
        self.eval_inputs = InputChecker("evaluate", name, manifest, eval_ports)
        self._eval_ports = eval_ports
        self._predict_inputs: dict[tuple[str, ...], InputChecker] = {}

    def forget_shortcut(self) -> None:
        self.shortcut, self.wants_shortcut = None, allows_shortcut(self.manifest)

    def inputs_passed(self, inputs: object, needed: tuple[str, ...]) -> tuple[str, ...]:
        """`needed`, and any other of the method's inputs that the caller has passed as well."""
        names = self.eval_inputs.names
        if isinstance(inputs, Mapping):
            return tuple(name for name in names if name in inputs or name in needed)
        return names if isinstance(inputs, Sequence) and len(inputs) == len(names) else needed

    def predict_inputs(self, needed: tuple[str, ...]) -> InputChecker:
        if needed not in self._predict_inputs:
            ports = [port for port in self._eval_ports if port.name in needed]
            self._predict_inputs[needed] = InputChecker("predict", self.name, self.manifest, ports)
        return self._predict_inputs[needed]


def _specs(ports: Sequence[Port]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            port.name,
            tuple(extent if isinstance(extent, int) else None for extent in port.shape),
            np.dtype(port.dtype),
        )
        for port in ports
    )
