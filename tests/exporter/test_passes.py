"""Each rewrite keeps a graph's values, and has the effect that it is there for."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from tests.exporter.test_capture import Around
from trainmod.exporter.assemble import Request, assemble
from trainmod.exporter.calling import Call
from trainmod.exporter.ir import ops
from trainmod.exporter.ir.evaluate import evaluate
from trainmod.exporter.ir.value import FLOAT, INT, Value, walk
from trainmod.exporter.passes import Target
from trainmod.exporter.passes.constants import fold_constants
from trainmod.exporter.passes.early_masks import compare_early
from trainmod.exporter.passes.layout import sink_transposes
from trainmod.exporter.passes.long_sums import stage_long_sums
from trainmod.exporter.passes.row_sums import expand_row_sums
from trainmod.exporter.passes.simplify import simplify
from trainmod.exporter.passes.small_factors import group_small_factors


def given(name, *shape, dtype=FLOAT):
    return Value("input", (), shape, dtype, name=name)


def kinds(roots):
    return Counter(value.op for value in walk(roots))


def rewritten(rewrite, *roots):
    rng = np.random.default_rng(0)
    inputs = [value for value in walk(roots) if value.op == "input"]
    feeds = {x["name"]: rng.uniform(0, 5, x.shape).astype(x.dtype) for x in inputs}
    results = rewrite(list(roots))
    for ours, expected in zip(evaluate(results, feeds), evaluate(roots, feeds), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5, strict=True)
    return results


def random_step(rng, x, pool):
    axis = int(rng.integers(x.rank))
    size = x.shape[axis]
    start = int(rng.integers(size))
    twin = next(y for y in pool if y.shape == x.shape)
    steps = [
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.reshape(x, rng.permutation(x.shape)),
        lambda: ops.reshape(x, (*x.shape[:axis], -1)),
        lambda: ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])),
        lambda: ops.expand(x, (2, *(3 if n == 1 else n for n in x.shape))),
        lambda: ops.slice_(x, axis, start, int(rng.integers(size - start)) + 1),
        lambda: ops.pad_axis(x, axis, *map(int, rng.integers(2, size=2))),
        lambda: ops.concat([x, twin, x], axis),
        lambda: ops.concat([ops.with_rank(y, x.rank + 1) for y in (x, twin, x)], 0),
        lambda: ops.reshape(ops.slice_(x, 0, x.shape[0] - 1, 1), x.shape[1:] or (1,)),
        lambda: ops.add(x, twin),
        lambda: ops.mul(x, ops.reduce("mean", twin, [axis])),
        lambda: ops.reduce("amax", x, [axis]),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("rewrite", [simplify, sink_transposes])
def test_random_chains_of_moves_keep_their_values(rewrite):
    for seed in range(400):
        rng, pool = np.random.default_rng(seed), [given("x", 2, 1, 3, 4)]
        while len(pool) < 8:
            pool.append(random_step(rng, pool[-1], pool))
        rewritten(rewrite, pool[-1], pool[4])


def test_equal_values_are_merged_and_transposes_join_products():
    x = given("x", 3, 4)
    products = [ops.matmul(ops.transpose(ops.exp(x), (1, 0)), ops.mul(ops.exp(x), 1)) for _ in "ab"]
    assert kinds(rewritten(simplify, *products)) == {"input": 1, "exp": 1, "matmul": 1}


def test_transposes_around_element_wise_work_cancel():
    image = ops.move_axis(given("x", 2, 5, 5, 3), -1, 1)
    shifted = ops.tanh(ops.sub(image, ops.reduce("mean", image, (0, 2, 3))))
    assert not kinds(rewritten(sink_transposes, ops.move_axis(shifted, 1, -1)))["transpose"]


@pytest.mark.parametrize(("rows", "count"), [(300, 40), (9000, 1100)])
def test_an_embeddings_gradient_is_not_scattered_into_its_table(rows, count):
    total = ops.add_rows(
        ops.full((rows, 3), 0.0), given("i", count, dtype=INT), given("g", count, 3)
    )
    results = walk(rewritten(expand_row_sums, total))
    assert not [value for value in results if value.op == "add_rows" and value.shape[0] == rows]


def test_a_comparison_runs_as_soon_as_it_can():
    a, b = ops.exp(given("x", 9)), ops.neg(given("y", 9))
    late = ops.tanh(ops.maximum(a, b))
    order = [
        value.op for value in walk(rewritten(compare_early, ops.where(ops.lt(a, b), late, 0.0)))
    ]
    assert order.index("lt") < order.index("maximum")


def test_no_long_sum_is_left():
    sums = [
        ops.reduce("sum", given("x", 300, 100), (0, 1)),
        ops.reduce("mean", given("y", 30000), [0]),
    ]
    for value in walk(rewritten(stage_long_sums, *sums)):
        if value.op in ("sum", "mean"):
            assert np.prod([value.inputs[0].shape[axis] for axis in value["axes"]]) <= 300


def test_small_factors_are_multiplied_first():
    (product,) = rewritten(
        group_small_factors, ops.mul(ops.mul(given("x", 9, 9), 2.0), given("y", 9, 1))
    )
    assert [x.shape for x in product.inputs] == [(9, 9), (9, 1)]


def test_a_weight_is_folded_only_if_nothing_else_reads_it():
    weight = ops.constant(np.random.default_rng(0).random((99, 99)), FLOAT, name="w")
    assert kinds(rewritten(fold_constants, ops.exp(weight))) == {"constant": 1}
    assert kinds(rewritten(fold_constants, ops.exp(weight), ops.neg(weight)))["constant"] == 1


def training_step(model, x):
    request = Request(Call(model, (x,), (), None), None, None)
    program = assemble({"forward": request}, Target(channels_last=False), bounded=False)
    return program.methods["forward"].training_results


def test_frozen_layers_cost_no_backward_work():
    model = Around(torch.tanh)
    assert kinds(training_step(model, torch.randn(5, 4)))["matmul"] == 5
    model.first.requires_grad_(False)
    assert kinds(training_step(model, torch.randn(5, 4)))["matmul"] == 3


def test_a_gelus_output_is_not_held_for_the_backward_pass():
    values = walk(training_step(Around(nn.GELU()), torch.randn(5, 4)))
    (gelu,) = (value for value in values if value.op == "gelu")
    assert sum(gelu in value.inputs for value in values) == 1
    assert kinds(values)["erf"] == 1


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = (
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval().requires_grad_(False)
        )
        self.trained = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        return self.trained(self.frozen(x)).square().sum()


def test_a_frozen_convolution_takes_in_its_batch_norm_and_a_relu_follows_its_pool():
    values = walk(training_step(Convolutional(), torch.randn(2, 3, 12, 12)))
    (conv,) = (value for value in values if value.op == "conv")
    assert {value.op for value in values if conv in value.inputs} <= {"reshape", "transpose"}
    assert [np.prod(value.shape) for value in values if value.op == "clamp"] == [2 * 8 * 4 * 4]
