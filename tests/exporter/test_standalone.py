"""`export_standalone` with each optimizer and option, beside the Python loop."""

import functools
import json
import re
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.conformance.app import App
from tests.conformance.checks import assert_close, contents, refused, run_python, state
from tests.support import SUFFIXES
from trainmod import ExportError, InputError, optim
from trainmod.standalone.graphs import update

pytestmark = [pytest.mark.once_a_lowering, pytest.mark.thorough]

SCHEDULE = optim.cosine_schedule(0.02, 110, warmup_steps=5)


class Net(nn.Module):
    """It has a weight that is updated alone, small ones that are joined, and an empty one."""

    def __init__(self, activation=torch.tanh, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(6, 130).requires_grad_(False)
        self.wide = nn.Linear(130, 127)
        self.head = nn.Linear(127, 3)
        self.unused = nn.Parameter(torch.zeros(5))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.activation, self.scale = activation, scale

    def forward(self, x, label):
        logits = self.head(self.activation(self.wide(self.frozen(x).tanh())))
        return self.scale * F.cross_entropy(logits, label), logits


def batch(step, rows=8):
    generator = np.random.default_rng(step)
    return generator.standard_normal((rows, 6), np.float32), generator.integers(3, size=rows)


def tensors(arrays):
    return tuple(map(torch.from_numpy, arrays))


def grouped(kind, first, second, **defaults):
    def build(weights):
        wide = {name: w for name, w in weights.items() if name.startswith("wide")}
        rest = {name: w for name, w in weights.items() if name not in wide}
        return kind([{"params": rest, **first}, {"params": wide, **second}], **defaults)

    return build


def only_the_head(weights):
    return optim.AdamW({name: w for name, w in weights.items() if name.startswith("head")})


class Preset(optim.AdamW):
    def __init__(self, weights):
        super().__init__(weights, betas=(0.8, 0.95))


OPTIMIZERS = {
    "sgd": (optim.SGD, None),
    "nesterov": (functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1), 0.5),
    "adam": (functools.partial(optim.Adam, weight_decay=0.1, amsgrad=True, eps=1e-4), None),
    "no momentum": (functools.partial(optim.Adam, betas=(0.0, 0.99999), eps=1e-13), None),
    "sgd groups": (grouped(optim.SGD, {"momentum": 0.5}, {"lr": 0.03, "weight_decay": 0.2}), None),
    "adamw groups": (
        grouped(optim.AdamW, {"weight_decay": 0}, {"lr": 1e-3, "amsgrad": True}, weight_decay=0.5),
        0.3,
    ),
    "some weights": (only_the_head, 0.2),
    "a subclass, and a limit never reached": (Preset, 1e4),
}


def assert_follows_python(model, batches, folder, backend, *, build=optim.AdamW, **options):
    """Train a standalone and an ordinary export alike, and compare losses and the last state."""
    max_norm, seed = options.pop("max_grad_norm", None), options.pop("seed", 0)
    example, path = tensors(batches[0]), folder / f"model{SUFFIXES[backend]}"
    trainmod.export(model, example, path, verify=False, **options)
    own = {"backend": backend, "optimizer": build, "max_grad_norm": max_norm, "seed": seed}
    app = App(trainmod.export_standalone(model, example, folder / "app", **own, **options))
    with trainmod.load(path, seed=seed, threads=1) as module:
        optimizer = build(module.named_parameters())
        names = [name for group in optimizer.state_dict()["groups"] for name in group["params"]]
        for step, inputs in enumerate(batches):
            optimizer.lr = SCHEDULE(step + 1)
            loss = module.execute_forward_backward("forward", inputs)[0]
            gradients = {name: module.named_gradients()[name] for name in names}
            if max_norm is not None:
                optim.clip_grad_norm(gradients, max_norm)
            optimizer.step(gradients)
            ours, *_ = app.train(inputs, optimizer.lr).values()
            assert ours == pytest.approx(loss, rel=1e-3)
        wanted = state(module), optimizer.state_dict()
        file = trainmod.state_to_checkpoint(app.folder, app.state, folder / "checkpoint")
        trainmod.load_checkpoint(file, module, optimizer)
        assert optimizer.state_dict()["step"] == len(batches)
        assert_close(*(filled(x) for x in (state(module), wanted[0])), tolerance=2e-3)
        for name, slots in optimizer.state_dict()["state"].items():
            assert_close(filled(slots), filled(wanted[1]["state"][name]), tolerance=5e-3)
    return app


def filled(arrays):
    return {name: array for name, array in arrays.items() if array.size}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_hundred_steps_follow_the_python_loop(backend, tmp_path, name):
    build, max_norm = OPTIMIZERS[name]
    batches = [*map(batch, range(100))]
    app = assert_follows_python(
        Net(), batches, tmp_path, backend, build=build, max_grad_norm=max_norm
    )
    assert not app.tensors(["unused"])["unused"].any()


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_gradient_whose_square_overflows_is_still_finite(backend, tmp_path, max_norm):
    model, example = Net(scale=1e25), tensors(batch(0))
    options = {"backend": backend, "max_grad_norm": max_norm}
    app = App(trainmod.export_standalone(model, example, tmp_path / "app", **options))
    before = app.tensors(["head.bias"])["head.bias"]
    app.train(batch(0), 0.1)
    # Unclipped, the second moment is infinite, which leaves only the weight decay.
    moved = abs(app.tensors(["head.bias"])["head.bias"] - 0.999 * before)
    np.testing.assert_allclose(moved, 0.1 if max_norm else 0, atol=1e-5)
    assert app.state[app.listing["state"]["step"]["offset"]] == 1


def test_moments_that_only_decay_never_turn_denormal(backend, tmp_path):
    build = functools.partial(optim.Adam, betas=(0.6, 0.6))
    model, example = Net(), tensors(batch(0))
    app = App(
        trainmod.export_standalone(
            model, example, tmp_path / "app", backend=backend, optimizer=build
        )
    )
    app.train(batch(0), 0.01)
    for _ in range(200):
        app.train((batch(0)[0], np.r_[0, [-100] * 7]), 0)
        app.state[app.listing["state"]["tensors"]["head.weight"]["offset"] :][: 3 * 127] = 0
    assert abs(app.state[app.state != 0]).min() >= np.finfo(np.float32).tiny


class Counters(nn.Module):
    """Buffers of every integer type, which pass the limits of float32's digits and of their own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        for kind in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            limits = torch.iinfo(kind)
            values = torch.tensor([limits.min, limits.max - 1, limits.max // 3, 0], dtype=kind)
            self.register_buffer(str(kind)[6:], values)
        self.register_buffer("seen", torch.tensor([True, False]))
        self.register_buffer("steps", torch.tensor([2**24 - 2, -(2**24) - 2]))

    def forward(self, x):
        for name, buffer in self.named_buffers():
            buffer.logical_not_() if name == "seen" else buffer.add_(1)
        return (F.dropout(x, 0.5) * self.weight).square().mean()


def test_integer_buffers_are_exact_and_the_seed_counts(backend, tmp_path):
    batches = [(np.ones((40, 2), np.float32),)] * 5
    app = assert_follows_python(Counters(), batches, tmp_path, backend, seed=2**50 + 3)
    assert list(app.listing["models"]) == ["train", "evaluate"]


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)

    def forward(self, x, h):
        h = self.head(x.reshape(-1, 2)).tanh() + h
        return {"loss": h.square().mean(), "h": h}


def test_relations_between_sizes_are_checked(backend, tmp_path):
    rows = Dim("rows", min=2, max=8)
    batches = [(np.ones(2 * n, np.float32), np.ones((n, 1), np.float32)) for n in (3, 2, 8)]
    shapes = {"x": {0: 2 * rows}, "h": {0: rows}}
    app = assert_follows_python(Pairs(), batches, tmp_path, backend, dynamic_shapes=shapes)
    assert list(app.run("predict", *batches[0], app.state)) == ["h_out"]
    for length, count in [(2, 3), (7, 3), (8, 3), (2, 1), (18, 9)]:
        with pytest.raises(Exception, match=r"(?i)fail|invalid"):
            app.run("predict", np.ones(length, "f"), np.ones((count, 1), "f"), app.state)


class Encoder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.frozen, self.wide = net.frozen, net.wide

    def forward(self, x):
        return self.wide(self.frozen(x).tanh())


def test_an_inference_method_gets_a_model_of_its_own(backend, tmp_path):
    net, (x, label) = Net(), tensors(batch(0))
    methods, examples = (
        {"fit": net, "encode": Encoder(net)},
        {"fit": (x, label), "encode": (x[:2],)},
    )
    folder = trainmod.export_standalone(
        methods, examples, tmp_path / "app", backend=backend, inference_methods=["encode"]
    )
    app = App(folder)
    app.train(batch(0), 0.1)
    weights = app.tensors(["wide.weight", "wide.bias"])
    net.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()}, strict=False)
    (encoded,) = app.run("predict_encode", x[:2].numpy(), app.state).values()
    np.testing.assert_allclose(encoded, methods["encode"](x[:2]).detach(), atol=1e-4)


def test_frozen_weights_are_stored_once(backend, tmp_path):
    model = Net()
    model.wide.requires_grad_(False)
    model.frozen.requires_grad_()  # so that the backward pass reads `wide` too
    folder = trainmod.export_standalone(model, tensors(batch(0)), tmp_path / "a", backend=backend)
    row = model.wide.weight[5].numpy().tobytes()
    counts = {name: data.count(row) for name, data in contents(folder).items() if row in data}
    assert counts == {App(folder).listing["weights"]: 1}


def test_a_state_fits_the_same_model_only(backend, tmp_path):
    def exported(model, rows=8, **options):
        folder, options = tmp_path / "app", {"backend": backend, "verify": False} | options
        return App(trainmod.export_standalone(model, tensors(batch(0, rows)), folder, **options))

    def fingerprint(*arguments, **options):
        return tuple(exported(*arguments, **options).listing["fingerprint"])

    started_elsewhere = Net()
    nn.init.zeros_(started_elsewhere.head.bias)
    own = fingerprint(Net())
    assert fingerprint(Net(), 1, backend="onnxruntime", max_grad_norm=1, optimizer=Preset) == own
    others = [Net(torch.relu), started_elsewhere]
    assert len({own, *map(fingerprint, others), fingerprint(Net(), optimizer=optim.Adam)}) == 4


def test_onnx_models_are_plain(tmp_path):
    """Standard operators, and no float64 or float16, for which the small builds lack kernels."""
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    model.extend([nn.Flatten(), nn.Dropout(), nn.Linear(36, 6)])
    net = Net()
    net.frozen = nn.Sequential(model, net.frozen)
    example = torch.randn(4, 1, 8, 8), torch.zeros(4, dtype=torch.long)
    shapes = [{0: Dim("batch", min=2)}] * 2
    options = {"max_grad_norm": 1, "dynamic_shapes": shapes}
    for file in trainmod.export_standalone(net, example, tmp_path / "app", **options).glob(
        "*.onnx"
    ):
        onnx.checker.check_model(file, full_check=True)
        proto = onnx.shape_inference.infer_shapes(onnx.load(file))
        graph = proto.graph
        assert (proto.ir_version, [(x.domain, x.version) for x in proto.opset_import]) == (
            10,
            [("", 20)],
        )
        assert not {x.name for x in graph.input} & {x.name for x in graph.initializer}
        kinds = {x.type.tensor_type.elem_type for x in graph.value_info}
        names = set(map(onnx.TensorProto.DataType.Name, kinds))
        assert names <= {"FLOAT", "INT64", "INT32", "BOOL"}


class Lookahead(optim.SGD):
    def step(self, gradients):
        super().step(gradients)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"optimizer": Lookahead}, ExportError, "Lookahead replaces 'step'"),
        ({"optimizer": optim.adam.LateDecayAdamW}, ExportError, "replaces"),
        ({"optimizer": torch.optim.AdamW}, InputError, "PyTorch's"),
        ({"optimizer": optim.SGD({"w": np.ones(1, "f")})}, InputError, "must be a function"),
        ({"optimizer": dict}, InputError, "returned a dict"),
        ({"optimizer": lambda _: optim.SGD({"w": np.ones(1, "f")})}, InputError, "'w' is not"),
        ({"optimizer": grouped(optim.SGD, {}, {"lr": SCHEDULE})}, ExportError, "group 1.*schedule"),
        ({"max_grad_norm": 0}, InputError, "max_grad_norm"),
        ({"max_grad_norm": np.ones(2)}, InputError, "max_grad_norm"),
        ({"seed": 0.5}, InputError, "seed"),
        ({"backend": "tflite"}, InputError, "no backend"),
        ({"output_names": ["loss", "trainmod_state"]}, ExportError, "trainmod_state"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, options, error, words):
    with refused(error, words):
        trainmod.export_standalone(Net(), tensors(batch(0)), tmp_path / "app", **options)
    assert not list(tmp_path.iterdir())


def test_two_methods_with_a_loss_are_refused(tmp_path):
    net, example = Net(), tensors(batch(0))
    with refused(ExportError, "one train model"):
        trainmod.export_standalone({"a": net, "b": net}, {"a": example, "b": example}, tmp_path)


def test_a_rate_that_no_group_follows_is_warned_of(tmp_path):
    build = grouped(optim.SGD, {"lr": 0.1}, {"lr": 0.2})
    with pytest.warns(UserWarning, match="trainmod_lr will do nothing") as caught:
        trainmod.export_standalone(Net(), tensors(batch(0)), tmp_path, optimizer=build)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("_one_minus_power", lambda beta, step: step * 0.0 + 1.0),
        ("_rounded", lambda x, floor: x * 1.2),
    ],
)
def test_verification_catches_a_wrong_update(tmp_path, monkeypatch, name, wrong):
    folder = trainmod.export_standalone(Net(), tensors(batch(0)), tmp_path / "app", verify=False)
    before = contents(tmp_path)
    monkeypatch.setattr(update, name, wrong)
    with refused(ExportError, "does not match the Python loop", "the update of"):
        trainmod.export_standalone(Net(), tensors(batch(0)), folder)
    assert contents(tmp_path) == before


def test_a_new_export_replaces_the_old_files_and_keeps_the_users(tmp_path):
    folder = tmp_path / "app"
    trainmod.export_standalone(Net(), tensors(batch(0)), folder, verify=False)
    (folder / "index.html").write_text("mine")
    trainmod.export_standalone(Counters(), (torch.ones(2),), folder, verify=False)
    expected = ["evaluate.onnx", "index.html", "state.bin", "train.onnx", "trainmod.json"]
    assert list(contents(folder)) == expected
    assert json.loads((folder / "trainmod.json").read_text())["weights"] is None
    with refused(trainmod.ArtifactError, "already holds other files"):
        trainmod.export_standalone(Counters(), (torch.ones(2),), tmp_path, verify=False)


class Masked(nn.Module):
    """It checks its batch, and its one inference output has a size that depends on values."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, x, label):
        torch._assert_async((x.abs() < 100).all(), "x must be scaled")
        logits = self.head(x)
        return F.cross_entropy(logits, label), logits[x[:, 0] > 0]


def test_a_models_own_checks_and_selected_outputs(backend, tmp_path):
    app = assert_follows_python(Masked(), [*map(batch, range(3))], tmp_path, backend)
    x, label = batch(7)
    (rows,) = app.run("predict", x, app.state).values()
    assert rows.shape == ((x[:, 0] > 0).sum(), 3)
    with pytest.raises(Exception, match="x must be scaled" if app.is_onnx else "(?i)fail"):
        app.train((x * 1000, label), 0.1)
    with pytest.raises(Exception, match="another model" if app.is_onnx else "(?i)fail"):
        app.run("predict", x, app.state * 0)


def adapted(width, depth):
    """A classifier with frozen layers between two that train."""
    net, layers = Net(), [nn.Linear(6, width)]
    for _ in range(depth):
        layers += [nn.Tanh(), nn.Linear(width, width).requires_grad_(False)]
    net.frozen, net.wide = nn.Sequential(*layers), nn.Linear(width, 127)
    return net


@pytest.mark.parametrize("quantize", ["int8", "int4", "int8-dynamic"])
def test_quantised_weights_are_stored_once_and_small(backend, tmp_path, quantize):
    # Rounded activations soon make two runs part, so that kind gets only the verified steps.
    batches = [*map(batch, range(1 if quantize == "int8-dynamic" else 10))]
    app = assert_follows_python(adapted(512, 2), batches, tmp_path, backend, quantize=quantize)
    sizes = {name: len(data) for name, data in contents(app.folder).items() if name != "state.bin"}
    assert sizes[app.listing["weights"]] < 2 * 512**2 * (0.7 if quantize == "int4" else 1.1)
    assert sum(sizes.values()) < 1.5 * 2 * 512**2


def least_memory(model, example, folder, backend):
    with pytest.raises(ExportError, match="max_memory") as caught:
        trainmod.export_standalone(model, tensors(example), folder, backend=backend, max_memory=1)
    return int(re.search(r"max_memory=(\d+)", str(caught.value))[1])


def test_a_planned_model_follows_the_python_loop(backend, tmp_path):
    model, batches = adapted(128, 8), [batch(step, rows=1024) for step in range(3)]
    least = least_memory(model, batches[0], tmp_path / "app", backend)
    app = assert_follows_python(model, batches, tmp_path, backend, max_memory=least)
    assert app.listing["max_memory"] == least and app.listing["session_options"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_least_max_memory_holds_with_the_listed_options(backend, tmp_path):
    model, example, folder = adapted(128, 16), batch(0, rows=6144), tmp_path / "app"
    least = least_memory(model, example, folder, backend)
    options = {"backend": backend, "max_memory": least, "verify": False}
    trainmod.export_standalone(model, tensors(example), folder, **options)
    np.savez(tmp_path / "batch.npz", *example)
    peak = int(run_python("-m", "tests.exporter.standalone_peak", folder, tmp_path / "batch.npz"))
    activations = 16 * 6144 * 128 * 4
    assert peak < min(least, 0.9 * activations)
