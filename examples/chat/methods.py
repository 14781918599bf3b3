"""A causal language model as the methods that tuning and chatting call."""

from pathlib import Path
from typing import Any

import torch
from decoding import PIECE
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.export import Dim
from transformers import AutoModelForCausalLM, DynamicCache

import trainmod

EXAMPLE_PAST = 4


class Loss(nn.Module):
    """Returns the loss alone, so that the logits need never be held whole."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.net(input_ids=tokens, labels=labels, use_cache=False).loss


class Decode(nn.Module):
    """Adds tokens to the cache, and scores the token that comes after them."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor, cache: DynamicCache) -> dict[str, Any]:
        result = self.net(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1)
        return {"logits": result.logits[0, -1], "cache": cache}


def with_adapters(name: str, rank: int) -> PeftModel:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(base, config)


def export(
    net: nn.Module, sample: list[int], path: Path, *, length: int, context: int, **options: Any
) -> None:
    """Write `forward`, which trains on up to `length` tokens, `prefill` and `decode`.

    The export is verified on the tokens in `sample`. `options` go to `trainmod.export`.
    """
    tokens, decode = torch.tensor([sample[:length]]), Decode(net)
    trained, past = {1: Dim("length", min=2, max=length)}, {2: Dim("past", max=context)}
    # A new cache would be verified on random keys, among which rounding can change the result.
    earlier, later = tokens[:, :EXAMPLE_PAST], tokens[:, EXAMPLE_PAST:]
    with torch.no_grad():
        caches = [decode(earlier, DynamicCache())["cache"] for _ in range(2)]
    # With a method of its own, one token needs no mask and gets the kernels for a single row.
    trainmod.export(
        {"forward": Loss(net), "prefill": decode, "decode": decode},
        {
            "forward": (tokens, tokens),
            "prefill": (later[:, :PIECE], caches[0]),
            "decode": (later[:, :1], caches[1]),
        },
        path,
        inference_methods=("prefill", "decode"),
        dynamic_shapes={
            "forward": (trained, trained),
            "prefill": ({1: Dim("tokens", min=2, max=PIECE)}, past),
            "decode": (None, past),
        },
        **options,
    )
