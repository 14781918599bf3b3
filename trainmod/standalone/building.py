"""Writing a standalone folder from a compiled program."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainmod import extents
from trainmod.backends.table import Backend
from trainmod.errors import ExportError, quoted
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.plain import PlainModel, PlainProgram
from trainmod.ir.program import Program
from trainmod.ir.traced import TracedProgram
from trainmod.ir.value import Value
from trainmod.module.manifest import RANDOM_STATE, Manifest
from trainmod.module.training_module import _seed
from trainmod.optim.base import Optimizer
from trainmod.standalone import description as described
from trainmod.standalone import state as states
from trainmod.standalone.description import STATE_FILE, Description
from trainmod.standalone.graphs import ModelBuilder
from trainmod.standalone.layout import BASE, FINGERPRINT_LENGTH, Layout, lay_out

# What tells two models with the same weights apart, at any batch size.
_NONLINEAR = prims.UNARY - {prims.NEG, prims.NOT} | {prims.GELU, prims.CLAMP, prims.MAX_POOL}


class Inference(NamedTuple):
    """What one of the models other than `train` computes."""

    method: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def trained_method(manifest: Manifest) -> str:
    names = [name for name, method in manifest.methods.items() if method.trains]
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


def model_digest(traced: TracedProgram) -> str:
    """A hash of the first weights and of the functions between them, the same on any backend."""
    digest = hashlib.sha256()
    for fqn, array in sorted(traced.state.items()):
        digest.update(fqn.encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    for method in traced.methods.values():
        if method.parameters:
            functions = {x.op.name for x in method.graphs.evaluation if x.op in _NONLINEAR}
            digest.update(" ".join(sorted(functions)).encode())
    return digest.hexdigest()


def write_folder(
    folder: Path,
    program: Program,
    backend: Backend,
    *,
    digest: str,
    optimizer: Optimizer,
    max_norm: float | None,
    seed: int | None,
) -> None:
    """Make `folder`, which `atomic.staged` should have given. `digest` is from `model_digest`."""
    manifest = program.manifest
    settings = optimizer._settings()
    step = settings.pop("step")
    groups = [(group.names, [*optimizer._slots(group.options)]) for group in optimizer._groups]
    layout = lay_out(program.state, groups)
    fingerprint = _fingerprint(digest, manifest.frozen_hash, settings["kind"], layout)
    builders = {
        name: ModelBuilder(graphs, manifest.methods[name], layout, fingerprint)
        for name, graphs in program.methods.items()
    }
    trained = trained_method(manifest)
    models = {"train": builders[trained].train(optimizer, max_norm)}
    for title, (method, inputs, outputs) in inferences(manifest).items():
        models[title] = builders[method].infer(outputs, inputs)

    folder.mkdir()
    plain = PlainProgram(models=models, shares_weights=manifest.frozen_tensors > 0)
    files = backend.write_standalone(plain, folder)
    description = Description(
        backend=backend.name,
        models={title: _listing(files.models[title], model) for title, model in models.items()},
        weights=files.weights,
        session_options={},
        state=layout,
        fingerprint=fingerprint,
        parameters=list(manifest.methods[trained].parameters),
        frozen_hash=manifest.frozen_hash,
        optimizer=settings,
        max_grad_norm=max_norm,
    )
    described.write(folder, description)
    tensors = dict(program.state)
    if RANDOM_STATE in tensors:
        tensors[RANDOM_STATE] = np.zeros_like(tensors[RANDOM_STATE])
        _seed(tensors[RANDOM_STATE], seed)
    state = states.assemble(description, tensors, optimizer._state, step)
    state.astype(states.STORED, copy=False).tofile(folder / STATE_FILE)


def _fingerprint(digest: str, frozen_hash: str, kind: str, layout: Layout) -> list[int]:
    """Whole numbers that float32 holds exactly, none of them zero."""
    hashed = hashlib.sha256(json.dumps([digest, frozen_hash, kind, repr(layout)]).encode()).digest()
    words = np.frombuffer(hashed, "<u4", FINGERPRINT_LENGTH)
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
        {"name": name, "dtype": x.dtype.name, "shape": [*map(_size, x.shape)]}
        for name, x in zip(names, values, strict=False)
    ]


def _size(size: dims.Dim) -> int | str:
    return size if isinstance(size, int) else extents.describe(dims.to_extent(size))
