"""What the two ONNX Runtime backends share: all but their files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainmod.arrays import Array, aligned_zeros
from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import process
from trainmod.backends.onnxruntime.format import edit, inference_model, wire
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.opening import check_providers, chosen_devices
from trainmod.backends.onnxruntime.plain_labels import PlainLabels
from trainmod.backends.onnxruntime.session import BoundSession
from trainmod.backends.options import LoadOptions
from trainmod.errors import InputError, quoted
from trainmod.io import atomic
from trainmod.module.manifest import Port
from trainmod.module.method import TrainedArrays
from trainmod.module.row_gradients import RowGradient, fill_from_rows, tensor_names
from trainmod.module.shortcut import BoundStep
from trainmod.module.training_module import FrozenWeights, TrainingModule


class _Step(NamedTuple):
    # Its outputs are the user's, and then the rows of each of `tables`.
    session: BoundSession
    # Each buffer, and the array that its new value is written to.
    updates: list[tuple[Array, Array]]
    tables: list[RowGradient]


class OrtModule(TrainingModule):
    """Runs a loaded program. Each session is made when it is first needed."""

    def __init__(self, program: LoadedProgram, options: LoadOptions) -> None:
        check_providers(options.providers)
        if program.manifest.max_memory is not None:
            program.pack_models()
            trim_heap()
        self._program = program
        self._options = options
        self._steps: dict[str, _Step] = {}
        self._plain_steps: dict[str, _Step] = {}
        self._labels = {name: PlainLabels(program, name) for name in program.training}
        self._inferences: dict[tuple[str, ...], tuple[BoundSession, tuple[str, ...]]] = {}
        # Under a budget, the session of `evaluate` or `predict` lasts only until another runs.
        self._passing: tuple[str, ...] | None = None
        self._needed: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._frozen_hash = program.manifest.frozen_hash
        state, methods = program.state, program.manifest.methods
        trained = {}
        for name, method in methods.items():
            weights = {fqn: state[fqn] for fqn in method.parameters}
            gradients = {fqn: aligned_zeros(x.shape, x.dtype) for fqn, x in weights.items()}
            trained[name] = TrainedArrays(gradients, weights)
        parameters = {fqn for method in methods.values() for fqn in method.parameters}
        buffers = {fqn: array for fqn, array in state.items() if fqn not in parameters}
        buffers |= {fqn: state[fqn] for method in methods.values() for fqn in method.buffers}
        super().__init__(
            program.manifest, trained, buffers, seed=options.seed, eval_inputs=program.eval_inputs
        )
        process.owners.add(self)
        if chosen_devices(options):
            self._lock = process.device_lock

    def _step(self, method: str, inputs: list[Array]) -> Sequence[Array]:
        if self._passing:
            self._release_passing()
        session, updates, tables = self._step_for(method, self._labels[method].holds_for(inputs))
        outputs = session.run(inputs)
        if tables:
            first = len(outputs) - 2 * len(tables)
            fill_from_rows(tables, outputs[first:])
            del outputs[first:]
        for buffer, value in updates:
            buffer[...] = value
        return outputs

    def _bound_step(self, method: str) -> BoundStep | None:
        labels = self._labels[method].names
        bound = self._step_for(method, bool(labels)).session.as_bound_step()
        return bound and bound._replace(never_ignored=labels)

    def _step_for(self, name: str, has_plain_labels: bool) -> _Step:
        steps = self._plain_steps if has_plain_labels else self._steps
        if name not in steps:
            self._prepare_step(name, has_plain_labels)
        return steps[name]

    def _prepare_step(self, name: str, has_plain_labels: bool = False) -> None:
        program, method = self._program, self._methods[name]
        runnable = self._labels[name].runnable() if has_plain_labels else program.training[name]
        tables = method.manifest.row_gradients
        dense = {fqn: tensor for fqn, tensor in runnable.gradients.items() if fqn not in tables}
        filled = {tensor: method.gradients[fqn] for fqn, tensor in dense.items()}
        updates = []
        for fqn, tensor in runnable.updates.items():
            buffer = program.state[fqn]
            filled[tensor] = aligned_zeros(buffer.shape, buffer.dtype)
            updates.append((buffer, filled[tensor]))
        outputs = {
            runnable.outputs[port.name]: None if program.foreign else port
            for port in method.manifest.outputs
        }
        outputs |= dict.fromkeys(tensor for fqn in tables for tensor in tensor_names(name, fqn))
        session = BoundSession(
            program, name, runnable, method.manifest.inputs, outputs, filled, self._options
        )
        rows = [RowGradient(method.gradients[fqn]) for fqn in tables]
        steps = self._plain_steps if has_plain_labels else self._steps
        steps[name] = _Step(session, updates, rows)

    def _infer(
        self, method: str, inputs: dict[str, Array], outputs: tuple[str, ...]
    ) -> Sequence[Array]:
        session, names = self._inference(method, outputs)
        return session.run([inputs[name] for name in names])

    def _inference(
        self, method: str, outputs: tuple[str, ...]
    ) -> tuple[BoundSession, tuple[str, ...]]:
        key = (method, *outputs)
        if self._passing not in (None, key):
            self._release_passing()
        if key not in self._inferences:
            program = self._program
            runnable = program.evaluation[method]
            known = () if program.foreign else program.manifest.methods[method].eval_outputs
            ports = {port.name: port for port in known}
            results = {runnable.outputs.get(name, name): ports.get(name) for name in outputs}
            inputs = self._needed_ports(method, outputs)
            session = BoundSession(program, method, runnable, inputs, results, {}, self._options)
            self._inferences[key] = session, tuple(port.name for port in inputs)
            if program.manifest.max_memory is not None and program.manifest.methods[method].trains:
                self._passing = key
        return self._inferences[key]

    def _release_passing(self) -> None:
        self._inferences = {key: x for key, x in self._inferences.items() if key != self._passing}
        self._passing = None
        trim_heap()

    def _needed_ports(self, method: str, outputs: tuple[str, ...]) -> list[Port]:
        needed = self._needs(method, outputs)
        ports = self._program.eval_inputs.get(method, self._manifest.methods[method].inputs)
        return [port for port in ports if port.name in needed]

    def _needs(self, method: str, outputs: tuple[str, ...]) -> tuple[str, ...]:
        if not self._program.foreign:
            return super()._needs(method, outputs)
        if outputs not in self._needed:
            runnable = self._program.evaluation[method]
            graph = runnable.model.graph
            inner = [name for node in graph.node for name in node.output if name]
            for name in outputs:
                if name not in inner and name not in runnable.outputs:
                    last = [name for name in reversed(inner) if not name.startswith("trainmod/")]
                    raise InputError(
                        f"the eval model has no tensor {name!r}. From the end, it computes "
                        f"{quoted(last)}."
                    )
            _, needed = edit.upstream(graph, outputs)
            self._needed[outputs] = tuple(name for name in runnable.inputs if name in needed)
        return self._needed[outputs]

    def _export_inference(self, path: Path, method: str, outputs: tuple[str, ...]) -> None:
        self._check_files()
        ports = {port.name: port for port in self._manifest.methods[method].eval_outputs}
        if not ports.keys() >= set(outputs):  # only the runtime knows an inner tensor's type
            for found in self._inference(method, outputs)[0].session.get_outputs():
                ports.setdefault(found.name, _port(found.name, found.type, found.shape))
        with atomic.staged(path) as staged:
            inference_model.write(
                staged,
                self._program,
                method,
                self._needed_ports(method, outputs),
                [ports[name] for name in outputs],
            )

    def _frozen(self) -> FrozenWeights:
        self._check_open()
        if self._program.foreign and not self._frozen_hash:
            import hashlib  # it brings in OpenSSL, which training does not need

            self._check_files()
            digest = hashlib.sha256()
            for name, array in sorted(self._program.constants.items()):
                digest.update(repr((name, array.dtype.name, array.shape)).encode())
                digest.update(wire.raw(array).data)
            self._frozen_hash = digest.hexdigest()
        return super()._frozen()._replace(hash=self._frozen_hash)

    def _check_files(self) -> None:
        for blob in self._program.blobs:
            blob.check_unchanged()

    def _release(self) -> None:
        self._forget_sessions()
        del self._program, self._labels

    def _forget_sessions(self) -> None:
        for method in self._methods.values():
            method.forget_shortcut()
        self._steps, self._plain_steps, self._inferences = {}, {}, {}


def _port(name: str, kind: str, shape: Sequence[int | str | None]) -> Port:
    element = kind.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(element, element)
    if dtype not in edit.DTYPES.values():
        raise InputError(f"{name!r} is a {kind}, not a tensor of numbers. Choose another output.")
    extents = tuple(size or f"{name}[{axis}]" for axis, size in enumerate(shape))
    return Port(name, extents, dtype)
