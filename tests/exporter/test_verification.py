"""Verification finds faults planted in the tracer, and leaves the model as it found it."""

import ast
import collections
import contextlib
import copy
import dataclasses
import pathlib
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import trainmod
from tests.exporter.agreement import export
from trainmod.frontends.torch import front_end, verification
from trainmod.frontends.torch.operators import randomness
from trainmod.frontends.torch.verification.oracle import eagerly
from trainmod.frontends.torch.verification.tolerance import Quantity
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value

aten = torch.ops.aten
X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{0: Dim("rows", max=9)}]


class Net(nn.Module):
    """`function(model, h)` between two layers."""

    def __init__(self, function=lambda model, h: h, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.function = nn.Linear(4, 6), nn.Linear(6, 2), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        y = self.last(self.function(self, self.first(x)).tanh())
        return y.square().mean(), y


def refusal(model, folder, example=X, **options):
    with pytest.raises(trainmod.ExportError) as caught:
        export(model, (example,), folder, **options)
    assert not list(folder.iterdir())
    return str(caught.value)


def test_verification_imports_nothing_that_makes_the_artifact():
    allowed = ("trainmod.frontends.torch.verification", "trainmod.frontends.torch.snapshot")
    allowed += ("trainmod.frontends.torch.process", "trainmod.frontends.torch.compat")
    for file in pathlib.Path(verification.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    assert "trainmod.frontends" not in name or name.startswith(allowed), file


def plant(monkeypatch, fault):
    """Let `fault` change each traced step before it is compiled."""
    original = front_end._with_state

    def faulty(traced, *rest):
        if traced.gradients:
            fault(traced)
        return original(traced, *rest)

    monkeypatch.setattr(front_end, "_with_state", faulty)


def drop_a_gradient(traced):
    traced.gradients["first.bias"] = ops.full((6,), 0.0)


def lose_an_update(traced):
    name = "norm.running_var"
    traced.updates[name] = Value(prims.STATE, name=name, shape=(6,), dtype=FLOAT)


def misstate_an_update(traced):
    traced.updates["norm.running_mean"] = traced.updates["norm.running_mean"] * 1.01


def misstate_an_output(traced):
    name, value = traced.outputs[1]
    traced.outputs[1] = name, -value


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (drop_a_gradient, "the gradient of 'first.bias' is off"),
        (lose_an_update, "buffer 'norm.running_var' is off"),
        (misstate_an_update, "buffer 'norm.running_mean' is off"),
        (misstate_an_output, "output 'output_1' is off"),
    ],
)
def test_a_fault_in_the_trace_is_found(fault, words, monkeypatch, tmp_path):
    plant(monkeypatch, fault)
    model = Net(lambda m, h: m.norm(h.sin()), norm=nn.BatchNorm1d(6))
    assert words in refusal(model, tmp_path)


def unscaled(right, source, x, p, train):
    mask = right(source, x, p, train)[1]
    return x * mask, mask


WRONG_DRAWS = {
    "dropout's scale": (aten.native_dropout.default, lambda h: F.dropout(h, 0.1), unscaled),
    "dropout's rate": (
        aten.native_dropout.default,
        lambda h: F.dropout(h, 0.1),
        lambda right, source, x, p, train: (lambda m: (x * m / (1 - p), m))(
            right(source, x, 2 * p, train)[1]
        ),
    ),
    "a normal's spread": (
        aten.randn_like.default,
        lambda h: h + torch.randn_like(h),
        lambda right, *args, **kwargs: right(*args, **kwargs) * 1.5,
    ),
    "a rate for a scale": (
        aten.exponential_.default,
        lambda h: h + torch.empty_like(h).exponential_(1.5),
        lambda right, source, x, rate: right(source, x, 1 / rate),
    ),
    "probabilities the wrong way": (
        aten.bernoulli.default,
        lambda h: h * torch.bernoulli((3 * h).sigmoid().detach()),
        lambda right, source, p: right(source, 1 - p),
    ),
    "no shuffle": (
        aten.randperm.default,
        lambda h: h[:, torch.randperm(6)],
        lambda right, *args, **kwargs: right(*args, **kwargs).sort().values,
    ),
}


@pytest.mark.parametrize("name", WRONG_DRAWS)
def test_a_wrong_draw_is_found(name, monkeypatch, tmp_path):
    operator, function, wrong = WRONG_DRAWS[name]
    model, right = Net(lambda _, h: function(h)), randomness.DRAWS[operator]
    export(model, (X,), tmp_path).unlink()
    monkeypatch.setitem(randomness.DRAWS, operator, lambda *a, **k: wrong(right, *a, **k))
    words = "is off by" if name == "dropout's scale" else "another distribution"
    assert words in refusal(model, tmp_path)


@pytest.mark.parametrize("repeats", [True, False])
def test_a_mask_is_repeated_only_where_pytorch_repeats_it(repeats, monkeypatch, tmp_path):
    def twice(h):
        return F.dropout(F.dropout(h, 0.3).sin() + 1, 0.3)

    model = Net(lambda _, h: twice(h) if repeats else checkpoint(twice, h, use_reentrant=False))
    export(model, (X,), tmp_path).unlink()
    keys = iter([7] * 99 if repeats else range(99))
    monkeypatch.setattr(randomness, "next_key", lambda: next(keys))
    assert "does not match" in refusal(model, tmp_path)


def many_draws(model, h):
    h = F.dropout(h, 0.2) + F.dropout(h, 0.0) + F.dropout(h, 1.0) + F.alpha_dropout(h, 0.2, True)
    torch.rand_like(h)
    h = F.rrelu(h, training=model.training) + torch.normal(h.detach(), 0.1)
    h = h + torch.native_dropout(h, 0.3, True)[0] + torch.rand(()) + F.gumbel_softmax(h)
    h = h[torch.randperm(h.shape[0])] + torch.randint(3, h.shape)
    h = h.gather(1, torch.multinomial(h.detach().softmax(1), 6, True))
    noise = torch.zeros_like(h)
    noise[:, :2].uniform_(-1, 2)
    steps = model.rnn((h + noise)[:, None].expand(-1, 3, -1))[0]
    return model.attention(steps, steps, steps, need_weights=False)[0].mean(1)


def test_draws_of_every_kind_are_replayed_in_their_places(tmp_path):
    rnn = nn.LSTM(6, 6, 2, dropout=0.3, batch_first=True)
    attention = nn.MultiheadAttention(6, 2, dropout=0.2, batch_first=True)
    model = Net(many_draws, rnn=rnn, attention=attention)
    assert export(model, (X,), tmp_path).exists()


@contextlib.contextmanager
def swapped(monkeypatch, change):
    """Verify against a model that `change` has altered since it was traced."""

    original = verification.verify

    def verify(module, manifest, subjects):
        subject = subjects["forward"]
        model = copy.deepcopy(subject.model)
        change(model)
        subjects = {"forward": dataclasses.replace(subject, model=model)}
        original(module, manifest, subjects)

    monkeypatch.setattr(verification, "verify", verify)
    yield


def runs(function):
    return lambda model: setattr(model, "function", function)


def steeper(h):
    """The same values, with a gradient that is greater by a hundredth."""
    return h + (h - h.detach()) / 100


def warms_up(model, h):
    model.steps = getattr(model, "steps", 0) + 1
    return steeper(h) if model.steps > 2 else h


def remembers_for_eval(model, h):
    if model.training:
        model.mean = h.detach().mean()
        return h
    return h - getattr(model, "mean", 0)


def caches_a_weight(model, h):
    bias = model.first.bias.detach()
    model.cache = getattr(model, "cache", bias.clone())
    return h + model.cache - bias


def clip(weight):
    weight.grad.clamp_(-1e-3, 1e-3)


def penalises_through_a_view(model):
    view = model.first.weight.t()
    model.function = lambda _, h: h + (view - view.detach()).sum()


def constrains(model, h):
    model.last.bias.data = model.last.bias.data + 1e-6
    return h


UNTRACED = {
    "a hook": lambda m: m.first.weight.register_hook(lambda g: g * 1.01),
    "a hook on .grad": lambda m: m.first.weight.register_post_accumulate_grad_hook(clip),
    "a stored view": penalises_through_a_view,
    "a later step": runs(warms_up),
    "eval after steps": runs(remembers_for_eval),
    "a stale weight": runs(caches_a_weight),
    "a write to a weight": runs(constrains),
    "a write to a buffer": runs(lambda m, h: h + 0 * m.count.add_(1)),
    "Python's numbers": runs(lambda _, h: h * random.random()),
    "other first weights": lambda m: m.first.weight.data.mul_(1.0001),
}


@pytest.mark.parametrize("name", UNTRACED)
def test_what_the_trace_missed_is_found(name, monkeypatch, tmp_path):
    with swapped(monkeypatch, UNTRACED[name]):
        assert "does not match PyTorch" in refusal(Net(count=nn.Buffer(torch.zeros(()))), tmp_path)


@pytest.mark.parametrize(
    ("example", "differs", "words"),
    [
        ((5, 3), lambda m, rows, length: rows == 1 < length, "'rows' is 1,"),
        ((5, 3), lambda m, rows, length: length == 1 < rows, "Dim('length', min=2)"),
        ((5, 3), lambda m, rows, length: length == rows == 1, "is 1 and 'length' is 1"),
        ((5, 3), lambda m, rows, length: rows == 1 and not m.training, "eval-mode"),
        ((5, 3), lambda m, rows, length: rows not in (1, 5), "'rows' is 4"),
        ((1, 2), lambda m, rows, length: rows > 1, "'rows' is 3"),
    ],
)
def test_other_sizes_are_held_to_the_full_tolerance(example, differs, words, monkeypatch, tmp_path):
    def function(model, h):
        if not differs(model, *h.shape[:2]):
            return h
        return steeper(h) if model.training else h * 1.05

    shapes = [{0: Dim("rows"), 1: Dim("length")}]
    with swapped(monkeypatch, runs(function)):
        assert words in refusal(Net(), tmp_path, torch.randn(*example, 4), dynamic_shapes=shapes)


def test_a_size_that_pytorch_cannot_step_on_is_passed_over(tmp_path):
    model = Net(lambda m, h: m.norm(h) / h.std(0), norm=nn.BatchNorm1d(6))
    assert export(model, (X,), tmp_path, dynamic_shapes=ROWS).exists()


class OnlyFloat32(torch.autograd.Function):
    """Its gradient is computed with much cancellation, and in no other type."""

    @staticmethod
    def forward(ctx, x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0]
        return gradient * (1 + 1e4 * (x.sin() ** 2 + x.cos() ** 2 - 1))


def test_a_model_without_float64_is_held_to_its_own_rounding(monkeypatch, tmp_path):
    model = Net(lambda _, h: OnlyFloat32.apply(h))
    export(model, (X,), tmp_path).unlink()
    plant(monkeypatch, drop_a_gradient)
    assert "the gradient of 'first.bias' is off" in refusal(model, tmp_path)


def test_noise_in_a_gradient_of_zero_earns_another_try():
    quantity, zeros = Quantity("a bias before BatchNorm", 1e-4, 1e-6), np.zeros(3)
    assert not quantity.compare(zeros + 2e-5, zeros, zeros).is_far_off
    assert quantity.compare(zeros + 2e-3, zeros, zeros).is_far_off


def entangled():
    """A model that no deep copy reproduces."""

    def function(model, h):
        model.calls += 1
        model.recent.append(h)
        model.all.add_(1)
        model.total += 1
        h = F.dropout(model.norm(h), 0.1) + random.random() + np.random.rand()
        if model.interrupts:
            raise KeyboardInterrupt
        return h @ model.tied @ model.alias + model.part.sum() + model.scale * closed.sum()

    model = Net(function, norm=nn.BatchNorm1d(6), calls=0, recent=collections.deque([1], 3))
    model.tied, model.alias = model.last.weight.t(), model.last.weight.detach()
    model.lock, model.scale, model.total = threading.Lock(), torch.ones(6), torch.zeros(())
    model.interrupts, closed = False, model.first.bias
    model.register_buffer("all", torch.zeros(4))
    model.register_buffer("part", model.all[1:3])
    model.first.weight.grad = torch.ones(6, 4)
    return model


@pytest.mark.parametrize("floats", [torch.float32, torch.float64])
def test_views_stay_tied_to_the_weights_in_either_precision(floats):
    model, reference = entangled(), entangled()
    with eagerly(verification.Subject(model, (X,), (), None), floats) as oracle:
        for step in range(2):
            with torch.no_grad():
                reference.last.weight.mul_(0.5)
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(step)
            reference.zero_grad()
            reference(X)[0].backward()
            state = {"last.weight": reference.last.weight.detach().numpy()}
            gradients = oracle.run([X], state, seed=step).gradients
            for name, weight in reference.named_parameters():
                assert gradients[name].dtype == torch.empty(0, dtype=floats).numpy().dtype
                np.testing.assert_allclose(gradients[name], weight.grad, 1e-3, 1e-5, err_msg=name)


@pytest.mark.parametrize("floats", [torch.float32, torch.float64])
@pytest.mark.parametrize("interrupts", [False, True])
def test_the_oracle_leaves_no_trace(floats, interrupts):
    model, untouched = entangled(), entangled()
    model.interrupts = interrupts
    tensors = [*model.state_dict(keep_vars=True).values(), model.tied, model.alias, model.total]
    places = [(x.data_ptr(), x.dtype, x._version) for x in tensors]
    grad, state = model.first.weight.grad, {"last.weight": np.ones((2, 6), np.float32)}
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    subject = verification.Subject(model, (X,), (), None)
    ending = pytest.raises(KeyboardInterrupt) if interrupts else contextlib.nullcontext()
    with ending, eagerly(subject, floats) as oracle:
        oracle.run([X], state)
        oracle.run([X], state, evaluate=True)
    after = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert after == generators
    assert [(x.data_ptr(), x.dtype, x._version) for x in tensors] == places
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert (model.calls, list(model.recent), model.total.item()) == (0, [1], 0)
    assert model.training
    assert model.first.weight.grad is grad
    assert (grad == 1).all()
    assert model.last.weight.grad is None
    model.tied.sum().backward()
    torch.testing.assert_close(model.last.weight.grad, torch.ones(2, 6))


def test_a_model_that_seeds_its_own_noise_is_refused(monkeypatch, tmp_path):
    def fixed_noise(_, h):
        return h + torch.randn(h.shape, generator=torch.Generator().manual_seed(3))

    with swapped(monkeypatch, runs(fixed_noise)):
        assert "seeds its own" in refusal(Net(lambda _, h: h + torch.randn(h.shape)), tmp_path)


@pytest.mark.parametrize(
    ("ours", "exact", "is_right"),
    [
        (np.nan, np.nan, True),
        (-np.inf, -np.inf, True),
        (np.finfo(np.float32).min, np.finfo(np.float64).min, True),
        (np.inf, -np.inf, False),
        (np.nan, np.inf, False),
        (-np.inf, np.nan, False),
        (np.nan, 1.0, False),
        (1.0, np.nan, False),
    ],
)
def test_nan_and_infinities_must_be_where_pytorch_has_them(ours, exact, is_right):
    quantity, exact = Quantity("y", 1e-3, 0), np.array([2.0, exact])
    assert (quantity.compare(np.float32([2, ours]), exact, exact) is None) == is_right
    assert quantity.compare(np.float32([3, ours]), exact, exact)
