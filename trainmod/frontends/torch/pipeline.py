"""The steps of an export, for arguments that are already known to be of the right kind."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainmod.errors import ExportError
from trainmod.frontends.torch.assemble import Request, assemble
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.verification import Subject, verify
from trainmod.io import atomic
from trainmod.ir.program import Program
from trainmod.passes import Target


def run(model: Any, path: Path, backend: str, options: Mapping[str, Any], verified: bool) -> None:
    methods = _by_method(model, options)
    requests = {name: _request(**own) for name, own in methods.items()}
    for request in requests.values():
        request.call.methods = [other.call for other in requests.values()]
    is_executorch = backend == "executorch"
    with atomic.staged(path) as temporary:
        try:
            program = assemble(requests, Target(channels_last=is_executorch), bounded=is_executorch)
            _write(program, temporary, backend)
        except NotImplementedError as error:
            raise ExportError(f"the model cannot be exported to {backend}: {error}.") from error
        manifest, draws = program.manifest, program.draws
        del program
        if verified:
            subjects = {
                name: Subject(x["model"], x["example_inputs"], x["capture"] or (), draws[name])
                for name, x in methods.items()
            }
            verify(temporary, backend, manifest, subjects)
    found = {text for r in requests.values() for text in r.call.findings.warnings}
    for text in sorted(found):
        warnings.warn(text, stacklevel=3)


def _write(program: Program, path: Path, backend: str) -> None:
    if backend == "executorch":
        from trainmod.backends.executorch import lower as executorch

        executorch.write(program, path)
    else:
        from trainmod.backends.onnxruntime import lower as onnx
        from trainmod.backends.onnxruntime.format import folder as ort_folder
        from trainmod.backends.onnxruntime.format import single_file as onnx_file

        (onnx_file if backend == "onnxruntime" else ort_folder).write(onnx.lower(program), path)


def _by_method(model: Any, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if isinstance(model, nn.Module):
        return {"forward": {"model": model, **options}}
    if not (
        isinstance(model, Mapping)
        and model
        and all(isinstance(n, str) and n and isinstance(m, nn.Module) for n, m in model.items())
    ):
        raise ExportError(
            "model must be a torch.nn.Module, or a dict of them by method name, but is "
            f"{type(model).__name__}."
        )
    methods: dict[str, dict[str, Any]] = {name: {"model": m} for name, m in model.items()}
    for option, given in options.items():
        is_required = option == "example_inputs"
        by_method = {} if given is None or (isinstance(given, tuple) and not given) else given
        if not (
            isinstance(by_method, Mapping)
            and by_method.keys() <= methods.keys()
            and (not is_required or len(by_method) == len(methods))
        ):
            raise ExportError(
                f"with several methods, {option} must be a dict by method name, with "
                f"{'each' if is_required else 'any'} of {list(methods)} as keys."
            )
        for name, own in methods.items():
            own[option] = by_method.get(name)
    return methods


def _request(
    model: nn.Module,
    example_inputs: Any,
    output_names: Any,
    capture: Any,
    inference_outputs: Any,
    dynamic_shapes: Any,
) -> Request:
    return Request(
        Call(model, example_inputs, _names("capture", capture) or (), dynamic_shapes),
        _names("output_names", output_names),
        _names("inference_outputs", inference_outputs),
    )


def _names(option: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(n, str) and n for n in given):
        raise ExportError(f"{option} must be a tuple of names, such as ('a',), but is {given!r}.")
    return tuple(given)
