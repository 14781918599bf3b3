"""Generating tokens with a key-value cache."""

from collections.abc import Iterator, Sequence

import numpy as np

import trainmod

# The most tokens that one call of `prefill` takes. A prompt goes in pieces, to bound the memory.
PIECE = 64


class Decoder:
    """Keeps the cache between calls, so that each turn of a chat reads only what is new."""

    def __init__(self, module: trainmod.TrainingModule) -> None:
        self._module = module
        self._tokens: list[int] = []
        self._cache = {
            spec.name: np.zeros([size or 0 for size in spec.shape], spec.dtype)
            for spec in module.signature("decode").inputs[1:]
        }

    def logits_after(self, tokens: Sequence[int]) -> np.ndarray:
        """The scores of the token that follows `tokens`."""
        pairs = zip(self._tokens, tokens[:-1], strict=False)
        known = min(len(self._tokens), len(tokens) - 1)
        kept = next((i for i, (old, new) in enumerate(pairs) if old != new), known)
        cache = {name: array[:, :, :kept] for name, array in self._cache.items()}
        for start in range(kept, len(tokens), PIECE):
            piece = np.array([tokens[start : start + PIECE]])
            method = "decode" if piece.size == 1 else "prefill"
            outputs = self._module.predict(method, {"tokens": piece} | cache)
            cache = {name: outputs[name] for name in cache}
        self._tokens, self._cache = list(tokens), cache
        return outputs["logits"]

    def generate(self, prompt: Sequence[int], count: int, temperature: float = 0) -> Iterator[int]:
        """Yield `count` tokens that continue `prompt`. At temperature 0, each is the likeliest."""
        tokens, random = list(prompt), np.random.default_rng()
        for _ in range(count):
            logits = self.logits_after(tokens)
            if temperature:  # the largest after Gumbel noise is a draw from the softmax
                logits = logits / temperature + random.gumbel(size=logits.shape)
            tokens.append(int(logits.argmax()))
            yield tokens[-1]
