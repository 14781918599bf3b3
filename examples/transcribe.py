"""Transcribe a clip with Whisper: the encoder runs once, and a cached decoder step for each token.

With --text, it then trains the decoder's last layer on the clip and transcribes it again.
"""

import sys
import time
import wave
from pathlib import Path

import numpy as np
import torch
from common import parser_with_backend, positive, temporary_artifact
from torch import Tensor, nn
from torch.export import Dim
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

import trainmod

MOST_TOKENS = 128


class Method(nn.Module):
    def __init__(self, net: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.net = net


class Loss(Method):
    """It takes the encoder's result, so that training does not repeat the encoder either."""

    def forward(self, heard: Tensor, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.net(
            encoder_outputs=(heard,), decoder_input_ids=tokens, labels=labels, use_cache=False
        ).loss


class Start(Method):
    """Reads the prompt, and fills the cache with the keys and values of the clip."""

    def forward(self, heard: Tensor, tokens: Tensor) -> dict:
        result = self.net(encoder_outputs=(heard,), decoder_input_ids=tokens, use_cache=True)
        return {"logits": result.logits[0, -1], "cache": result.cache}


class Step(Method):
    """Reads one token, and returns only the part of the cache that grows."""

    def forward(self, heard: Tensor, tokens: Tensor, cache: EncoderDecoderCache) -> dict:
        logits = self.net(encoder_outputs=(heard,), decoder_input_ids=tokens, cache=cache).logits
        grown = EncoderDecoderCache(cache.self_attention_cache, DynamicCache())
        return {"logits": logits[0, -1], "cache": grown}


def export(net: WhisperForConditionalGeneration, features: Tensor, tokens: Tensor, path: Path):
    with torch.no_grad():
        heard = net.model.encoder(features).last_hidden_state
        cache = Start(net)(heard, tokens)["cache"]
    length = {1: Dim("length", min=2, max=MOST_TOKENS)}
    trainmod.export(
        {"forward": Loss(net), "encode": net.model.encoder, "start": Start(net), "step": Step(net)},
        {
            "forward": (heard, tokens, tokens),
            "encode": (features,),
            "start": (heard, tokens),
            "step": (heard, tokens[:, :1], cache),
        },
        path,
        inference_methods=("encode", "start", "step"),
        dynamic_shapes={
            "forward": (None, length, length),
            "step": (None, None, {2: Dim("past", min=1, max=MOST_TOKENS)}),
        },
    )


def decode(module: trainmod.TrainingModule, heard: np.ndarray, prompt: list[int], config) -> list:
    """The likeliest tokens after `prompt`, less those that Whisper's settings rule out."""
    names = [spec.name for spec in module.signature("start").outputs[1:]]
    logits, *arrays = module.predict("start", (heard, [prompt]))
    cache = dict(zip(names, arrays, strict=True))
    logits[config.begin_suppress_tokens] = -np.inf
    grown, tokens = [spec.name for spec in module.signature("step").outputs[1:]], []
    while len(prompt) + len(tokens) < MOST_TOKENS:
        logits[config.suppress_tokens] = -np.inf
        if (token := int(logits.argmax())) == config.eos_token_id:
            break
        tokens.append(token)
        logits, *arrays = module.predict("step", {"tokens": [[token]]} | cache)
        cache |= zip(grown, arrays, strict=True)
    return tokens


def read_clip(path: Path, rate: int) -> np.ndarray:
    try:
        with wave.open(str(path)) as clip:
            if (clip.getsampwidth(), clip.getframerate()) != (2, rate):
                raise wave.Error(f"it is not 16 bits at {rate} Hz")
            samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
            return samples.reshape(-1, clip.getnchannels()).mean(1) / 2**15
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"{path} cannot be read: {error}. Convert it: ffmpeg -i FILE -ar {rate} clip.wav")


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("clip", type=Path, help="a 16-bit WAV file at 16 kHz, of up to 30 seconds")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--text", help="what the clip says")
    parser.add_argument("--steps", type=positive, default=20)
    options = parser.parse_args()

    processor = WhisperProcessor.from_pretrained(options.model)
    tokenizer, rate = processor.tokenizer, processor.feature_extractor.sampling_rate
    clip = read_clip(options.clip, rate)
    features = processor(clip, sampling_rate=rate, return_tensors="pt").input_features
    tokenizer.set_prefix_tokens(language=options.language, task="transcribe")
    prompt = tokenizer.prefix_tokens
    net = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    net.requires_grad_(False).model.decoder.layers[-1].requires_grad_()

    with temporary_artifact(options.backend) as path:
        export(net, features, torch.tensor([prompt]), path)
        with trainmod.load(path) as module:
            start = time.perf_counter()
            (heard,) = module.predict("encode", (features,))
            encoded = time.perf_counter()
            tokens = decode(module, heard, prompt, net.generation_config)
            print(f"heard: {tokenizer.decode(tokens).strip()}")
            print(f"encoder, once: {encoded - start:.2f} s")
            print(f"decoder, {len(tokens)} tokens: {time.perf_counter() - encoded:.2f} s")
            if options.text is None:
                return
            said = np.array([tokenizer(f" {options.text}").input_ids[:MOST_TOKENS]])
            labels = said[:, 1:].copy()
            labels[:, : len(prompt) - 1] = -100
            optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=1e-3)
            batches = [(heard, said[:, :-1], labels)] * options.steps
            trainmod.Trainer(module, optimizer, max_grad_norm=1.0).fit(batches)
            tokens = decode(module, heard, prompt, net.generation_config)
            print(f"tuned: {tokenizer.decode(tokens).strip()}")


if __name__ == "__main__":
    main()
