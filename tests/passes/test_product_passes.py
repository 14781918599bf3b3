"""Merging products, and moving a product's scale, change no result and save the work they say."""

import numpy as np
import pytest

from tests.ir.support import given, kinds, rewritten, weight
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT
from trainmod.passes.merge_products import merge_products
from trainmod.passes.scale_small_factors import scale_small_factors
from trainmod.passes.simplify import simplify


def frozen(*rows):
    rng = np.random.default_rng(0)
    return [ops.constant(rng.standard_normal((n, 256), FLOAT), name=f"w{n}") for n in rows]


def layer(matrices):
    """The outputs, and the terms of the input's gradient."""
    x = given("x", 6, 256)
    outputs = [ops.matmul(x, w, transpose_b=True) for w in matrices]
    terms = [ops.matmul(ops.tanh(y / 50), w) for y, w in zip(outputs[:-1], matrices, strict=False)]
    flipped = ops.transpose(outputs[-1] / 50, (1, 0))
    terms.append(ops.matmul(flipped, matrices[-1], transpose_a=True))
    return outputs, [ops.reshape(term, (2, 3, 256)) for term in terms]


def merged(*results):
    return rewritten(lambda graph: simplify(merge_products(graph)), *results)


def stored(graph):
    return sum(x["array"].size for x in graph if x.op is prims.CONSTANT and x.rank == 2)


def test_frozen_siblings_are_one_product_each_way_and_stored_once():
    outputs, (q, k, v) = layer(frozen(300, 20, 30))
    graph = merged(*outputs, v + given("other", 2, 3, 256) + k + q)
    assert kinds(graph)["matmul"] == 2
    assert stored(graph) == 350 * 256


@pytest.mark.parametrize(
    ("matrices", "more"),
    [
        (frozen(300, 400), lambda matrices, terms: []),
        ([weight("a", 20, 256), weight("b", 30, 256)], lambda matrices, terms: []),
        (frozen(20, 30), lambda matrices, terms: [terms[0]]),
        (frozen(20, 30), lambda matrices, terms: [matrices[0] * given("scale")]),
    ],
    ids=["wide", "trained", "a term is read", "a matrix is read"],
)
def test_other_products_stay_apart(matrices, more):
    outputs, terms = layer(matrices)
    assert kinds(merged(*outputs, terms[0] + terms[1], *more(matrices, terms)))["matmul"] == 4


def scaled_shapes(*results):
    return [x.shape for x in rewritten(scale_small_factors, *results) if x.op is prims.MUL]


def test_an_adapter_is_scaled_where_it_is_thin():
    thin, up = given("thin", 64, 4), weight("up", 256, 4)
    output = ops.reshape(ops.matmul(thin, up, transpose_b=True), (2, 32, 256)) * 2.5
    gradient = ops.reshape(given("gradient", 2, 32, 256) * 2.5, (64, 256))
    backward = ops.matmul(gradient, up), ops.matmul(gradient, thin, transpose_a=True)
    assert scaled_shapes(output, *backward) == [(64, 4), (64, 4), (256, 4)]
    assert scaled_shapes(gradient, *backward) == [(2, 32, 256)]


def test_a_product_that_is_also_read_unscaled_is_not_done_twice():
    product = ops.matmul(given("thin", 64, 4), weight("up", 4, 256))
    assert scaled_shapes(product * 2.5, product) == [(64, 256)]
