"""Writing a standalone folder from a compiled program."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainmod import extents
from trainmod.backends.table import Backend
from trainmod.errors import ExportError, quoted
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.loops import with_bodies
from trainmod.ir.outputs import output_shape
from trainmod.ir.plain import PlainModel, PlainProgram
from trainmod.ir.program import Program
from trainmod.ir.traced import TracedMethod, TracedProgram
from trainmod.ir.value import Value
from trainmod.module.manifest import RANDOM_STATE, Manifest, MethodManifest
from trainmod.module.training_module import seed_random_state
from trainmod.standalone import description as described
from trainmod.standalone import optimizers
from trainmod.standalone import state as states
from trainmod.standalone.description import STATE_FILE, Description
from trainmod.standalone.graphs import ModelBuilder
from trainmod.standalone.layout import BASE, FINGERPRINT_LENGTH, lay_out
from trainmod.standalone.optimizers import Factory

# What tells two models with the same weights apart, at any batch size.
_NONLINEAR = prims.UNARY - {prims.NEG, prims.NOT}
_NONLINEAR |= {prims.GELU, prims.GATE, prims.CLAMP, prims.MAX_POOL}
# Bytes of frozen weights.
_NOT_WORTH_A_FILE = 256
# The nodes that slice and update one weight, as a loaded model holds them.
_NODE_BYTES_A_WEIGHT = 30_000


class Inference(NamedTuple):
    """What one of the models other than `train` computes."""

    method: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def trained_method(methods: Mapping[str, TracedMethod | MethodManifest]) -> str:
    names = [name for name, method in methods.items() if method.parameters]
    if len(names) > 1:
        raise ExportError(
            f"a standalone folder has one train model, but the methods {quoted(names)} all have a "
            "loss. Export each by itself, or one module that adds their losses."
        )
    return names[0]


def inferences(manifest: Manifest) -> dict[str, Inference]:
    """The models other than `train`, by the names of their files."""
    found = {}
    for name, method in manifest.methods.items():
        title = "predict" if method.trains else f"predict_{name}"
        if not re.fullmatch(r"[\w.-]+", title):
            raise ExportError(
                f"the method {name!r} gets a file of its name. Rename it, with letters and digits."
            )
        if method.trains:
            inputs, outputs = method.inputs, method.eval_outputs
            found["evaluate"] = Inference(
                name, tuple(x.name for x in inputs), tuple(x.name for x in outputs)
            )
        if wanted := method.inference_outputs:
            found[title] = Inference(name, method.inputs_for(wanted), wanted)
    return found


class FolderWriter:
    """One export's optimizer and state, which are settled before the graphs are compiled."""

    def __init__(
        self, traced: TracedProgram, factory: Factory, max_norm: float | None, seed: int | None
    ) -> None:
        self._trained = trained_method(traced.methods)
        method = traced.methods[self._trained]
        weights = {fqn: traced.state[fqn] for fqn in method.parameters}
        self.optimizer = optimizer = optimizers.build(factory, weights)
        groups = [(group.names, [*optimizer._slots(group.options)]) for group in optimizer._groups]
        self._layout = lay_out(traced.state, groups)
        self._max_norm, self._seed = max_norm, seed
        functions = {x.op.name for x in with_bodies(method.graphs.evaluation) if x.op in _NONLINEAR}
        self._functions = sorted(functions)
        self._weight_bytes = [array.nbytes for array in weights.values()]

    def reserved_bytes(self) -> int:
        """How much more memory a step takes than the Python loop's does with AdamW.

        Where that has four copies of the weights, this has four of the state: the app's, the
        runtime's, the next one and its parts. Then come the gradients and the update's own values.
        """
        state, weights = 4 * self._layout.length, self._weight_bytes
        own = 4 * state + sum(weights) + 4 * max(weights) + _NODE_BYTES_A_WEIGHT * len(weights)
        return own - 4 * sum(weights)

    def write(self, folder: Path, program: Program, backend: Backend) -> None:
        """Make `folder`, which `atomic.staged` should have given."""
        manifest, settings = program.manifest, self.optimizer._settings()
        step, fingerprint = settings.pop("step"), self._fingerprint(program)
        plain = self._models(program, fingerprint)
        folder.mkdir()
        files = backend.write_standalone(plain, folder)
        description = Description(
            backend=backend.name,
            models={name: _listing(files.models[name], x) for name, x in plain.models.items()},
            weights=files.weights,
            session_options=files.options,
            max_memory=manifest.max_memory,
            state=self._layout,
            fingerprint=fingerprint,
            parameters=list(manifest.methods[self._trained].parameters),
            frozen_hash=manifest.frozen_hash,
            optimizer=settings,
            max_grad_norm=self._max_norm,
        )
        described.write(folder, description)
        tensors = dict(program.state)
        if RANDOM_STATE in tensors:
            tensors[RANDOM_STATE] = np.zeros_like(tensors[RANDOM_STATE])
            seed_random_state(tensors[RANDOM_STATE], self._seed)
        state = states.assemble(description, tensors, self.optimizer._state, step)
        state.astype(states.STORED, copy=False).tofile(folder / STATE_FILE)

    def _models(self, program: Program, fingerprint: list[int]) -> PlainProgram:
        manifest = program.manifest
        builders = {
            name: ModelBuilder(graphs, manifest.methods[name], self._layout, fingerprint)
            for name, graphs in program.methods.items()
        }
        models = {"train": builders[self._trained].train(self.optimizer, self._max_norm)}
        for title, (method, inputs, outputs) in inferences(manifest).items():
            models[title] = builders[method].infer(outputs, inputs)
        return PlainProgram(
            models=models,
            shares_weights=manifest.frozen_bytes > _NOT_WORTH_A_FILE,
            in_order=manifest.in_order,
            has_budget=manifest.max_memory is not None,
        )

    def _fingerprint(self, program: Program) -> list[int]:
        """A hash of the model, the same on any backend, as whole numbers that float32 holds."""
        facts = [program.manifest.frozen_hash, self._functions, self.optimizer._kind]
        digest = hashlib.sha256(json.dumps([*facts, repr(self._layout)]).encode())
        for fqn in self._layout.tensors:
            digest.update(program.state[fqn].reshape(-1).view(np.uint8).data)
        words = np.frombuffer(digest.digest(), "<u4", FINGERPRINT_LENGTH)
        return [int(word) % (BASE - 1) + 1 for word in words]


def _listing(file: str, model: PlainModel) -> dict[str, Any]:
    return {
        "file": file,
        "inputs": _ports([x["name"] for x in model.inputs], model.inputs),
        "outputs": _ports(model.outputs, model.graph.results),
        "sizes": {
            symbol: {"min": least, "max": greatest}
            for symbol, (least, greatest) in model.bounds.items()
            if symbol in model.sources
        },
    }


def _ports(names: Sequence[str], values: Sequence[Value]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": x.dtype.name, "shape": [*map(_size, output_shape(x, name))]}
        for name, x in zip(names, values, strict=False)
    ]


def _size(size: dims.Dim) -> int | str:
    return size if isinstance(size, int) else extents.describe(dims.to_extent(size))
