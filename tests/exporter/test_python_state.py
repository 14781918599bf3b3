"""Python's state and random numbers are refused where they reach a result, and only there."""

import builtins
import collections
import cProfile
import datetime
import functools
import inspect
import itertools
import json
import logging
import math
import os
import random
import secrets
import sys
import threading
import time
import types
import uuid
import warnings
from random import random as coin

import numpy as np
import pytest
import torch
from numpy.random import rand
from torch import nn
from torch.nn.utils import prune

import trainmod
from tests.exporter.agreement import assert_exports, export

X = (torch.randn(5, 4),)
CALLS = 0


class Model(nn.Module):
    """`body(self, h)` runs after a layer, and `step` counts the calls."""

    def __init__(self, body, counts=False, **attributes):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.body, self.counts, self.step = body, counts, 0
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        if self.counts:
            self.step += 1
        return self.body(self, self.first(x)).sum()


def refusal(model, folder, example=X):
    with pytest.raises(trainmod.ExportError) as caught:
        export(model, example, folder, verify=False)
    assert not list(folder.iterdir())
    return str(caught.value)


def scale_gradient(h, factor):
    return h.detach() + factor * (h - h.detach())


def put(owner, name, value):
    setattr(owner, name, value)


COUNTED = {
    "late threshold": lambda m, h: h * 2 if m.step > 100_000 else h,
    "every thousandth": lambda m, h: -h if m.step % 1000 == 0 else h,
    "as a factor": lambda m, h: h + (m.step > 5) * h,
    "gradient alone": lambda m, h: scale_gradient(h, min(1.0, math.exp(-(m.step // 5000)))),
    "numpy": lambda m, h: scale_gradient(h, float(np.clip(m.step - 700, 0, 1))),
    "through float": lambda m, h: -h if float(m.step) % 977 == 976 else h,
    "through math": lambda m, h: -h if math.sin(m.step) > 0.99999 else h,
    "index": lambda m, h: h * [1.0, 2.0][min(m.step // 300, 1)],
    "table": lambda m, h: h * {4000: 0.1}.get(m.step, 1.0),
    "set": lambda m, h: -h if m.step in {70, 90} else h,
    "tensor": lambda m, h: h * torch.tensor(m.step // 50 + 1.0),
    "two conditions": lambda m, h: -h if m.step > 50 and m.step % 7 == 0 else h,
    "eval alone": lambda m, h: -h if not m.training and m.step > 50 else h,
    "sets flag": lambda m, h: (-h if hasattr(m, "on") else h, m.step == 99 and put(m, "on", 1))[0],
    "is reset": lambda m, h: (-h if m.step < 1 else h, m.step == 99 and put(m, "step", -5))[0],
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_counter_that_reaches_a_result_is_named(name, tmp_path):
    model = Model(COUNTED[name], counts=True)
    assert "`step`" in refusal(model, tmp_path)
    assert type(model.step) is int and model.step == 0


def in_helper(m, h):
    m.helper.calls += 1
    return -h if m.helper.calls > 500 else h


def in_dict(m, h):
    m.table["calls"] = m.table.get("calls", 0) + 1
    return -h if m.table["calls"] > 500 else h


def in_length(m, h):
    m.history.append(h.detach())
    return -h if len(m.history) == 500 else h


def in_class(m, h):
    type(m.helper).calls += 1
    return -h if m.helper.calls > 500 else h


def in_global(m, h):
    global CALLS
    CALLS += 1
    return -h if CALLS > 500 else h


def in_closure():
    calls = 0

    def body(m, h):
        nonlocal calls
        calls += 1
        return -h if calls > 500 else h

    return body


def in_array(m, h):
    m.array[0] += 1
    return -h if m.array[0] > 500 else h


def in_tuple(m, h):
    m.pair = (m.pair[0] + 1, "calls")
    return -h if m.pair[0] > 500 else h


def in_tensor(m, h):
    m.total = m.total + 1
    return -h if m.total > 500 else h


def decays(m, h):
    m.heat = max(0.1, m.heat * 0.9999)
    return h / m.heat


def read_in_eval(m, h):
    if m.training:
        m.mean = 0.9 * m.mean + 0.1 * h.detach().mean(0)
    return h if m.training else h - m.mean


def recurrent(m, h):
    h = h if m.hidden is None else h + m.hidden
    m.hidden = h.detach()
    return h


def first_batch(m, h):
    if not m.ready:
        m.ready, m.spread = True, h.detach().std()
    return h / m.spread


def first_weights(m, h):
    if m.anchor is None:
        m.anchor = m.first.bias.detach().clone()
    return h + (m.first.bias - m.anchor)


def in_hook(m, h):
    def hook(gradient):
        m.hooked += 1
        return gradient * 0 if m.hooked > 500 else gradient

    if h.requires_grad:
        h.register_hook(hook)
    return h


class Reverse(torch.autograd.Function):
    passes = 0

    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        Reverse.passes += 1
        return gradient * max(1, Reverse.passes - 500)


def from_iterator(m, h):
    return -h if next(m.ticks) > 500 else h


def freezes_afterwards(m, h):
    h = m.norm(h)
    m.norm.eval()
    return h


def old_entries(m, h):
    m.queue.append(h.detach())
    return h + sum(m.queue[:-500][-1:])


HELD = {
    "queue": lambda: Model(old_entries, queue=[]),
    "left": lambda: Model(lambda m, h: h if m.left and m.left.pop() else -h, left=["warm"] * 99),
    "factors": lambda: Model(lambda m, h: h * m.factors.pop(0), factors=[1.0] * 500 + [0.5]),
    "norm.training": lambda: Model(freezes_afterwards, norm=nn.BatchNorm1d(4)),
    "helper.calls": lambda: Model(in_helper, helper=types.SimpleNamespace(calls=0)),
    "table['calls']": lambda: Model(in_dict, table={}),
    "history": lambda: Model(in_length, history=[]),
    "Clock.calls": lambda: Model(in_class, helper=type("Clock", (), {"calls": 0})()),
    "CALLS": lambda: Model(in_global),
    "calls": lambda: Model(in_closure()),
    "array": lambda: Model(in_array, array=np.zeros(1)),
    "pair": lambda: Model(in_tuple, pair=(0, "calls")),
    "total": lambda: Model(in_tensor, total=torch.zeros(())),
    "heat": lambda: Model(decays, heat=1.0),
    "mean": lambda: Model(read_in_eval, mean=torch.zeros(4)),
    "hidden": lambda: Model(recurrent, hidden=None),
    "spread": lambda: Model(first_batch, ready=False),
    "anchor": lambda: Model(first_weights, anchor=None),
    "hooked": lambda: Model(in_hook, hooked=0),
    "Reverse.passes": lambda: Model(lambda m, h: Reverse.apply(h)),
    "ticks": lambda: Model(from_iterator, ticks=itertools.count()),
    "ticks ": lambda: Model(from_iterator, ticks=(i for i in range(10**9))),
}


@pytest.mark.parametrize("path", HELD)
def test_state_is_found_wherever_it_is_kept(path, tmp_path):
    message = refusal(HELD[path](), tmp_path)
    assert f"`{path.strip()}`" in message
    assert "register_buffer" in message


def test_a_late_branch_that_cannot_be_traced_is_refused(tmp_path):
    def selects(m, h):
        if m.step > 100:
            h = h + sum(h.repeat(9, 1)[h.repeat(9, 1) > 0])
        return h

    message = refusal(Model(selects, counts=True), tmp_path)
    assert "`step`" in message and "data-dependent" in message


def test_state_that_one_method_writes_and_another_reads(tmp_path):
    def count(m, h):
        m.shared.calls += 1
        return h

    shared = types.SimpleNamespace(calls=0)
    writer = Model(count, shared=shared)
    reader = Model(lambda m, h: -h if m.shared.calls > 500 else h, shared=shared)
    reader.first = writer.first
    message = refusal({"read": reader, "write": writer}, tmp_path, {"read": X, "write": X})
    assert "`shared.calls`" in message


def imports_its_own(m, h):
    from random import random

    return -h if random() < 1e-6 else h


DRAWN = {
    "rare": lambda m, h: -h if random.random() < 1e-6 else h,
    "imported": lambda m, h: -h if coin() > 0.999999 else h,
    "choice": lambda m, h: random.choice([torch.tanh] * 9 + [torch.relu])(h),
    "shuffle": lambda m, h: (random.shuffle(order := [0, 1, 2, 3]), h[:, order])[1],
    "randint": lambda m, h: -h if random.randint(0, 10**6) == 17 else h,
    "gauss": lambda m, h: -h if random.gauss(0, 1) > 6 else h,
    "numpy": lambda m, h: -h if np.random.rand() < 1e-6 else h,
    "numpy imported": lambda m, h: -h if rand() < 1e-6 else h,
    "numpy array": lambda m, h: h * torch.from_numpy(np.random.rand(4) > 1e-6),
    "beta": lambda m, h: h * np.random.beta(0.2, 0.2),
    "secrets": lambda m, h: -h if secrets.randbelow(10**6) == 17 else h,
    "own": lambda m, h: -h if m.python.random() < 1e-6 else h,
    "own generator": lambda m, h: -h if m.generator.random() < 1e-6 else h,
    "own state": lambda m, h: -h if m.legacy.rand() < 1e-6 else h,
    "new": lambda m, h: -h if random.Random().random() < 1e-6 else h,
    "new generator": lambda m, h: -h if np.random.default_rng().random() < 1e-6 else h,
    "system": lambda m, h: -h if random.SystemRandom().random() < 1e-6 else h,
    "urandom": lambda m, h: -h if os.urandom(4)[0] == 7 else h,
    "clock": lambda m, h: -h if time.time() - m.start > 3600 else h,
    "date": lambda m, h: -h if datetime.datetime.now().year > 3000 else h,
}


def with_generators(body, **attributes):
    return Model(
        body,
        python=random.Random(0),
        generator=np.random.default_rng(0),
        legacy=np.random.RandomState(0),
        start=time.time(),
        **attributes,
    )


@pytest.mark.parametrize("name", DRAWN)
def test_a_draw_that_reaches_a_result_is_refused_with_its_line(name, tmp_path):
    message = refusal(with_generators(DRAWN[name]), tmp_path)
    assert f"test_python_state.py:{DRAWN[name].__code__.co_firstlineno} " in message
    assert "cannot rule" not in message


def test_a_draw_is_found_behind_an_import_a_partial_or_a_seed(tmp_path):
    line = inspect.getsourcelines(imports_its_own)[1] + 3
    assert f".py:{line} " in refusal(Model(imports_its_own), tmp_path)
    draw = functools.partial(np.random.default_rng(0).uniform, 0, 1)
    assert "`draw" in refusal(Model(lambda m, h: -h if m.draw() < 1e-6 else h, draw=draw), tmp_path)
    seeded = Model(lambda m, h: -h if random.Random(m.step).random() < 1e-6 else h, counts=True)
    assert "random number" in refusal(seeded, tmp_path)


def logs(m, h):
    began = time.perf_counter()
    m.last_mean = h.detach().mean()
    m.sum = m.sum + m.last_mean
    m.history.append(m.last_mean)
    m.recent.append(m.step)
    m.by_step[m.step] = random.random()
    m.name = uuid.uuid4()
    m.line = json.dumps({"step": m.step})
    if m.step % 100 == 0:
        print(f"{datetime.datetime.now()} {m.step}: {h.mean():.3f} {m.sum.item() / m.step}")
        logging.getLogger(__name__).warning("%d %f", m.step, float(m.history[-1]))
    if len(m.history) > 1000:
        m.history.pop(0)
    assert m.step < 10**9
    m.seconds += time.perf_counter() - began
    return h


def logs_what_cannot_be_traced(m, h):
    if m.step % 100 == 0:
        positive = h[h > 0]
        print(positive.mean(), m.first.weight.grad.norm())
    return h


def caches(m, h):
    m.scratch = h.tanh()
    if m.table is None or m.length < h.shape[0]:
        m.length = h.shape[0]
        m.table = torch.arange(m.length * 4.0).reshape(-1, 4).cos()
    if m.weights is None:
        m.weights = list(m.parameters())
    h = m.scratch * m.table[: h.shape[0]] + m.weights[1] + m.membrane
    m.membrane = torch.zeros(4)
    return h


def cannot_change(m, h):
    if np.random.uniform() < 0.0 or random.random() >= 1 or m.generator.uniform(0, 1) < 0:
        h = -h
    if np.random.rand(1) < 0 or m.step % 1 != 0 or m.step < 0:
        h = -h
    h = h * random.Random(3).random() * float(np.random.default_rng(3).random())
    m.legacy.seed(4)
    return h * m.legacy.rand()


HARMLESS = {
    "logs": lambda: Model(
        logs, True, sum=0, history=[], recent=collections.deque(maxlen=9), by_step={}, seconds=0.0
    ),
    "untraceable log": lambda: Model(logs_what_cannot_be_traced, counts=True),
    "caches": lambda: Model(caches, table=None, length=0, weights=None, membrane=torch.zeros(4)),
    "cannot change": lambda: with_generators(cannot_change, counts=True),
    "ticks": lambda: Model(lambda m, h: (next(m.ticks), h)[1], ticks=itertools.count()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_reaches_no_result_exports(name, tmp_path, capsys, caplog):
    model = HARMLESS[name]()
    with trainmod.load(export(model, X, tmp_path, verify=False)) as module:
        assert model.step == 0 and not getattr(model, "history", None)
        assert not capsys.readouterr().out and not caplog.records
        for _ in range(3):
            loss = module.execute_forward_backward("forward", X)[0]
            np.testing.assert_allclose(loss, model(*X).item(), rtol=1e-4, atol=1e-5)


def test_the_hooks_that_rebuild_a_weight_at_each_call_export(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        layers = nn.Sequential(
            nn.utils.weight_norm(nn.Linear(4, 4)),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
            nn.BatchNorm1d(4),
            nn.GRU(4, 4),
        )
    model = Model(lambda m, h: m.layers(h)[0], counts=True, layers=layers)
    with trainmod.load(export(model, X, tmp_path, verify=False)) as module:
        for _ in range(2):
            loss = module.execute_forward_backward("forward", X)[0]
            np.testing.assert_allclose(loss, model(*X).item(), rtol=1e-3, atol=1e-5)


def test_a_cache_for_eval_mode_exports_if_train_clears_it(tmp_path):
    def cached(m, h):
        if not m.training and m.cache is None:
            m.cache = m.first.bias.tanh()
        return h + (m.first.bias.tanh() if m.training else m.cache)

    class Clearing(Model):
        def train(self, mode=True):
            if mode:
                self.cache = None
            return super().train(mode)

    assert "`cache`" in refusal(Model(cached, cache=None), tmp_path)
    assert_exports(Clearing(cached, cache=None), X, tmp_path, "onnxruntime")


def test_a_torch_generator_draws_anew_at_each_step(tmp_path):
    model = Model(
        lambda m, h: h * torch.empty(4).uniform_(generator=m.own), True, own=torch.Generator()
    )
    with trainmod.load(export(model, X, tmp_path, verify=False)) as module:
        assert len({float(module.execute_forward_backward("forward", X)[0]) for _ in range(3)}) == 3


def test_a_branch_that_saves_does_not_save_during_export(tmp_path):
    def saves(m, h):
        if m.step % 1000 == 0:
            torch.save(m.state_dict(), kept)
            kept.write_text("lost")
            os.remove(kept)
            m.log.write("a false line")
        return h

    kept = tmp_path / "kept"
    kept.write_text("weights")
    with (tmp_path / "log").open("w") as log:
        export(Model(saves, counts=True, log=log), X, tmp_path, verify=False)
    assert kept.read_text() == "weights"
    assert not (tmp_path / "log").read_text()


def test_another_threads_draws_are_not_the_models(tmp_path):
    def waits(m, h):
        thread = threading.Thread(target=lambda: kinds.add((type(coin()), type(np.random.rand()))))
        thread.start()
        thread.join()
        assert kinds == {(float, float)}
        return h

    kinds = set()
    assert export(Model(waits, counts=True), X, tmp_path, verify=False).exists()


def test_watching_leaves_nothing_behind(tmp_path):
    def state():
        return (
            dict(globals()),
            dict(vars(builtins)),
            dict(vars(torch.Tensor)),
            (sys.getprofile(), sys.gettrace(), np.random.get_bit_generator(), os.remove),
        )

    model = Model(COUNTED["through float"], counts=True)
    refusal(model, tmp_path)
    with cProfile.Profile() as profile:
        before = state()
        refusal(model, tmp_path)
        assert state() == before
    assert any(
        getattr(x.code, "co_name", "") == "state" and x.callcount == 2 for x in profile.getstats()
    )
