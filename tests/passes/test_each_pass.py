"""Each rewrite keeps a graph's values, and has the effect that it is there for."""

import functools

import numpy as np
import pytest

from tests.ir.support import given, kinds, rewritten, unpooled, weight, window
from trainmod.ir import ops, random
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, INT
from trainmod.passes.absorb_scale_and_shift import absorb_scale_and_shift
from trainmod.passes.expand_draws import expand_draws
from trainmod.passes.expand_image_operators import expand_image_operators
from trainmod.passes.expand_row_sums import expand_row_sums
from trainmod.passes.fold_constants import fold_constants
from trainmod.passes.group_small_factors import group_small_factors
from trainmod.passes.pool_first import pool_first
from trainmod.passes.prefer_channels_last import prefer_channels_last
from trainmod.passes.recompute_gelu import recompute_gelu
from trainmod.passes.schedule_masks_early import schedule_masks_early
from trainmod.passes.simplify import simplify
from trainmod.passes.sink_transposes import sink_transposes
from trainmod.passes.stage_long_sums import stage_long_sums
from trainmod.passes.target import Target

IMAGE = given("image", 2, 3, 6, 6)


def frozen(*shape):
    return ops.constant(np.random.default_rng(0).standard_normal(shape), FLOAT)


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
        lambda: x + twin,
        lambda: x * ops.reduce(prims.MEAN, twin, [axis]),
        lambda: ops.reduce(prims.AMAX, x, [axis]),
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
    products = [ops.matmul(ops.transpose(ops.exp(x), (1, 0)), ops.exp(x) * 1) for _ in "ab"]
    assert kinds(rewritten(simplify, *products)) == {"input": 1, "exp": 1, "matmul": 1}


def test_transposes_around_element_wise_work_cancel():
    image = ops.move_axis(given("x", 2, 5, 5, 3), -1, 1)
    shifted = ops.tanh(image - ops.reduce(prims.MEAN, image, (0, 2, 3)))
    assert not kinds(rewritten(sink_transposes, ops.move_axis(shifted, 1, -1)))["transpose"]


@pytest.mark.parametrize(("rows", "count"), [(300, 40), (9000, 1100)])
def test_an_embeddings_gradient_is_not_scattered_into_its_table(rows, count):
    total = ops.add_rows(
        ops.full((rows, 3), 0.0), given("i", count, dtype=INT), given("g", count, 3)
    )
    results = rewritten(expand_row_sums, total)
    assert not [value for value in results if value.op is prims.ADD_ROWS and value.shape[0] == rows]


def test_a_comparison_runs_as_soon_as_it_can():
    a, b = ops.exp(given("x", 9)), -given("y", 9)
    late, mask = ops.tanh(ops.maximum(a, b)), a < b
    order = rewritten(schedule_masks_early, late, mask).schedule
    assert order.index(mask) == order.index(b) + 1 < order.index(late)


def test_no_long_sum_is_left():
    sums = [
        ops.reduce(prims.SUM, given("x", 300, 100), (0, 1)),
        ops.reduce(prims.MEAN, given("y", 30000), [0]),
    ]
    for value in rewritten(stage_long_sums, *sums):
        if value.op in (prims.SUM, prims.MEAN):
            assert np.prod([value.inputs[0].shape[axis] for axis in value["axes"]]) <= 300


def test_small_factors_are_multiplied_first():
    (product,) = rewritten(group_small_factors, given("x", 9, 9) * 2.0 * given("y", 9, 1)).results
    assert [x.shape for x in product.inputs] == [(9, 9), (9, 1)]


def test_a_weight_is_folded_only_if_nothing_else_reads_it():
    weight = ops.constant(np.random.default_rng(0).random((99, 99)), FLOAT, name="w")
    assert kinds(rewritten(fold_constants, ops.exp(weight))) == {"constant": 1}
    assert kinds(rewritten(fold_constants, ops.exp(weight), -weight))["constant"] == 1


@pytest.mark.parametrize("coarse", [False, True])
def test_a_draw_is_written_out_as_its_hash(coarse):
    draw, state = random.uniform(12345, (7, 100), coarse), np.array([9, 2**23, 77, 1], FLOAT)
    feeds = {draw.inputs[0]["name"]: state}
    expanded = expand_draws(Graph.of([draw])).results
    np.testing.assert_array_equal(evaluate(expanded, feeds), evaluate([draw], feeds))


def test_a_frozen_convolution_takes_in_a_scale_and_a_shift():
    y = window(prims.CONV, IMAGE, frozen(4, 3, 2, 2))
    scale, shift = frozen(1, 4, 1, 1), frozen(1, 4, 1, 1) + 1
    (result,) = rewritten(absorb_scale_and_shift, (y + shift) * scale + shift).results
    assert result.op is prims.CONV
    assert rewritten(absorb_scale_and_shift, y * scale, y).results[0].op is prims.MUL


def test_image_operators_can_have_their_channels_last():
    pooled = window(prims.MAX_POOL, window(prims.CONV, IMAGE, frozen(4, 3, 2, 2), frozen(4)))
    graph = rewritten(prefer_channels_last, pooled)
    assert [x.shape for x in graph if x.attrs.get("channels_last")] == [(2, 5, 5, 4), (2, 4, 4, 4)]


def test_only_what_training_changes_is_expanded():
    kept = window(prims.MAX_POOL, window(prims.CONV, IMAGE, frozen(4, 3, 2, 2)))
    pooled = window(prims.MAX_POOL, window(prims.CONV, kept, weight("w", 5, 4, 2, 2)))
    expand = functools.partial(expand_image_operators, target=Target(channels_last=False))
    graph = rewritten(expand, pooled, unpooled(given("g", *pooled.shape), pooled))
    assert kinds(graph)["conv"] == kinds(graph)["max_pool"] == 1


def test_a_relu_and_a_bias_follow_their_pool_in_both_passes():
    relu = ops.clamp(IMAGE + weight("bias", 1, 3, 1, 1), 0)
    pooled = window(prims.MAX_POOL, relu, stride=2)
    gradient = ops.where(relu <= 0.0, 0.0, unpooled(given("g", *pooled.shape), pooled))
    graph = rewritten(pool_first, pooled, gradient, ops.reduce(prims.SUM, gradient, (0, 2, 3)))
    assert [x.op for x in graph if x.shape == IMAGE.shape] == [prims.INPUT, prims.MAX_POOL_GRADIENT]
    assert rewritten(pool_first, pooled, relu).results == (pooled, relu)


def test_a_gelus_output_is_not_held_for_the_backward_pass():
    x, gradient = given("x", 5, 4), given("g", 5, 3)
    y = ops.gelu(x, approximate=False)
    products = ops.matmul(y, weight("w", 4, 3)), ops.matmul(y, gradient, transpose_a=True)
    assert rewritten(recompute_gelu, *products, ops.normal_cdf(x)).uses()[y] == 1
    assert rewritten(recompute_gelu, *products).uses()[y] == 2
