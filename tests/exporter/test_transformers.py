"""Transformers and PEFT models, as `from_pretrained` returns them."""

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from torch.export import Dim

import trainmod
from tests.exporter.agreement import assert_right, export

VOCABULARY = 50
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}
CAUSAL = SMALL | {"num_key_value_heads": 1}
BART = {"vocab_size": VOCABULARY, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BART |= {
    f"{part}_{k}": n
    for part in ("encoder", "decoder")
    for k, n in (("ffn_dim", 8), ("attention_heads", 2))
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}

MODELS = {
    "bert": (hf.AutoModelForSequenceClassification, hf.BertConfig(**SMALL, num_labels=3)),
    "llama": (hf.AutoModelForCausalLM, hf.LlamaConfig(**CAUSAL)),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(vocab_size=VOCABULARY, **T5, decoder_start_token_id=0),
    ),
    "bart": (hf.AutoModelForSeq2SeqLM, hf.BartConfig(**BART)),
}


def pretrained(name, folder):
    """In bfloat16 and eval mode, with its cache on."""
    torch.manual_seed(0)
    auto, config = MODELS[name]
    auto.from_config(config).to(torch.bfloat16).save_pretrained(folder / name)
    model = auto.from_pretrained(folder / name)
    assert model.dtype == torch.bfloat16
    return model


def batch(name, rows=3, length=7):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 + 1 :] = 0
    labels = torch.randint(3, (rows,)) if name == "bert" else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def dynamic_shapes(name):
    rows, length = Dim("rows", max=4), Dim("length", max=20)
    both = {0: rows, 1: length}
    return {
        "input_ids": both,
        "attention_mask": both,
        "labels": {0: rows} if name == "bert" else both,
    }


@pytest.mark.thorough
@pytest.mark.once_a_lowering
@pytest.mark.parametrize("name", MODELS)
def test_a_pretrained_model_trains_on_batches_of_any_shape(name, backend, tmp_path):
    model = pretrained(name, tmp_path)
    path = export(model, batch(name), tmp_path, backend, dynamic_shapes=dynamic_shapes(name))
    assert model.dtype == torch.bfloat16
    with trainmod.load(path) as module:
        assert [spec.name for spec in module.signature().outputs][:2] == ["loss", "logits"]
        for shape in ((3, 7), (1, 4), (4, 20)):
            assert_right(module, model, lambda shape=shape: batch(name, *shape))


@pytest.mark.parametrize("name", MODELS)
def test_training_mode_with_its_dropout_is_verified(name, tmp_path):
    model = pretrained(name, tmp_path).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    example = batch(name)
    with trainmod.load(export(model, example, tmp_path)) as module:
        expected = model.float().eval()(**example).loss.item()
        np.testing.assert_allclose(module.evaluate("forward", example)[0], expected, rtol=1e-4)


def test_only_the_adapters_of_a_peft_model_are_trained(backend, tmp_path):
    config = peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(pretrained("llama", tmp_path), config)
    with trainmod.load(export(model, batch("llama"), tmp_path, backend)) as module:
        assert all("lora_" in name for name in module.named_parameters())
        assert_right(module, model, lambda: batch("llama"))


def test_hidden_states_are_captured_without_labels(backend, tmp_path):
    model, example = pretrained("bert", tmp_path), batch("bert")
    layer = "bert.encoder.layer.0"
    with trainmod.load(export(model, example, tmp_path, backend, capture=(layer,))) as module:
        del example["labels"]
        expected = model.float()(**example, output_hidden_states=True).hidden_states[1]
        hidden = module.predict("forward", example)[layer]
        np.testing.assert_allclose(hidden, expected.detach(), atol=1e-4)
