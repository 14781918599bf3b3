"""What runs in each process of the generation suite. `rates` gives tokens a second."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import trainmod
from benchmarks import ROOT, THREADS
from examples.chat.decoding import Decoder

CONTEXT = 512
GENERATED = 32
PROMPT = np.random.default_rng(0).integers(100, 10_000, CONTEXT).tolist()


def export(model: str, output: str, backend: str, quantize: str) -> str:
    """Run the chat example's own export, and return the artifact's path."""
    command = [sys.executable, ROOT / "examples/chat/export.py", output, "--model", model]
    command += ["--backend", backend, "--quantize", quantize]
    if quantize == "none":  # a runtime may pack a private copy of float32 weights
        command += ["--max-memory", "0"]
    subprocess.run(command, check=True)
    return str(next(Path(output).glob("model*")))


def write_gguf(model: str, output: str) -> str:
    """Write a Llama model with 8-bit matrices, for timing only: it has no vocabulary."""
    import gguf
    from transformers import AutoModelForCausalLM

    net, path = AutoModelForCausalLM.from_pretrained(model), f"{output}/model.gguf"
    config, writer = net.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    types = gguf.GGMLQuantizationType
    for name, weight in net.named_parameters():
        kind = types.Q8_0 if weight.ndim == 2 else types.F32
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _rates(start: float, times: list[float]) -> dict[str, float]:
    """From the time of each new token. The first comes from reading the prompt."""
    generated = (len(times) - 1) / (times[-1] - times[0])
    return {"prompt": CONTEXT / (times[0] - start), "generated": generated}


class Ours:
    def __init__(self, path: str) -> None:
        self.module = trainmod.load(path, threads=THREADS)

    def rates(self) -> dict[str, float]:
        tokens = Decoder(self.module).generate(PROMPT, GENERATED + 1)
        return _rates(time.perf_counter(), [time.perf_counter() for _ in tokens])


class Transformers:
    """The bare model, which is what merging an adapter into it would give."""

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.net = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.prompt = torch.tensor([PROMPT])

    def rates(self) -> dict[str, float]:
        clock, count = _Clock(), GENERATED + 1
        self.net.generate(
            self.prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, streamer=clock
        )
        return _rates(clock.times[0], clock.times[1:])


class _Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class LlamaCpp:
    def __init__(self, program: str, path: str) -> None:
        self.command = [program, "-m", path, "-t", str(THREADS), "-r", "1", "-o", "json"]

    def rates(self) -> dict[str, float]:
        return {
            "prompt": self._rate(prompt=CONTEXT, generated=0, depth=0),
            "generated": self._rate(prompt=0, generated=GENERATED, depth=CONTEXT),
        }

    def _rate(self, *, prompt: int, generated: int, depth: int) -> float:
        sizes = ["-p", str(prompt), "-n", str(generated), "-d", str(depth)]
        (result,) = json.loads(subprocess.check_output([*self.command, *sizes]))
        return result["avg_ts"]
