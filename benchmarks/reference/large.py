"""Models that memory and growth are measured on, in the form of models.py. Some take gigabytes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.reference.models import (
    Case,
    LstmForecaster,
    Recommender,
    TextModel,
    llama_lora,
    text_batch,
)


def qwen_lora() -> Case:
    """Qwen2.5-0.5B's shape, rank-8 adapters on every projection, 256 tokens."""
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(
        hidden_size=896, intermediate_size=4864, num_hidden_layers=24, vocab_size=151936,
        num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    adapters = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    net = get_peft_model(Qwen2ForCausalLM(config), adapters)
    return Case(TextModel(net), lambda: text_batch(1, 256, config.vocab_size, None))


def smollm_long() -> Case:
    """`smollm_lora` at 1,024 tokens."""
    return llama_lora(layers=30, vocab=49152, length=1024)


def _lstm(steps: int) -> Case:
    shapes = ((16, steps, 8), (1, 16, 64), (1, 16, 64), (16, 1))
    return Case(LstmForecaster(), lambda: tuple(torch.randn(s) for s in shapes))


def _table(items: int) -> Case:
    module = Recommender()
    module.item = nn.Embedding(items, 16)
    return Case(
        module,
        lambda: (torch.randint(20, (64,)), torch.randint(items, (64,)), torch.rand(64).round()),
    )


CASES: dict[str, Callable[[], Case]] = {
    "qwen_lora": qwen_lora,
    "smollm_long": smollm_long,
    # `lstm_state` over a hundred times the steps, as audio and sensor windows have.
    "lstm_long": lambda: _lstm(2400),
    "lstm_240": lambda: _lstm(240),
    # `recommender` with a million items, of which a batch touches 64.
    "large_table": lambda: _table(1_000_000),
    "table_10k": lambda: _table(10_000),
}


def build(name: str) -> Case:
    torch.manual_seed(0)
    return CASES[name]()
