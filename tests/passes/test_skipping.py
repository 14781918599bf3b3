"""Padding and ignored tokens cost no products, and every gradient is still PyTorch's."""

import math

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import autograd, export, wrong_gradients
from tests.passes import token_models as models
from tests.passes.token_models import WORDS, Transformer, batches, tokens
from tests.support import SUFFIXES
from trainmod import compiler
from trainmod.backends.table import backend_named
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.prefix import PREFIX, at_most
from trainmod.passes import skipping

thorough = pytest.mark.thorough


@pytest.fixture
def at_any_size(monkeypatch):
    """These models are too small for it to pay."""
    monkeypatch.setattr(skipping, "_pays", lambda *_: True)


def compiled(model, batch, backend="onnxruntime", max_memory=None, **options):
    traced = TorchFrontEnd(model, example_inputs=batch, **options).trace()
    return compiler.compile_program(traced, backend_named(backend), max_memory)


def loaded(program, backend, folder):
    backend_named(backend).write(program, folder / f"model{SUFFIXES[backend]}")
    return trainmod.load(folder / f"model{SUFFIXES[backend]}", threads=1, seed=0)


def work(program, batch):
    """The multiply-adds of a step's linear layers."""
    method = program.methods["forward"]
    feeds = {x["name"]: y.numpy() for x, y in zip(method.inputs, batch, strict=True)}
    sizes = {name: feeds[x].shape[axis] for name, (x, axis) in method.symbol_sources().items()}
    prefixes = [x for x in method.training if x.op is PREFIX]
    for value, array in zip(prefixes, evaluate(prefixes, feeds, sizes), strict=True):
        sizes[value["length"].name] = len(array)
    products = [x for x in method.training if x.op is prims.MATMUL and x.rank == 2]
    counts = (math.prod(x.inputs[0].shape) * x.shape[1] for x in products)
    return sum(dims.substitute(count, sizes) for count in counts)


def assert_agrees(module, model, batch):
    outputs, gradients = autograd(model, batch, torch.float64)
    if np.isfinite(outputs[0]):
        assert not wrong_gradients(module, model, batch)
    else:  # a mean over no tokens
        assert np.isnan(module.execute_forward_backward("forward", batch)[0])
        for name, ours in module.named_gradients().items():
            if np.isfinite(gradients[name]).all():
                np.testing.assert_allclose(ours, gradients[name], atol=1e-6)
    for ours, theirs in zip(module.evaluate("forward", batch), outputs, strict=False):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=2e-4)


def case(name, most, loss, marks=thorough, backend="onnxruntime", **options):
    """`most` is the part of the work that may be left, with 9 tokens of 24."""
    return pytest.param(loss, options, most, backend, id=name, marks=marks)


CASES = [
    case("tied head", 0.45, tokens(), marks=(), tied=True),
    case("first token", 0.4, models.first_token, backend="executorch", causal=False),
    case("sum", 0.45, tokens(reduction="sum"), attention="filled"),
    case("class weights", 0.45, tokens(weight=torch.linspace(1, 2, WORDS)), attention="added"),
    case("label smoothing", 0.45, tokens(label_smoothing=0.1), backend="executorch", causal=False),
    case("shifted logits", 0.45, models.shifted, backend="executorch", attention="cosine"),
    case("classes second", 0.45, models.classes_second),
    case("loss times mask", 0.45, models.times_mask),
    case("logits returned", 0.65, models.with_logits),
    case("penalty on every row", 0.95, models.with_penalty),
    case("mask that hides nothing", 0.75, tokens(), attention="weak"),
    case("no mask", 0.75, tokens(), attention="unmasked"),
    case("final token", 0.45, models.final_token),
    case("mean of tokens", 0.45, models.mean_of_tokens, causal=False),
    case("last unpadded token", 0.4, models.last_unpadded, backend="executorch"),
    case("gathered token", 0.4, models.gathered),
]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("loss", "options", "most", "backend"), CASES, indirect=["backend"])
def test_rows_that_do_not_matter_cost_nothing(loss, options, most, backend, tmp_path):
    torch.manual_seed(0)
    model, given = Transformer(loss, **options), batches()
    program = compiled(model, given["full"], backend)
    with loaded(program, backend, tmp_path) as module:
        for batch in given.values():
            assert_agrees(module, model, batch)
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))
    assert work(program, given["right"]) < most * 3 * 24 * weights


@thorough
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("loss", "backend"),
    [(models.shifted, "executorch"), (models.first_token, "onnxruntime")],
    indirect=["backend"],
)
def test_the_batch_may_have_any_shape(loss, backend, tmp_path):
    model, sizes = Transformer(loss), {0: Dim("rows", max=5), 1: Dim("length", min=2, max=12)}
    program = compiled(model, batches()["full"], backend, dynamic_shapes=(sizes,) * 3)
    with loaded(program, backend, tmp_path) as module:
        for shape in ((1, 2), (5, 12), (2, 7)):
            for name in ("right", "unrelated", "full"):
                assert_agrees(module, model, batches(*shape)[name])
    assert work(program, batches()["right"]) < 0.55 * work(program, batches()["full"])


class Text(nn.Module):
    def __init__(self, net, is_classifier):
        super().__init__()
        self.net, self.is_classifier = net.eval(), is_classifier

    def forward(self, ids, mask, labels):
        labels = labels[:, 0].clamp(0) % 2 if self.is_classifier else labels
        return self.net(
            input_ids=ids.masked_fill(mask == 0, 0), attention_mask=mask, labels=labels
        ).loss


SMALL = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SMALL | {"num_key_value_heads": 2, "use_cache": False}
GPT2 = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 2, "use_cache": False}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
LIBRARY = {
    "llama with adapters": lambda: peft.get_peft_model(
        hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
        peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False),
    ),
    "llama classifier": lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**LLAMA)),
    "eager gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2, attn_implementation="eager")),
    "bert tagger": lambda: hf.BertForTokenClassification(hf.BertConfig(**SMALL, num_labels=WORDS)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**T5, decoder_start_token_id=0, use_cache=False)
    ),
}


@thorough
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("name", LIBRARY)
def test_the_masks_of_transformers_are_understood(name, tmp_path):
    torch.manual_seed(0)
    model, given = Text(LIBRARY[name](), "classifier" in name), batches()
    program = compiled(model, given["right"])
    with loaded(program, "onnxruntime", tmp_path) as module:
        for kind in ("right", "full", "prompt"):
            assert_agrees(module, model, given[kind])
    assert work(program, given["right"]) < 0.65 * work(program, given["full"])


@thorough
@pytest.mark.usefixtures("at_any_size")
def test_a_prediction_needs_no_labels(backend, tmp_path):
    def loss(head, x, mask, labels):
        return tokens()(head, x, mask, labels), x[:, 0]

    model, (ids, mask, labels) = Transformer(loss), batches()["right"]
    with trainmod.load(export(model, (ids, mask, labels), tmp_path, backend)) as module:
        (first,) = module.predict("forward", {"ids": ids, "mask": mask})
    np.testing.assert_allclose(first, model(ids, mask, labels)[1].detach(), atol=1e-5)


@thorough
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("runtime", ["onnxruntime", "executorch"])
def test_a_standalone_step_skips_too(runtime, tmp_path):
    if runtime not in trainmod.available_backends():
        pytest.skip(f"the {runtime} backend is not installed")
    trainmod.export_standalone(
        Transformer(tokens()), batches()["right"], tmp_path / "app", backend=runtime
    )
    (train,) = (tmp_path / "app").glob("train.*")
    assert b"cumsum" in train.read_bytes().lower()


class Head(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(512, classes)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(x), labels)


@pytest.mark.parametrize(
    ("classes", "rows", "max_memory", "skips"),
    [
        (4096, 64, None, True),
        (4096, 64, 10**9, True),
        (4096, 2, None, False),
        (10, 4096, None, False),
    ],
)
def test_it_is_done_only_where_it_pays(classes, rows, max_memory, skips):
    batch = torch.zeros(rows, 512), torch.zeros(rows, dtype=torch.long)
    step = compiled(Head(classes), batch, max_memory=max_memory).methods["forward"].training
    assert [at_most(x.shape[0]) for x in step if x.op is PREFIX] == [rows] * skips


def softmax_entries(program, batch):
    method = program.methods["forward"]
    softmaxes = [x for x in method.training if x.op is prims.SOFTMAX]
    feeds = {x["name"]: y.numpy() for x, y in zip(method.inputs, batch, strict=True)}
    return sum(x.size for x in evaluate(softmaxes, feeds | program.state))


@thorough
@pytest.mark.once_a_lowering
@pytest.mark.usefixtures("at_any_size")
def test_attention_stops_at_the_longest_sequence_and_drops_the_same_weights(
    backend, tmp_path, monkeypatch
):
    model, given = Transformer(tokens(reduction="sum"), "dropout"), batches(3, 48)
    traced = TorchFrontEnd(model, example_inputs=given["full"]).trace()
    short = compiler.compile_program(traced, backend_named(backend))
    monkeypatch.setattr(compiler, "skip_unneeded", lambda program: program)
    whole = compiler.compile_program(traced, backend_named(backend))
    assert softmax_entries(short, given["right"]) == 2 * 3 * models.HEADS * 4 * 4
    (tmp_path / "whole").mkdir()
    with (
        loaded(short, backend, tmp_path) as ours,
        loaded(whole, backend, tmp_path / "whole") as other,
    ):
        for batch in given.values():
            losses = [x.execute_forward_backward("forward", batch)[0] for x in (ours, other)]
            np.testing.assert_allclose(*losses, rtol=1e-5)
            for name, gradient in other.named_gradients().items():
                np.testing.assert_allclose(ours.named_gradients()[name], gradient, atol=1e-4)


@thorough
@pytest.mark.once_a_lowering
@pytest.mark.usefixtures("at_any_size")
def test_long_causal_attention_skips_its_upper_part(backend, tmp_path):
    model, given = Transformer(tokens()), batches(2, 515)
    program = compiled(model, given["full"], backend)
    assert softmax_entries(program, given["full"]) < 0.63 * 2 * 2 * models.HEADS * 515**2
    with loaded(program, backend, tmp_path) as module:
        for name in ("full", "left", "unrelated"):
            assert_agrees(module, model, given[name])


@thorough
@pytest.mark.usefixtures("at_any_size")
def test_verification_pads_an_example_that_has_no_padding(tmp_path, monkeypatch):
    new_indices = skipping.indices_of

    def with_no_zeros(*arguments):
        indices = new_indices(*arguments)
        return indices._replace(places_or_zero=indices.places + 1)

    monkeypatch.setattr(skipping, "indices_of", with_no_zeros)
    with pytest.raises(trainmod.ExportError, match="masks and integer inputs have other values"):
        export(Transformer(tokens()), batches()["full"], tmp_path)
