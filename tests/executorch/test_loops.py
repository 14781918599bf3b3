"""Loops as jumps, and the memory that their steps share. The NumPy evaluator is the oracle."""

import itertools
import random

import numpy as np
import pytest

from tests.exporter.graphs import Case
from trainmod.backends.executorch.format import container
from trainmod.errors import ExportError
from trainmod.ir import dims, loops, ops
from trainmod.ir.value import FLOAT, INT

T, B = dims.symbol("t", 5), dims.symbol("b", 8)
FROZEN = ops.constant(np.linspace(-0.1, 0.1, 64 * 64, dtype=FLOAT).reshape(64, 64))


def rows(x, start, count):
    return ops.slice_(x, 0, start, count)


def joined(*xs):
    return ops.concat(xs, 0)


def inner_loop(a, b, x, w):
    (last,), (stack,) = loops.scan(lambda s, e: ([ops.tanh(s[0] + e[0] * b)], s), [w], [x], 8)
    return [last + a, ops.reshape(rows(stack, 3, 1), b.shape)], [stack]


def joins_state(a, b, x, w):
    both = joined(a, x, w * 2, b) * 0.5
    return [rows(both, 4, 8), rows(both, 20, 8)], [joined(x * 2, a)]


# (two parts of the state, an entry, a shared tensor), all [8, 64] -> (the next state, the outputs)
STEPS = {
    "in place": lambda a, b, x, w: ([a + x, b * w], []),
    "read after its next value": lambda a, b, x, w: ([a + x, a * b], [a, b]),
    "swapped": lambda a, b, x, w: ([b, a], [a + x]),
    "kept, and twice the same": lambda a, b, x, w: ([a, a], [b, b, x, w]),
    "one value for both": lambda a, b, x, w: ([y := a + b + x, y], [y]),
    "from outside": lambda a, b, x, w: ([w, x], [a - b]),
    "a number": lambda a, b, x, w: ([ops.full(a.shape, 2), a], [ops.full(a.shape, 3), b]),
    "shared and last read in the step": lambda a, b, x, w: ([ops.exp(w) * x, a + b], []),
    "frozen weight": lambda a, b, x, w: ([ops.tanh(ops.matmul(a, FROZEN) + x), b + a], [a]),
    "selection": lambda a, b, x, w: ([ops.where(x < w, a, b), ops.where(w < 0, x, a)], [x < a]),
}
FIXED_STEPS = {
    "shifted": lambda a, b, x, w: ([joined(rows(a, 1, 7), rows(x, 0, 1)), a], [b]),
    "joined": joins_state,
    "transposed": lambda a, b, x, w: ([ops.reshape(ops.transpose(a, (1, 0)), a.shape), x], [a]),
    "nested": inner_loop,
}


def scanned(case, step, steps, batch, reverse=False):
    a, b, w = (case.floats(batch, 64) for _ in range(3))
    xs = case.floats(steps, batch, 64)
    lasts, stacks = loops.scan(
        lambda s, e: step(*s, *e, w), [a * 2, b], [xs], steps, reverse=reverse
    )
    return [*lasts, *stacks]


def check(case, found, folder, *, with_long_loop=True):
    if with_long_loop:  # which keeps the others from being unrolled
        xs = case.floats(2000)
        found["long"], _ = loops.scan(
            lambda s, e: ([s[0] * 0.5 + e[0]], []), [case.floats()], [xs], 2000
        )
    named = {f"{name} {i}": x for name, xs in found.items() for i, x in enumerate(xs)}
    case.check(named, folder, atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "batch", "reverse"), [(5, 8, False), (T, 8, True), (T, B, False), (1, B, True)]
)
def test_each_kind_of_step(steps, batch, reverse, tmp_path):
    case = Case("executorch", {"t": 5, "b": 8})
    case.floats(T, B)
    table = STEPS | FIXED_STEPS if batch == 8 else STEPS
    found = {name: scanned(case, step, steps, batch, reverse) for name, step in table.items()}
    check(case, found, tmp_path)


@pytest.mark.parametrize(("steps", "has_jumps"), [(5, False), (500, True)])
def test_only_short_loops_are_unrolled(steps, has_jumps, tmp_path):
    case = Case("executorch")
    found = {name: scanned(case, STEPS[name], steps, 8) for name in ("swapped", "selection")}
    check(case, found, tmp_path, with_long_loop=False)
    plan = container.read((tmp_path / "graph.pte").read_bytes(), "graph").plans[0]
    kinds = {x["instr_args"][0] for x in plan["chains"][0]["instructions"]}
    assert ("JumpFalseCall" in kinds) == has_jumps


def test_state_that_is_joined_whole_numbers_and_empty_tensors(tmp_path):
    case = Case("executorch")
    state = [case.floats(4), case.floats(8), ops.constant(0, INT), case.floats(0, 3)]

    def step(state, entries):
        (half, _, count, empty), (x, n) = state, entries
        return [x, joined(half, x * 2), count + n, empty * 2], [count, empty, state[1]]

    lasts, stacks = loops.scan(step, state, [case.floats(6, 4), ops.arange(6)], 6)
    check(case, {"last": lasts, "stack": stacks, "both": [joined(stacks[0], stacks[0])]}, tmp_path)


@pytest.mark.parametrize("batch", [1, 3])
def test_products_with_few_columns(batch, tmp_path):
    case = Case(
        "executorch",
    )
    w, found = case.floats(64, 64) * 0.1, {}
    for flip_a, flip_b in itertools.product((False, True), repeat=2):

        def step(state, entries, flip_a=flip_a, flip_b=flip_b):
            h = ops.transpose(state[0], (1, 0)) if flip_b else state[0]
            products = (
                ops.matmul(a, h, transpose_a=flip_a, transpose_b=flip_b) for a in (w, FROZEN)
            )
            return [ops.tanh(sum(products, entries[0]))], []

        first, xs = case.floats(64, batch), case.floats(4, 64, batch)
        found[flip_a, flip_b], _ = loops.scan(step, [first], [xs], 4)
    check(case, found, tmp_path)


def test_a_loop_may_have_no_steps_and_then_some(tmp_path):
    case = Case("executorch", {"t": 1})
    xs, first = case.floats(T, 3), case.floats(3)
    rest = rows(xs, 1, T - 1)
    (last,), _ = loops.scan(lambda s, e: ([s[0] + e[0]], []), [first], [rest], T - 1, reverse=True)
    with case.load([last], tmp_path) as module:
        for steps in (1, 4, 1, 2):
            batch = [np.ones((steps, 3), FLOAT), np.zeros(3, FLOAT)]
            assert module.execute_forward_backward("forward", batch)[0].tolist() == [steps - 1] * 3


def test_more_instructions_than_the_runtime_allows_are_refused(tmp_path):
    case = Case("executorch")
    xs = case.given(np.zeros(3_000_000, bool))
    (last,), _ = loops.scan(lambda s, e: ([s[0] ^ e[0]], []), [case.given(True)], [xs], 3_000_000)
    with pytest.raises(ExportError, match="stops a call after 10,000,000"):
        case.load([last], tmp_path)


def random_step(seed):
    def step(*values):
        draw, values = random.Random(seed), list(values)
        moves = [
            lambda x, y: x,
            lambda x, y: x + y,
            lambda x, y: ops.tanh(x),
            lambda x, y: ops.reshape(ops.reshape(x, (64, 8)) * 0.5, x.shape),
            lambda x, y: rows(joined(x, y), draw.choice((0, 3, 8)), 8),
            lambda x, y: joined(rows(x, 2, 4), ops.tanh(rows(y, 0, 4))),
        ]
        for _ in range(draw.randrange(8)):
            values.append(draw.choice(moves)(*draw.choices(values, k=2)))
        return draw.choices(values[-5:], k=2), draw.choices(values, k=draw.randrange(3))

    return step


@pytest.mark.thorough
def test_random_steps(tmp_path):
    case, found = Case("executorch"), {}
    for seed in range(300):
        a, b, *stacks = scanned(case, random_step(seed), 3, 8, reverse=seed % 2 == 1)
        found[seed] = [joined(a, b), *stacks] if seed % 3 else [a * 2, b, *stacks]
    check(case, found, tmp_path)
