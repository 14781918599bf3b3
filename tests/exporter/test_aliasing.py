"""Weights and buffers that the code reaches, hooks or writes to by some roundabout way.

Each model trains for a few steps beside eager PyTorch, with the exporter's verification off.
"""

import contextlib
import functools
import math
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainmod
from tests.exporter.agreement import export

SHARED = types.SimpleNamespace()


class Case(nn.Module):
    """Two layers with `middle(self, h)` between them. `prepare(self)` ends `__init__`."""

    def __init__(self, prepare, middle):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("mean", torch.rand(4))
        self.middle = middle
        self.kept = prepare(self)

    def forward(self, x):
        return self.b(self.middle(self, self.a(x)).tanh()).square().mean()


class All(nn.Module):
    def __init__(self, cases):
        super().__init__()
        torch.manual_seed(0)
        self.cases = nn.ModuleDict({name: Case(*case) for name, case in cases.items()})

    def forward(self, x):
        losses = torch.stack([case(x) for case in self.cases.values()])
        return losses.sum(), losses


def assert_trains_as_eager(cases, folder):
    model, x = All(cases), torch.randn(5, 4)
    with trainmod.load(export(model, (x,), folder, verify=False)) as module:
        for _ in range(3):
            x = torch.randn(5, 4) * 2
            _, losses = module.execute_forward_backward("forward", (x,))
            model.zero_grad()
            loss, expected = model(x)
            loss.backward()
            for name, ours, theirs in zip(cases, losses, expected.tolist(), strict=True):
                assert ours == pytest.approx(theirs, rel=1e-4), name
            buffers = model.state_dict()
            for name, ours in module.named_buffers().items():
                np.testing.assert_allclose(ours, buffers[name], atol=1e-5, err_msg=name)
            for name, ours in module.named_gradients().items():
                weight = model.get_parameter(name)
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                np.testing.assert_allclose(ours, gradient.to_dense(), 1e-3, 1e-5, err_msg=name)
                module.named_parameters()[name] -= 0.1 * ours + 0.05
                weight.data -= 0.1 * gradient.to_dense() + 0.05
        model.zero_grad()
        _, losses = module.evaluate("forward", (x,))
        np.testing.assert_allclose(losses, model.eval()(x)[1].detach(), rtol=1e-3)


def nothing(m):
    return None


def same(m, h):
    return h


def times_kept(m, h):
    return h @ m.kept


def calls_kept(m, h):
    return m.kept(h)


class Variable:
    """As Keras wraps a Parameter."""

    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def apply(self, h):
        return h @ self.value


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


sign = Sign.apply


def closure(m):
    weight = m.b.weight
    return lambda h: h @ weight


def view_without_gradient(m):
    with torch.no_grad():
        return m.b.weight.t()


def transposed_weight(m):
    m.b.weight = nn.Parameter(torch.randn(4, 4).t())
    return m.b.weight[1:3].detach()


def flat_parameters(m):
    flat = torch.randn(4, 8)
    m.a.weight.data, m.b.weight.data = flat[:, :4], flat[:, 4:]
    return flat


def slope_at_points(m, h):
    points = (m.kept.mean(), m.kept.requires_grad_())[1]
    return h + torch.autograd.grad(m.b(points).sin().sum(), points, create_graph=True)[0]


REACHED = {
    "helper": (lambda m: Variable(m.b.weight), lambda m, h: h @ m.kept.value),
    "bound method": (lambda m: Variable(m.b.weight).apply, calls_kept),
    "tensor's method": (lambda m: m.b.bias.mul, calls_kept),
    "pairs": (lambda m: tuple(m.named_parameters()), lambda m, h: h * m.kept[2][1].sum()),
    "closure": (closure, calls_kept),
    "global": (lambda m: setattr(SHARED, "w", m.b.weight), lambda m, h: h @ SHARED.w),
    "partial": (lambda m: functools.partial(torch.mm, mat2=m.b.weight), calls_kept),
    "keyed by weight": (
        lambda m: {p: p.detach().clone() for p in m.parameters()},
        lambda m, h: h + sum((p - m.kept[p]).square().sum() for p in m.parameters()),
    ),
    "keyed by id": (
        lambda m: {id(m.b.bias)},
        lambda m, h: h + sum(p.sum() for p in m.parameters() if id(p) not in m.kept),
    ),
    "into a Function": (lambda m: (m.b.weight,), lambda m, h: h @ sign(m.kept[0])),
    "transpose": (lambda m: m.b.weight.t(), times_kept),
    "column": (lambda m: m.b.weight[:, 1], lambda m, h: h * m.kept),
    "corner": (lambda m: m.b.weight[1:, 2:].t(), lambda m, h: h * m.kept[1, 0] + m.kept[0, 2]),
    "diagonal": (lambda m: m.b.weight.diagonal(), lambda m, h: h * m.kept),
    "expanded": (lambda m: m.b.bias[1].expand(4, 4), times_kept),
    "view as a buffer": (lambda m: m.register_buffer("t", m.b.weight.t()), lambda m, h: h @ m.t),
    "no_grad view": (view_without_gradient, times_kept),
    "detached": (lambda m: m.b.weight.detach(), times_kept),
    "data": (lambda m: m.b.weight.data.t(), times_kept),
    "state dict": (lambda m: m.state_dict(), lambda m, h: h @ m.kept["b.weight"]),
    "points of a physics loss": (lambda m: torch.randn(5, 4), slope_at_points),
    "alias as a buffer": (lambda m: m.register_buffer("t", m.b.bias.data), lambda m, h: h * m.t),
    "of a transposed weight": (transposed_weight, lambda m, h: h * m.kept[1]),
    "disjoint in one storage": (flat_parameters, same),
    "old copy, detached": (lambda m: m.b.weight * 2, lambda m, h: h @ m.kept.detach()),
}


def test_a_weight_is_live_however_it_is_reached(tmp_path):
    assert_trains_as_eager(REACHED, tmp_path)


def test_a_weight_may_pass_into_code_that_no_mode_sees(tmp_path):
    def inner_step(m, h):
        def loss(weight):
            return (h @ weight).square().mean()

        return h @ (m.b.weight - 0.1 * torch.func.grad(loss)(m.b.weight))

    def batched(m, h):
        return torch.vmap(torch.mul, (0, 1))(m.b.bias, h).t()

    assert_trains_as_eager({"grad": (nothing, inner_step), "vmap": (nothing, batched)}, tmp_path)


def several_hooks(m):
    def halve(p):
        p.grad = p.grad / 2 + p.detach()

    def clip(p):
        p.grad.clamp_(-0.1, 0.1)

    m.a.weight.register_post_accumulate_grad_hook(halve)
    m.a.weight.register_hook(lambda g: g + 1)
    m.a.weight.register_hook(lambda g: g * 7).remove()
    m.a.weight.register_hook(lambda g: g * m.b.weight.detach())
    m.a.weight.register_post_accumulate_grad_hook(clip)


def keyed_hook(m):
    scales = {m.a.bias: 3.0}

    def scale(p):
        p.grad.data = p.grad * scales[p]

    m.a.bias.register_post_accumulate_grad_hook(scale)


def records_its_gradient(m):
    def record(gradient):
        m.mean.add_(gradient)

    m.a.bias.register_hook(record)


def hooks_the_accumulator(m):
    node = m.a.bias.view_as(m.a.bias).grad_fn.next_functions[0][0]
    node.register_prehook(lambda gradients: (gradients[0] * 3,))
    return node


def backward_inside(m, h):
    m.b(h.detach()).sum().backward() if m.training else None
    return h if m.b.bias.grad is None else h + m.b.bias.grad.clone()


def sets_a_gradient(m, h):
    m.b.bias.grad = torch.ones(4)
    return h


HOOKED = {
    "in order": (several_hooks, lambda m, h: h @ m.a.weight),
    "keyed": (keyed_hook, same),
    "on the accumulator": (hooks_the_accumulator, same),
    "dropped": (
        lambda m: m.a.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)),
        same,
    ),
    "module": (lambda m: m.b.register_full_backward_hook(lambda _, i, o: (-i[0],)), same),
    "module, before": (lambda m: m.b.register_full_backward_pre_hook(lambda _, o: (-o[0],)), same),
    "buffer written in backward": (records_its_gradient, lambda m, h: h + m.mean),
    "backward inside": (nothing, backward_inside),
    "grad set": (nothing, sets_a_gradient),
    "sparse, twice": (
        lambda m: nn.Embedding(5, 4, sparse=True),
        lambda m, h: h * m.kept(torch.arange(5)) + m.kept(torch.tensor([1, 1, 0, 0, 0])),
    ),
    "reentrant": (nothing, lambda m, h: checkpoint(m.b, h, use_reentrant=True)),
}


def test_hooks_run_as_in_a_backward_pass(tmp_path):
    assert_trains_as_eager(HOOKED, tmp_path)


def rounds_data(m, h):
    y = h.tanh()  # its backward pass keeps the old contents
    z = h * h  # and this one sees the new
    y.data, h.data = y.data.round(), h.data.clamp(-0.5, 0.5)
    return h + y + z


def averages_data(m, h):
    if m.training:
        m.mean.data = 0.5 * m.mean + 0.5 * h.mean(0)
    return h - m.mean + m.kept


def averages_by_name(m, h):
    if m.training:
        m.mean = 0.5 * m.mean + 0.5 * h.detach().mean(0)
    return h - m.mean + 2 * m.kept[0]


def swaps_and_restores(m, h):
    saved, m.b.weight.data = m.b.weight.data, m.b.weight.data.sign()
    h = h + m.b.weight.sum()
    m.b.weight.data = saved
    return h


def writes_to_whole(m, h):
    m.mean.data.add_(h.detach().mean(0) * m.training)
    return h + m.part.sum() + m.kept


def writes_to_part(m, h):
    m.part += m.training
    m.kept.mul_(0.5 if m.training else 1)
    return h + m.mean


def tied_buffers(m):
    m.register_buffer("part", m.mean[:2])
    return m.mean[1:2]


class Merging(nn.Module):
    """As loralib's layers, which merge an adapter into the frozen weight in eval mode."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(4, 4), requires_grad=False)
        self.adapter = nn.Parameter(torch.randn(4, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.frozen.data += self.adapter.data * (-1 if mode else 1)
        return super().train(mode)

    def forward(self, h):
        return h @ (self.frozen + self.adapter if self.training else self.frozen)


def reshape_or_view(m, h):
    try:
        return h.view(3, 7)
    except RuntimeError:
        return h * 2


WRITTEN = {
    "activation": (nothing, rounds_data),
    "buffer, with an alias left behind": (lambda m: m.mean.detach(), averages_data),
    "buffer, with a reference left behind": (lambda m: (m.mean,), averages_by_name),
    "weight, put back": (nothing, swaps_and_restores),
    "whole": (tied_buffers, writes_to_whole),
    "part": (tied_buffers, writes_to_part),
    "merged in eval": (lambda m: Merging(), calls_kept),
    "moved to where it is": (nothing, lambda m, h: m.to("cpu").b(h)),
    "constant as an array": (nothing, lambda m, h: h * float(m.mean.numpy().sum())),
    "an error that eager raises too": (nothing, reshape_or_view),
}


def test_writes_are_traced(tmp_path):
    assert_trains_as_eager(WRITTEN, tmp_path)


def does(action, prepare=nothing):
    def middle(m, h):
        action(m, h)
        return h + m.mean

    return prepare, middle


def catches(read):
    def middle(m, h):
        with contextlib.suppress(Exception):
            return h / read(h.detach())
        return h

    return nothing, middle


def two_parameters(m):
    m.b.weight.data = m.a.weight.data.t()


def steps_in_backward(m):
    optimizer = torch.optim.SGD([m.a.bias], 0.1)
    m.a.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())


def new_parameter(m, h):
    m.gain = nn.Parameter(torch.ones(4))
    return h * m.gain


def starts_an_average(m, h):
    m.average = h.detach() if m.average is None else (m.average + h.detach()) / 2
    return h + m.average


def overlapping(m):
    both = torch.zeros(6)
    m.mean = both[:4]
    m.register_buffer("other", both[2:])


REFUSED = {
    "`cases.x.kept`.*computed from.*b.weight": (lambda m: m.b.weight.clone(), times_kept),
    "two Parameters": (two_parameters, same),
    "`cases.x.kept`.*shares memory": (flat_parameters, lambda m, h: h + m.kept.sum()),
    "other' shares memory": does(lambda m, h: m.mean.add_(1), overlapping),
    "leaves.*sharing memory": does(lambda m, h: setattr(m, "mean", m.a.bias.detach())),
    "also registered": does(
        lambda m, h: setattr(m, "var", m.var + 1), lambda m: m.register_buffer("var", m.mean)
    ),
    "writes to the trained.*b.bias": does(lambda m, h: setattr(m.b.bias, "data", m.b.bias * 2)),
    "writes to the trained.*b.weight": does(lambda m, h: m.kept.mul_(2), lambda m: m.b.weight.data),
    "writes to the trained.*a.bias": (steps_in_backward, same),
    "sets `.data`": does(lambda m, h: setattr(m.kept, "data", h), lambda m: torch.ones(4)),
    "replaces a tensor's storage": does(lambda m, h: m.mean.set_(h.detach()[0])),
    "swap_tensors": does(lambda m, h: torch.utils.swap_tensors(m.mean, torch.ones(4))),
    "through .numpy": does(lambda m, h: m.mean.numpy().fill(1)),
    "new Parameter.*b.bias": does(lambda m, h: setattr(m.b, "bias", nn.Parameter(m.b.bias * 2))),
    "new Parameter.*gain": (nothing, new_parameter),
    "cases.x.average": (lambda m: m.register_buffer("average", None), starts_an_average),
    "sets it to None": does(lambda m, h: setattr(m.b, "bias", None)),
    "only in eval mode": does(lambda m, h: m.training or m.mean.add_(1)),
    "caught.*math.exp": catches(lambda h: math.exp(h.max())),
    "caught.*math.log": catches(lambda h: math.log(h.abs().max().item())),
    "caught.*tolist": catches(lambda h: h.tolist()[0][0]),
    "caught.*numpy": catches(lambda h: h.numpy().max()),
    "caught.*asarray": catches(lambda h: np.asarray(h).max()),
    "caught.*torch.tensor": catches(lambda h: torch.tensor([h.max(), h.min()]).sum()),
    "caught.*range": catches(lambda h: sum(range(h.repeat(9, 1).argmax()))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_kept_is_refused(message, tmp_path):
    model = All({"x": REFUSED[message]})
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(trainmod.ExportError, match=message):
        export(model, (torch.randn(5, 4),), tmp_path, verify=False)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_an_unregistered_parameter_is_a_constant_and_is_warned_of(tmp_path):
    cases = {"x": (lambda m: [nn.Linear(4, 4)], lambda m, h: m.kept[0](h))}
    with pytest.warns(UserWarning, match=r"kept\[0\].(weight|bias)` requires a gradient"):
        assert_trains_as_eager(cases, tmp_path)
    cases = {"x": (lambda m: [nn.Linear(4, 4)], lambda m, h: h + m.kept[0](h).detach())}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_trains_as_eager(cases, tmp_path)


def test_a_stored_array_and_a_hook_added_at_each_call_are_warned_of(tmp_path):
    cases = {"x": (lambda m: m.b.bias.detach().numpy(), lambda m, h: h * torch.from_numpy(m.kept))}
    with pytest.warns(UserWarning, match="array `cases.x.kept` shares memory with 'cases.x.b.bias"):
        assert_trains_as_eager(cases, tmp_path)
    cases = {"x": does(lambda m, h: m.a.bias.register_hook(torch.relu))}
    with pytest.warns(UserWarning, match="adds a hook to 'cases.x.a.bias'"):
        assert_trains_as_eager(cases, tmp_path)


def test_another_methods_weight_is_live(tmp_path):
    teacher = nn.Sequential(Case(nothing, same))
    student = Case(lambda m: [teacher], lambda m, h: h @ m.kept[0][0].b.weight.detach())
    x = torch.randn(5, 4)
    methods, inputs = {"teach": teacher, "learn": student}, {"teach": (x,), "learn": (x,)}
    with trainmod.load(export(methods, inputs, tmp_path, verify=False)) as module:
        module.named_parameters("teach")["0.b.weight"] += 1
        teacher[0].b.weight.data += 1
        (loss,) = module.execute_forward_backward("learn", (x,))
        assert loss == pytest.approx(student(x).item(), rel=1e-4)
