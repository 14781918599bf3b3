"""The `trainmod` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainmod.arrays import Array
from trainmod.backends.loading import load
from trainmod.backends.table import BACKENDS, backend_named
from trainmod.errors import TrainmodError
from trainmod.module.signature import TensorSpec
from trainmod.module.training_module import TrainingModule


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="trainmod", description="Fine-tune a model on the device where it runs."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("backends", help="what can run here, and how to get the rest")
    inspect = commands.add_parser("inspect", help="an artifact's methods, tensors and sizes")
    inspect.add_argument("artifact", help="a .pte, an .onnx, or a folder of training artifacts")
    inspect.add_argument("--data", metavar="PTD", help="the .ptd that holds a .pte's weights")
    for command in (listing, inspect):
        command.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)

    try:
        if options.command == "backends":
            report, as_text = _backends(), _backends_text
        else:
            with load(options.artifact, data=options.data) as module:
                report, as_text = _artifact(module), _artifact_text
    except TrainmodError as error:
        print(f"trainmod: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if options.json else "\n".join(as_text(report)))
    return 0


def _backends() -> dict[str, Any]:
    problems = {backend.name: backend.problem() for backend in BACKENDS}
    return {name: {"available": why is None, "problem": why} for name, why in problems.items()}


def _backends_text(report: Mapping[str, Any]) -> Iterable[str]:
    for name, entry in report.items():
        if entry["available"]:
            yield f"{name:<22}available: trains {backend_named(name).trains()}"
        else:
            yield f"{name:<22}missing: {entry['problem']}"


def _artifact(module: TrainingModule) -> dict[str, Any]:
    methods, trained = {}, {}
    for name, method in module._methods.items():
        signature, weights = method.signature, method.parameters
        trained.update(weights)
        methods[name] = {
            "inputs": _tensors(signature.inputs),
            "outputs": _tensors(signature.outputs),
            "eval_inputs": _tensors(signature.eval_inputs),
            "eval_outputs": _tensors(signature.eval_outputs),
            "parameters": _tensors(_specs(weights)),
            "buffers": _tensors(_specs(method.buffers)),
        }
    frozen = module._frozen()
    return {
        "backend": module.backend,
        "methods": methods,
        "trained": {
            "tensors": len(trained),
            "values": sum(weight.size for weight in trained.values()),
            "bytes": sum(weight.nbytes for weight in trained.values()),
        },
        "frozen": {"tensors": frozen.tensors, "values": frozen.values, "bytes": frozen.bytes},
        "planned_peak": module._manifest.planned_peak,
        "max_memory": module._manifest.max_memory,
    }


def _specs(arrays: Mapping[str, Array]) -> list[TensorSpec]:
    return [TensorSpec(name, array.shape, array.dtype) for name, array in arrays.items()]


def _tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": s.name, "shape": list(s.shape), "dtype": str(s.dtype)} for s in specs]


def _artifact_text(report: Mapping[str, Any]) -> Iterable[str]:
    yield f"backend  {report['backend']}"
    for kind in ("trained", "frozen"):
        sizes = report[kind]
        yield (
            f"{kind:<9}{sizes['values']:,} values in {sizes['tensors']:,} tensors, "
            f"{sizes['bytes']:,} bytes"
        )
    if (peak := report["planned_peak"]) is not None:
        budget = report["max_memory"]
        remark = "an estimate" if budget is None else f"max_memory is {budget:,}"
        yield f"memory   planned peak {peak:,} bytes ({remark})"
    for name, method in report["methods"].items():
        remark = "" if method["eval_outputs"] else " (no eval graph)"
        yield f"\nmethod {name}" + (remark if method["parameters"] else " (inference only)")
        for kind in ("inputs", "outputs", "parameters", "buffers"):
            if method[kind]:
                yield f"  {kind}"
            width = max((len(tensor["name"]) for tensor in method[kind]), default=0)
            for tensor in method[kind]:
                shape = ", ".join("?" if size is None else str(size) for size in tensor["shape"])
                yield f"    {tensor['name']:<{width}}  {tensor['dtype']} [{shape}]"
