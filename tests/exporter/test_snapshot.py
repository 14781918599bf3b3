"""A snapshot names what changed in the Python state around a model, and puts it back."""

import array
import collections
import functools
import itertools
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from trainmod.frontends.torch.snapshot import MISSING, Snapshot, preserved

CALLS = 0


class Slotted:
    __slots__ = ("later", "step")

    def __init__(self):
        self.step = 0


def counter():
    total = 0

    def count(by):
        nonlocal total
        total += by
        return total

    return count


class Holding(nn.Module):
    made = 0

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 2)
        self.encoder.step = 0
        self.helper = (types.SimpleNamespace(seen=[1]),)
        self.slotted = Slotted()
        self.counts = collections.Counter(cat=30, dog=5)
        self.lists = collections.defaultdict(list)
        self.ordered = collections.OrderedDict(a=1, b=2)
        self.recent = collections.deque([1, 2], maxlen=2)
        self.names = {"a"}
        self.table, self.raw, self.packed = np.zeros(2), bytearray(b"a"), array.array("i", [1])
        self.count = functools.partial(counter())
        self.ticks = itertools.count(3, 2)
        self.plain = torch.zeros(2)
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.legacy, self.torch = np.random.RandomState(0), torch.Generator()
        self.log = logging.getLogger("holding")

    def forward(self):
        global CALLS
        CALLS += 1

    def describe(self):
        own = {k: v for k, v in vars(self).items() if k != "_modules"}
        states = self.python.getstate(), self.numpy.bit_generator.state, self.legacy.get_state()
        slots = self.slotted.step, hasattr(self.slotted, "later")
        layer = self.encoder.step, self.encoder.weight, self.encoder.bias.grad
        rest = self.count(0), Holding.made, CALLS, self.torch.get_state().tolist()
        return repr((own, states, slots, layer, rest))


CHANGES = {
    "encoder.step": lambda m: setattr(m.encoder, "step", 1),
    "encoder.weight": lambda m: setattr(m.encoder, "weight", nn.Parameter(torch.ones(1))),
    "encoder.bias.grad": lambda m: m.encoder.bias.sum().backward(),
    "new": lambda m: setattr(m, "new", 1),
    "helper[0].seen[1]": lambda m: m.helper[0].seen.append(2),
    "slotted.step": lambda m: setattr(m.slotted, "step", 1),
    "slotted.later": lambda m: setattr(m.slotted, "later", 1),
    "counts['cat']": lambda m: m.counts.update(["cat"]),
    "lists['x']": lambda m: m.lists["x"].append(1),
    "ordered['a']": lambda m: m.ordered.pop("a"),
    "recent[1]": lambda m: m.recent.pop(),
    "names": lambda m: m.names.add("b"),
    "table": lambda m: m.table.fill(1),
    "raw": lambda m: m.raw.extend(b"b"),
    "packed": lambda m: m.packed.append(2),
    "total": lambda m: m.count(1),
    "ticks": lambda m: next(m.ticks),
    "plain": lambda m: m.plain.add_(1),
    "python": lambda m: m.python.random(),
    "numpy.bit_generator": lambda m: m.numpy.random(),
    "legacy": lambda m: m.legacy.rand(),
    "torch": lambda m: torch.rand(1, generator=m.torch),
    "Holding.made": lambda m: setattr(Holding, "made", 1),
    "CALLS": lambda m: m(),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_is_named_and_undone(path):
    model = Holding()
    before = model.describe()
    with preserved(model, contents=True) as snapshot:
        assert snapshot.changes() == []
        CHANGES[path](model)
        assert model.describe() != before
        assert [slot.path for slot in snapshot.changes()] == [path]
    assert model.describe() == before


def test_a_slot_can_be_set_again_after_a_restore():
    model = Holding()
    with preserved(model) as snapshot:
        model.new = 1
        (slot,) = snapshot.changes()
    assert (slot.before, slot.after) == (MISSING, 1)
    slot.set(7)
    assert model.new == 7


def test_the_walk_stays_out_of_loggers_and_libraries():
    paths = [slot.path for slot in Snapshot(Holding()).slots()]
    assert "log" in paths and not any(path.startswith("log.") for path in paths)
    assert len(paths) < 200
