"""What each `quantize=` costs a pretrained language model, measured on its artifacts."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.formatting import table
from benchmarks.lab import Lab, say

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("float32", "int8", "int8-dynamic", "int4")
TOKENS, HELD_OUT, STEPS = 128, 6, 16


def passages() -> list[np.ndarray[Any, Any]]:
    """The starts of the topics of Python's reference manual, which every interpreter has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = dict.fromkeys(" ".join(topics[name].split()[:300]) for name in sorted(topics))
    rows = [row[:TOKENS] for row in tokenizer(list(texts)).input_ids if len(row) >= TOKENS]
    order = np.random.default_rng(0).permutation(len(rows))[: HELD_OUT + STEPS]
    return [np.array([rows[index]]) for index in order]


def export(path: Path, mode: str, tokens: np.ndarray[Any, Any]) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    import trainmod

    class Loss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            torch.manual_seed(0)
            self.net = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))

        def forward(self, tokens: torch.Tensor) -> Any:
            return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    quantize = None if mode == "float32" else mode
    trainmod.export(Loss(), (torch.from_numpy(tokens),), path, quantize=quantize, verify=False)


def measure(folder: str, mode: str) -> dict[str, float]:
    """Export and tune in one mode. The first gradient on each held-out passage goes in `folder`."""
    import trainmod

    batches, path = [(tokens,) for tokens in passages()], Path(folder, f"{mode}.onnx")
    held_out, training = batches[:HELD_OUT], batches[HELD_OUT:]
    export(path, mode, *held_out[0])
    losses, gradients = [], []
    with trainmod.load(path) as module:
        for batch in held_out:
            losses.append(float(module.execute_forward_backward("forward", batch)[0]))
            gradients.append(np.concatenate([x.ravel() for x in module.named_gradients().values()]))
        optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=1e-3)
        for batch in training:
            module.execute_forward_backward("forward", batch)
            optimizer.step(module.named_gradients())
        tuned = [float(module.evaluate("forward", batch)[0]) for batch in held_out]
    np.save(Path(folder, mode), gradients)
    size = path.stat().st_size / 1e6
    path.unlink()
    return {"size": size, "loss": statistics.mean(losses), "tuned": statistics.mean(tuned)}


def report(folder: Path, results: dict[str, dict[str, float]]) -> str:
    exact, reference = results["float32"], np.load(folder / "float32.npy")
    rows = []
    for mode, found in results.items():
        gradients = np.load(folder / f"{mode}.npy")
        lengths = np.linalg.norm(gradients, axis=1) * np.linalg.norm(reference, axis=1)
        cosines = (gradients * reference).sum(1) / lengths
        loss, tuned = (
            f"{found[k]:.3f} ({found[k] / exact[k] - 1:+.1%})" for k in ("loss", "tuned")
        )
        cosine = f"{cosines.mean():.3f} ({cosines.min():.3f})"
        rows.append([mode, f"{found['size']:.0f}", loss, cosine, tuned])
    header = ["weights", "file, MB", "loss", "cosine (least)", "loss after tuning"]
    return table(header, rows, text_columns=1)


def run(lab: Lab) -> str:
    folder, results = lab.cache / "quantisation", {}
    folder.mkdir(parents=True, exist_ok=True)
    for mode in MODES:
        say(f"tuning in {mode}")
        with lab.worker(folder, mode) as worker:
            results[mode] = worker.call(f"{__name__}:measure", folder=folder, mode=mode)
    return report(folder, results)
