"""Transformers' caches as the inputs and outputs of inference methods."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim, ShapesCollection

import trainmod
from tests.support import SUFFIXES

pytestmark = pytest.mark.thorough

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.3}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
IDS = torch.tensor([[5, 9, 21, 3, 40, 7, 7, 12, 30]])
TOKENS, PAST = Dim("tokens", max=4), Dim("past", max=12)


def language_model(config=None):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config or hf.LlamaConfig(**SMALL))
    model.requires_grad_(False).model.layers[0].self_attn.v_proj.requires_grad_()
    return model.eval()


def export(path, model, methods, examples, **options):
    return trainmod.export(
        {"forward": model} | methods,
        {"forward": {"input_ids": IDS, "labels": IDS}} | examples,
        path,
        inference_methods=tuple(methods),
        **options,
    )


def empty_cache(module, method):
    specs = module.signature(method).inputs
    caches = [spec for spec in specs if spec.name.endswith(("_key", "_value"))]
    return {s.name: np.zeros([size or 0 for size in s.shape], s.dtype) for s in caches}


def assert_decodes(module, model, cache, start=0, with_mask=False):
    """Pieces of IDS, each after the cache of those before, give the logits of all of it."""
    with torch.no_grad():
        expected = model(IDS).logits.numpy()
    for end in (start + 3, start + 4, start + 6):
        inputs = {"input_ids": IDS[:, start:end].numpy()}
        if with_mask:
            inputs["attention_mask"] = np.ones((1, end), np.int64)
        outputs = module.predict("decode", inputs | cache)
        np.testing.assert_allclose(outputs[0], expected[:, start:end], atol=1e-4)
        cache, start = {name: outputs[name] for name in cache}, end


def test_a_model_decodes_from_a_new_cache(backend, tmp_path):
    model, cache = language_model(), hf.DynamicCache()
    path = export(
        tmp_path / f"model{SUFFIXES[backend]}",
        model,
        {"decode": model},
        {"decode": {"input_ids": IDS[:, :3], "past_key_values": cache}},
        dynamic_shapes={"decode": {"input_ids": {1: TOKENS}}},
    )
    assert cache.get_seq_length() == 0
    with trainmod.load(path) as module:
        assert [spec.name for spec in module.signature("decode").outputs] == [
            "logits",
            "past_key_values_0_key",
            "past_key_values_0_value",
        ]
        module.named_parameters()["model.layers.0.self_attn.v_proj.weight"] *= 2
        model.model.layers[0].self_attn.v_proj.weight.data *= 2
        assert_decodes(module, model, empty_cache(module, "decode"))


def test_a_mask_spans_the_cache_and_a_window_slides_over_it(tmp_path):
    model = language_model(hf.MistralConfig(**SMALL, sliding_window=3))
    example = {"input_ids": IDS[:, :3], "attention_mask": torch.ones(1, 3, dtype=torch.long)}
    shapes = {"input_ids": {1: TOKENS}, "attention_mask": {1: Dim("total", max=16)}}
    path = export(
        tmp_path / "model.onnx",
        model,
        {"decode": model},
        {"decode": example | {"past_key_values": hf.DynamicCache(config=model.config)}},
        dynamic_shapes={"decode": shapes | {"past_key_values": {2: PAST}}},
    )
    with trainmod.load(path) as module:
        assert_decodes(module, model, empty_cache(module, "decode"), with_mask=True)


def test_a_collection_of_shapes_reaches_into_a_cache(tmp_path):
    model, ids, rows = language_model(), IDS.repeat(2, 1), Dim("rows", max=3)
    example = {"input_ids": ids[:, 2:5], "cache": model(ids[:, :2]).cache}
    shapes, (layer,) = ShapesCollection(), example["cache"].layers
    shapes[example["input_ids"]] = {0: rows, 1: TOKENS}
    shapes[layer.keys] = shapes[layer.values] = {0: rows, 2: Dim.DYNAMIC}
    methods, examples = {"decode": model}, {"decode": example}
    path = export(tmp_path / "m.onnx", model, methods, examples, dynamic_shapes={"decode": shapes})
    with trainmod.load(path) as module:
        cache = dict.fromkeys(empty_cache(module, "decode"), np.zeros((1, 2, 0, 4)))
        assert_decodes(module, model, cache)


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, cache=None):
        result = self.inner(input_ids, cache=cache)
        return result.logits, result.cache


def test_one_method_starts_a_cache_that_another_continues(tmp_path):
    model = language_model()
    step = Step(model)
    path = export(
        tmp_path / "model.onnx",
        model,
        {"prefill": step, "decode": step, "renamed": step},
        {
            "prefill": (IDS[:, :2],),
            "decode": (IDS[:, 2:5], step(IDS[:, :2])[1]),
            "renamed": (IDS[:, :2],),
        },
        dynamic_shapes={"decode": ({1: TOKENS}, [[{2: PAST}], [{2: PAST}]])},
        output_names={"renamed": ("logits", "present")},
    )
    with trainmod.load(path) as module:
        outputs = module.predict("prefill", (IDS[:, :2],))
        cache = {name: outputs[name] for name in ("cache_0_key", "cache_0_value")}
        assert_decodes(module, model, cache, start=2)
        renamed = module.predict("renamed", (IDS[:, :2],))
        np.testing.assert_array_equal(renamed["present_0_key"], cache["cache_0_key"])


@pytest.mark.parametrize("is_new", [True, False])
def test_an_encoder_decoder_cache(is_new, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model = hf.T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        whole = model(IDS, decoder_input_ids=IDS)
        first = model(IDS, decoder_input_ids=IDS[:, :1]).past_key_values
    cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache()) if is_new else first
    example = {"encoder_outputs": (whole.encoder_last_hidden_state,), "past_key_values": cache}
    path = export(
        tmp_path / "model.onnx",
        model,
        {"encode": model.encoder, "decode": model},
        {"encode": (IDS,), "decode": example | {"decoder_input_ids": IDS[:, :1]}},
    )
    with trainmod.load(path) as module:
        cache = empty_cache(module, "decode")
        if not is_new:
            crossed = first.cross_attention_cache.layers[0]
            cache["past_key_values_cross_0_key"] = crossed.keys
            cache["past_key_values_cross_0_value"] = crossed.values
        encoded = {"encoder_outputs_0": module.predict("encode", (IDS,))["last_hidden_state"]}
        for i in range(3):
            token = {"decoder_input_ids": IDS[:, i : i + 1]}
            outputs = module.predict("decode", encoded | token | cache)
            np.testing.assert_allclose(outputs["logits"][:, 0], whole.logits[:, i], atol=1e-4)
            cache = {name: outputs[name] for name in cache}


def test_a_cache_with_other_state_is_refused(tmp_path):
    model = language_model()
    example = {"input_ids": IDS, "past_key_values": hf.StaticCache(model.config, 16)}
    with pytest.raises(trainmod.ExportError, match=r"StaticCache.*Use a DynamicCache"):
        export(tmp_path / "model.onnx", model, {"decode": model}, {"decode": example})
