"""Each kind of draw has the distribution of PyTorch's, and is independent of every other draw."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainmod
from tests.exporter.agreement import export
from trainmod.frontends.torch.operators.randomness import DRAWS

COUNT, STEPS = 20_000, 5
WEIGHTS = torch.tensor([0.0, 5.0, 0.01, 2.0, 1.0, 0.0])


def thirds(x):
    """Operands that differ from entry to entry."""
    return x + torch.arange(len(x)) % 3 / 4


def as_digits(rows):
    return (rows * 6 ** torch.arange(rows.shape[1])).sum(1)


def empty(x, dtype):
    return torch.empty_like(x, dtype=dtype)


# Each takes a vector of 0.25.
KINDS = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "native dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "rare dropout": lambda x: torch.native_dropout(x, 0.001, True)[0],
    "bernoulli": lambda x: torch.bernoulli(thirds(x)),
    "bernoulli p": lambda x: torch.bernoulli(x, 0.7),
    "rare bernoulli": lambda x: x.clone().bernoulli_(0.0005),
    "bernoulli_ tensor": lambda x: x.clone().bernoulli_(thirds(x)),
    "rand": lambda x: torch.rand(len(x)),
    "rand bfloat16": lambda x: torch.rand(len(x), dtype=torch.bfloat16).float(),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: x.clone().uniform_(-3, 5),
    "randn": lambda x: torch.randn(len(x)),
    "randn_like": torch.randn_like,
    "complex randn": lambda x: torch.randn(len(x), dtype=torch.complex64).abs(),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal mean": lambda x: torch.normal(thirds(x), 0.1),
    "normal std": lambda x: torch.normal(1.0, thirds(x)),
    "normal both": lambda x: torch.normal(thirds(x), x),
    "normal size": lambda x: torch.normal(-1.0, 2.0, x.shape),
    "exponential_": lambda x: x.clone().exponential_(3),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "wide geometric_": lambda x: empty(x, torch.int64).geometric_(1e-10),
    "randint": lambda x: torch.randint(7, x.shape),
    "randint low": lambda x: torch.randint(-3, 2, x.shape, dtype=torch.int8),
    "randint of millions": lambda x: torch.randint(3 * 2**22, x.shape),
    "randint of 31 bits": lambda x: torch.randint(2**31, x.shape),
    "randint far from 0": lambda x: torch.randint(2**60, 2**60 + 5, x.shape),
    "randint of 62 bits": lambda x: torch.randint(2**62, x.shape),
    "randint of 64 bits": lambda x: torch.randint(-(2**63), 2**63 - 1, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randint_like low": lambda x: torch.randint_like(x, 9, 2**40, dtype=torch.int64),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, len(x), True),
    "multinomial once each": lambda x: as_digits(torch.multinomial(x[:, None] * WEIGHTS, 3)),
    "rrelu": lambda x: F.rrelu(thirds(x) - 0.6, training=True),
    "rrelu_": lambda x: F.rrelu(-x, 0.2, 0.9, training=True, inplace=True),
    "randperm": lambda x: (torch.randperm(len(x), dtype=torch.int32) - torch.arange(len(x))).abs(),
}
OWN = {"generator": torch.Generator()}
WITH_A_GENERATOR = {
    "own rand": lambda x: torch.rand(x.shape, **OWN),
    "own randn": lambda x: torch.randn(x.shape, **OWN),
    "own rand_like": lambda x: torch.rand_like(x, **OWN),
    "own randn_like": lambda x: torch.randn_like(x, **OWN),
    "own randint": lambda x: torch.randint(7, x.shape, **OWN),
    "own randint low": lambda x: torch.randint(3, 7, x.shape, **OWN),
    "own randint_like": lambda x: torch.randint_like(x, 7, **OWN),
    "own randint_like low": lambda x: torch.randint_like(x, 3, 7, **OWN),
    "own randperm": lambda x: torch.randperm(len(x), **OWN).diff(),
}
KINDS |= WITH_A_GENERATOR
TWICE = ("dropout", "rand", "randn", "randint", "randint of 62 bits")


class Draws(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return (self.weight * x).sum(), [KINDS[name](x) for name in (*KINDS, *TWICE)]


def samples(step):
    """Each output of `step`, as [steps, entries]."""
    steps = [step() for _ in range(STEPS)]
    names = [*KINDS, *(f"{name} again" for name in TWICE)]
    return dict(zip(names, map(np.stack, zip(*steps, strict=True)), strict=True))


@pytest.fixture(scope="module")
def ours(backend, tmp_path_factory):
    x = torch.full((COUNT,), 0.25)
    path = export(Draws(), (x,), tmp_path_factory.mktemp("draws"), backend, verify=False)
    with trainmod.load(path, seed=1, threads=1) as module:
        return samples(lambda: module.execute_forward_backward("forward", (x,))[1:])


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    return samples(lambda: [y.numpy() for y in Draws()(torch.full((COUNT,), 0.25))[1]])


def differences(a, b):
    """Where the shares of `a` and `b` below or above a quantile differ by over five sigmas."""
    a, b, found = a.ravel(), b.ravel(), []
    both = np.sort(np.concatenate([a, b]))
    for share in (0, 2e-4, 1e-3, 1e-2, *np.arange(1, 20) / 20, 0.99, 0.999, 0.9998, 1):
        edge = both[round(share * (len(both) - 1))]
        for compare in (np.less, np.less_equal):
            ours, theirs = compare(a, edge).sum(), compare(b, edge).sum()
            variance = (ours + theirs) * (1 - (ours + theirs) / len(both))
            if abs(ours - theirs) > 5 * math.sqrt(variance):
                found.append(f"{ours}, not {theirs}, are below {edge}")
    return found


def test_every_draw_is_in_the_table():
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func)
            return func(*args, **(kwargs or {}))

    with Recorder():
        Draws()(torch.full((9,), 0.25))
    assert not DRAWS.keys() - called


def test_distributions_match_pytorchs_tails_included(ours, theirs):
    wrong = {}
    for name in KINDS:
        a, b = ours[name], theirs[name]
        assert (name, a.dtype, a.shape) == (name, b.dtype, b.shape)
        assert np.isfinite(a).all(), name
        wrong[name] = differences(a, b) + differences(a[:, ::3], b[:, ::3])
        if a.dtype == np.int64:
            wrong[name] += differences(a % 2, b % 2) + differences(a % 1024, b % 1024)
    assert not {name: found[0] for name, found in wrong.items() if found}


def test_every_kind_passes_verification(tmp_path):
    x = torch.full((50,), 0.25)
    with trainmod.load(export(Draws(), (x,), tmp_path)) as module:
        assert len(module.execute_forward_backward("forward", (x,))) == 1 + len(KINDS) + len(TWICE)


def test_a_narrow_uniform_number_is_never_one(ours):
    assert ours["rand bfloat16"].max() < 1


def sigmas(a, b):
    """The correlation of two samples' ranks, in standard errors."""
    ranks = [np.unique(x.ravel(), return_inverse=True)[1] for x in (a, b)]
    return abs(np.corrcoef(*ranks)[0, 1]) * math.sqrt(a.size)


@pytest.mark.parametrize("name", TWICE)
def test_draws_are_independent_of_other_entries_steps_and_calls(ours, name):
    x, again = ours[name], ours[f"{name} again"]
    pairs = {f"{lag} entries on": (x[:, lag:], x[:, :-lag]) for lag in (1, 2, 255, 256, 257, 4096)}
    pairs |= {f"{lag} steps on": (x[lag:], x[:-lag]) for lag in (1, 2)}
    pairs |= {"another call": (x, again), "another call, a step on": (x[1:], again[:-1])}
    assert not [what for what, pair in pairs.items() if sigmas(*pair) > 5]


def test_each_step_draws_anew(ours):
    assert not [name for name, x in ours.items() if (x[0] == x[1]).all()]
