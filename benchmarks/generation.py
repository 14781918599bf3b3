"""Tokens a second from a chat model with a key-value cache, beside Transformers and llama.cpp."""

from __future__ import annotations

import shutil
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.formatting import number, table
from benchmarks.lab import Lab, say
from benchmarks.process import WorkerError
from benchmarks.race import in_turn
from benchmarks.ratios import FEWEST_ROUNDS, paired

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each backend and `quantize`.
EXPORTS = (
    ("onnxruntime", "int8"),
    ("onnxruntime", "int8-dynamic"),
    ("executorch", "none"),
    ("executorch", "int8"),
)
_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_CODE = "benchmarks.contenders.generation"
_TRANSFORMERS = "Transformers `generate`, float32"
_LLAMA = "llama.cpp, Q8_0"


def _downloaded() -> str:
    """The model's folder, as workers may not use the network. A mirror may not list its files."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(MODEL, name) for name in _FILES]
    return str(Path(paths[0]).parent)


def run(lab: Lab, model: str | None = None) -> str:
    """Export, measure, and return the table. `model` is a folder to take in place of MODEL."""
    model, root = model or _downloaded(), lab.cache / "generation"
    workers, notes = {}, {}
    with ExitStack() as stack:

        def start(label: str, name: str, kind: str, runtime: str | None, **options: Any) -> None:
            say(f"starting {label}")
            worker = stack.enter_context(lab.worker(root / name, "run", runtime=runtime))
            try:
                worker.create(f"{_CODE}:{kind}", **options)
                worker.call("rates")  # which warms it up
                workers[label] = worker
            except WorkerError as error:
                notes[label] = f"failed: {error}"

        def prepare(label: str, name: str, function: str, fresh: bool, **options: Any) -> Any:
            options |= {"model": model, "output": root / name}
            record = lab.prepared(root / name, f"{_CODE}:{function}", fresh=fresh, **options)
            if "error" in record:
                notes[label] = f"not exported: {record['error']}"
            return record.get("value")

        for backend, quantize in EXPORTS:
            label, name = (
                f"trainmod {backend}, {quantize}".replace("none", "float32"),
                f"{backend}-{quantize}",
            )
            options = {"backend": backend, "quantize": quantize}
            if path := prepare(label, name, "export", not lab.keep_exports, **options):
                start(label, name, "Ours", backend, path=path)
        start(_TRANSFORMERS, "transformers", "Transformers", None, model=model)
        if (program := shutil.which("llama-bench")) is None:
            notes[_LLAMA] = "not measured: `llama-bench` is not on PATH"
        elif path := prepare(_LLAMA, "llama", "write_gguf", True):
            start(_LLAMA, "llama", "LlamaCpp", None, program=program, path=path)

        rates: dict[str, list[dict[str, float]]] = {label: [] for label in workers}
        for turn in range(FEWEST_ROUNDS):
            for label in in_turn(list(workers), turn):
                rates[label].append(workers[label].call("rates"))

    rows = [[label, *_figures(own, rates.get(_TRANSFORMERS, []))] for label, own in rates.items()]
    rows += [[label, note] for label, note in notes.items()]
    header = ["contender", "tokens a second", "speed", "prompt, tokens a second"]
    return table(header, rows, text_columns=1)


def _figures(own: list[dict[str, float]], baseline: list[dict[str, float]]) -> list[str]:
    made, to_beat = ([rates["generated"] for rates in rounds] for rounds in (own, baseline))
    return [
        number(statistics.median(made)),
        f"{paired(made, to_beat)}" if baseline and own is not baseline else "",
        number(statistics.median(rates["prompt"] for rates in own)),
    ]
