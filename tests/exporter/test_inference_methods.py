"""Methods with no loss, which predict with the weights that the others train."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import trainmod
from tests.conformance.checks import run_stock
from tests.onnxruntime.programs import training_api
from tests.support import SUFFIXES
from trainmod import cli, optim

WIDE = 256


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDE, WIDE).requires_grad_(False)
        self.encoder = nn.Sequential(nn.Linear(WIDE, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.head = nn.Linear(4, 3)

    def forward(self, x, label):
        return nn.functional.cross_entropy(self.head(self.encoder(self.base(x))), label)


class Wrapper(nn.Module):
    """It has the trained layers under other names, and its own `head` under theirs."""

    def __init__(self, model):
        super().__init__()
        self.first, self.second = model.base, model.encoder
        self.head = nn.Linear(4, 3)

    def forward(self, x, unused):
        return {"scores": self.head(self.second(self.first(x)))}


class Attend(nn.Module):
    """A decoder step with a cache of plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.project = model.head

    def forward(self, x, past):
        query = self.project(x)
        keys = torch.cat([past, query]) if len(past) else query
        return torch.softmax(query @ keys.T, -1) @ keys, keys, past.sum(0)


def methods():
    torch.manual_seed(0)
    model, x = Classifier(), torch.randn(5, WIDE)
    modules = {
        "submodule": model.encoder,
        "forward": model,
        "wrapper": Wrapper(model),
        "frozen": model.base,
        "weightless": nn.Softmax(-1),
        "attend": Attend(model),
    }
    examples = dict.fromkeys(modules, (x,)) | {
        "forward": (x, torch.tensor([0, 1, 2, 0, 1])),
        "wrapper": (x, torch.zeros(2)),
        "attend": (torch.randn(1, 4), torch.zeros(0, 3)),
    }
    return modules, examples


INFERENCE = ("submodule", "wrapper", "frozen", "weightless", "attend")


@pytest.fixture(scope="module")
def path(backend, tmp_path_factory):
    return trainmod.export(
        *methods(),
        tmp_path_factory.mktemp("inference") / f"model{SUFFIXES[backend]}",
        inference_methods=INFERENCE,
        dynamic_shapes={
            "attend": {"past": {0: Dim("past", max=8)}},
            "submodule": ({0: Dim("rows", max=8)},),
        },
    )


def train(module, modules, examples):
    """Make steps, and give PyTorch's modules the weights and buffers that they led to."""
    batch = tuple(x.numpy() for x in examples["forward"])
    trainmod.Trainer(module, optim.AdamW(module.named_parameters(), lr=0.1)).fit([batch] * 3)
    state = module.named_parameters() | module.named_buffers()
    state = {name: torch.from_numpy(x.copy()) for name, x in state.items()}
    modules["forward"].load_state_dict(state, strict=False)


def assert_predicts(outputs, model, inputs):
    with torch.no_grad():
        expected = model.eval()(*inputs)
    expected = expected.values() if isinstance(expected, dict) else expected
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_they_follow_training_through_saves_and_checkpoints(path, backend, tmp_path):
    modules, examples = methods()
    with trainmod.load(path) as module, trainmod.load(path) as resumed:
        module.predict("submodule", examples["submodule"])
        train(module, modules, examples)
        trainmod.save_checkpoint(tmp_path / "checkpoint", module)
        trainmod.load_checkpoint(tmp_path / "checkpoint", resumed)
        with trainmod.load(module.save(tmp_path / path.name)) as saved:
            for name in INFERENCE:
                for each in (module, resumed, saved):
                    outputs = each.predict(name, examples[name])
                    assert_predicts(outputs, modules[name], examples[name])
        suffix = SUFFIXES[backend] or ".onnx"
        alone = module.export_inference(tmp_path / f"alone{suffix}", method_name="wrapper")
    outputs = run_stock(alone, {"x": examples["wrapper"][0].numpy()})
    assert_predicts(outputs, modules["wrapper"], examples["wrapper"])


def test_a_cache_grows_from_nothing(path):
    modules, _ = methods()
    past = np.zeros((0, 3), np.float32)
    with trainmod.load(path) as module:
        for x in torch.randn(4, 1, 4):
            outputs = module.predict("attend", (x, past))
            assert_predicts(outputs, modules["attend"], (x, torch.from_numpy(past)))
            past = outputs[1]
        assert module.predict("submodule", (torch.zeros(0, WIDE),))[0].shape == (0, 4)


def test_frozen_weights_are_stored_once(path):
    files = list(path.iterdir()) if path.is_dir() else [path]
    assert sum(file.stat().st_size for file in files) < 1.5 * 4 * WIDE * WIDE


def test_only_predict_takes_them(path, capsys):
    x = np.zeros((5, WIDE), np.float32)
    with trainmod.load(path) as module:
        assert module.method_names == ("forward",)
        signature = module.signature("wrapper")
        assert ([spec.name for spec in signature.outputs], signature.fqns) == (["scores"], ())
        module.predict("wrapper", {"x": x})
        for call in (module.execute_forward_backward, module.evaluate):
            with pytest.raises(trainmod.InputError, match=r"inference method.*predict"):
                call("frozen", (x,))
        for call in (module.named_parameters, module.named_gradients, module.named_buffers):
            with pytest.raises(trainmod.InputError, match=r"inference method.*predict"):
                call("frozen")
    assert cli.main(["inspect", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["methods"].keys() == {"forward", *INFERENCE}


@pytest.mark.parametrize("backend", ["onnxruntime-training"], indirect=True)
def test_onnx_runtimes_own_module_trains_the_folder(path):
    api = training_api()
    state = api.CheckpointState.load_checkpoint(path / "checkpoint")
    module = api.Module(path / "training_model.onnx", state, path / "eval_model.onnx")
    optimizer = api.Optimizer(path / "optimizer_model.onnx", module)
    batch = [x.numpy() for x in methods()[1]["forward"]]
    losses = []
    for _ in range(20):
        losses.append(module(*batch))
        optimizer.step()
        module.lazy_reset_grad()
    assert losses[-1] < losses[0]


@pytest.mark.thorough
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_copy_shares_by_name_unless_it_is_frozen(is_frozen, tmp_path):
    modules, examples = methods()
    modules = {"forward": modules["forward"], "copy": copy.deepcopy(modules["forward"])}
    if is_frozen:
        modules["copy"].requires_grad_(False)
    batch = examples["forward"]
    examples = dict.fromkeys(modules, batch)
    path = trainmod.export(modules, examples, tmp_path / "m.onnx", inference_methods={"copy"})
    with trainmod.load(path) as module:
        train(module, modules, examples)
        followed = modules["copy" if is_frozen else "forward"]
        assert_predicts(module.predict("copy", batch), followed, batch)


class Masked(Attend):
    def forward(self, x, keys, values, mask):
        query = self.project(x)
        keys, values = torch.cat([keys, query]), torch.cat([values, -query])
        return (torch.softmax(query @ keys.T, -1) * mask) @ values


PAST, NEW = Dim("past", max=8), Dim("new", max=4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("past", "shapes"),
    [
        (0, (None, {0: PAST}, {0: PAST}, {0: PAST + 1})),
        (0, ({0: NEW}, {0: PAST}, {0: PAST}, {0: Dim("total", max=12)})),
        (3, ({0: NEW}, {0: PAST}, {0: PAST}, {0: Dim("total", max=12)})),
    ],
)
def test_sizes_that_are_tied_to_an_empty_one(past, shapes, tmp_path):
    def inputs(past):
        return torch.randn(1, 4), torch.randn(past, 3), torch.randn(past, 3), torch.rand(past + 1)

    modules, examples = methods()
    step = Masked(modules["forward"])
    path = trainmod.export(
        {"forward": modules["forward"], "step": step},
        {"forward": examples["forward"], "step": inputs(past)},
        tmp_path / "m.onnx",
        inference_methods=("step",),
        dynamic_shapes={"step": shapes},
    )
    with trainmod.load(path) as module:
        for batch in map(inputs, (0, 1, 5)):
            assert_predicts(module.predict("step", batch), step, batch)


class Odd(Attend):
    def forward(self, x):
        dropped = nn.functional.dropout(x, 0.5, training=True)
        return x, x[:, :0], x.sum(), x.softmax(1).cumsum(1), self.project(x), dropped


class NoInputs(Attend):
    def forward(self):
        return self.project.weight


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_any_dimension_may_be_empty(backend, tmp_path):
    modules, examples = methods()
    odd, model = Odd(modules["forward"]), modules["forward"].eval()
    path = trainmod.export(
        {"forward": model, "odd": odd, "no_inputs": NoInputs(model)},
        {"forward": examples["forward"], "odd": (torch.randn(2, 3, 4),), "no_inputs": ()},
        tmp_path / f"model{SUFFIXES[backend]}",
        inference_methods=("odd", "no_inputs"),
        dynamic_shapes={"odd": ({0: NEW, 1: PAST},)},
    )
    with trainmod.load(path) as module:
        assert_predicts(module.predict("no_inputs", ()), NoInputs(model), ())
        for x in (torch.zeros(0, 0, 4), torch.zeros(2, 0, 4), torch.zeros(0, 2, 4)):
            assert_predicts(module.predict("odd", (x,)), odd, (x,))


class Branching(Attend):
    def forward(self, x, past):
        return self.project(x) + (past.sum(0) if len(past) else 1)


class Stateful(Attend):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, past):
        return self.total.add_(self.project(x)[0]) + past.sum(0)


@pytest.mark.parametrize(
    ("kind", "names", "message"),
    [
        (Attend, ("decode",), r"names 'decode', but the methods are"),
        (Attend, "attend", "must be a tuple of names"),
        (Attend, ("attend", "forward"), "nothing to train"),
        pytest.param(Branching, ["attend"], r"Dim\('past', min=1\)", marks=pytest.mark.thorough),
        (Stateful, ["attend"], "'total'.*take it as an input"),
    ],
)
def test_refusals(kind, names, message, tmp_path):
    modules, examples = methods()
    with pytest.raises(trainmod.ExportError, match=message):
        trainmod.export(
            {"forward": modules["forward"], "attend": kind(modules["forward"])},
            {"forward": examples["forward"], "attend": (torch.ones(1, 4), torch.ones(2, 3))},
            tmp_path / "m.onnx",
            inference_methods=names,
            dynamic_shapes={"attend": {"past": {0: Dim("past", max=8)}}},
        )
