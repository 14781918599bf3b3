"""Every primitive against the evaluator, on every backend and each side of a choice of kernels."""

import itertools
import math

import numpy as np
import pytest

import trainmod
from tests.exporter.graphs import Case
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import BOOL, FLOAT, INT, Value
from trainmod.passes.simplify import simplify

N = dims.symbol("n", 19)
SHAPES = {"small": (2, 3, 4), "large": (20, 33, 40), "dynamic": (N, 33, 40), "inner": (20, 33, N)}
LARGEST = float(np.finfo(FLOAT).max)
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e-20, -1e-20, 0.5, 100, -100, 1e20]
SPECIAL += [1e33, -1e33, LARGEST, -LARGEST, 2.5]


@pytest.fixture
def graph(backend):
    return Case(backend, {"n": 19})


@pytest.fixture(params=SHAPES.values(), ids=SHAPES)
def shape(request):
    return request.param


def by_name(primitives):
    return sorted(primitives, key=str)


def elementwise(a, b):
    results = {op: ops.unary(op, a) for op in by_name(prims.UNARY)}
    for op in (
        prims.ADD,
        prims.SUB,
        prims.MUL,
        prims.DIV,
        prims.MAXIMUM,
        prims.MINIMUM,
        *by_name(prims.COMPARISONS),
    ):
        results[op] = ops.binary(op, a, b)
        results[f"{op} 0"] = ops.binary(op, a, 0.0)
        results[f"0.5 {op}"] = ops.binary(op, 0.5, b)
    for op in by_name(prims.COMPARISONS):
        condition = ops.binary(op, a, b)
        results[f"where {op}"] = ops.where(condition, a, b)
        results[f"where {op} else 0"] = ops.where(condition, b, 0.0)
        results[f"where {op} 0"] = ops.where(ops.binary(op, a, 0.0), 0.0, b)
        results[f"where 2 {op}"] = ops.where(ops.binary(op, 2.0, a), b, -math.inf)
        results[f"count {op}"] = ops.cast(ops.binary(op, a, 0.5), FLOAT)
    is_outside = (a <= 0.0) | (a >= 6.0)
    b_wins = (a < b) | ops.unary(prims.ISNAN, b)
    return results | {
        "relu's gradient": ops.where(ops.clamp(a, 0) <= 0.0, 0.0, b),
        "relu6's gradient": ops.where(is_outside, 0.0, b),
        "not outside": ops.where(~is_outside, b, 0.0),
        "both": ops.where((a <= 1.0) & (b >= 0.0), a, b),
        "winner": ops.where(b_wins, b, 0.0),
        "loser": ops.where(b_wins, 0.0, b),
        "pow": abs(a) ** b,
        "relu": ops.clamp(a, 0),
        "relu6": ops.clamp(a, 0, 6),
        "at most": ops.clamp(a, high=-0.5),
    }


def test_elementwise(graph, shape, tmp_path):
    a, b = graph.floats(*shape), graph.floats(*shape)
    results = elementwise(a, b) | {"gelu": ops.gelu(a, False), "gelu tanh": ops.gelu(a, True)}
    graph.check(results, tmp_path)


@pytest.mark.parametrize("repeats", [1, 100])
def test_elementwise_keeps_nan_and_infinity(graph, repeats, tmp_path):
    pairs = np.array(list(itertools.product(SPECIAL, SPECIAL)) * repeats, FLOAT)
    results = elementwise(graph.given(pairs[:, 0].copy()), graph.given(pairs[:, 1].copy()))
    graph.check(results, tmp_path, atol=1e-37)


@pytest.mark.parametrize("piece", [25, 4000], ids=["small", "large"])
def test_tails_have_a_small_relative_error(graph, piece, tmp_path):
    sizes = np.geomspace(1e-36, 3e38, 300), np.linspace(0.1, 87, 300), 1 - 0.5 ** np.arange(1, 25)
    points = np.concatenate([sign * size for sign in (1, -1) for size in sizes]).astype(FLOAT)
    # A small tensor takes other kernels, and a sample of the points.
    results = {}
    for i, part in enumerate([points] if piece > len(points) else [points[i::50] for i in (3, 9)]):
        x = graph.given(part.copy())
        results |= {f"{op} {i}": ops.unary(op, x) for op in by_name(prims.UNARY)}
        results[f"pow {i}"] = abs(x) ** 0.3
        scores = ops.pad_axis(ops.along(-abs(x), 0, 2), 1, 0, 1)
        results[f"softmax {i}"] = ops.softmax(scores)
        results[f"log_softmax {i}"] = ops.slice_(ops.softmax(scores, prims.LOG_SOFTMAX), 1, 0, 1)
    graph.check(results, tmp_path, atol=1e-37)


@pytest.mark.parametrize("repeats", [1, 100])
def test_gelu_keeps_nan_and_huge_numbers(graph, repeats, tmp_path):
    x = graph.given(np.array([np.nan, 1e33, -1e33, 1e12, -1e12, 30, -30, 0] * repeats, FLOAT))
    graph.check({str(tanh): ops.gelu(x, tanh) for tanh in (False, True)}, tmp_path)


@pytest.mark.parametrize("repeats", [1, 40])
def test_every_order_of_special_values_along_an_axis(graph, repeats, tmp_path):
    rows = list(itertools.product([np.nan, np.inf, -np.inf, -LARGEST, 0, 1], repeat=3))
    values, results = np.repeat(np.array(rows, FLOAT), repeats, 1), {}
    for axis, x in enumerate([graph.given(values.T.copy()), graph.given(values)]):
        results |= {f"{op} {axis}": ops.reduce(op, x, [axis]) for op in (prims.AMAX, prims.AMIN)}
        tame = ops.where(ops.eq(x, -LARGEST), -2.0, x)
        results |= {f"{op} {axis}": ops.reduce(op, tame, [axis]) for op in (prims.SUM, prims.MEAN)}
        results[f"argmax {axis}"] = ops.argmax(x, axis)
        results[f"cumsum {axis}"] = ops.cumsum(tame, axis)
    results |= {op: ops.softmax(x, op) for op in (prims.SOFTMAX, prims.LOG_SOFTMAX)}
    results["of all"] = ops.reduce(prims.AMAX, x, [0, 1])
    ordered = ops.where(ops.unary(prims.ISNAN, x), 2.0, x)
    results["topk"] = ops.gather(ordered, ops.topk(ordered, 2), 1)
    for name, y in (("pool", x), ("pool of relu", ops.clamp(x, 0))):
        image = ops.reshape(ops.transpose(y, (1, 0)), (1, 3, repeats, len(rows)))
        results[name] = window(graph, prims.MAX_POOL, image, (), (3, repeats), (1, 1), 0, 1)
        results[f"padded {name}"] = window(graph, prims.MAX_POOL, image, (), (2, 2), (1, 1), 1, 1)
    graph.check(results, tmp_path)


def test_products_pools_and_reductions_keep_nan_and_infinity(graph, tmp_path):
    results = {}
    for place in (0, 1, 17, 39):
        values = graph.random.standard_normal((30, 24, 40), FLOAT)
        values[0, 0, place], values[2, 3, place], values[5, place // 2, 7] = np.nan, -np.inf, np.nan
        values[7] = -np.inf
        x = graph.given(values)
        rows = ops.reshape(x, (720, 40))
        weight = ops.constant(graph.random.random((40, 40), FLOAT))
        kernels = ops.constant(graph.random.random((8, 2, 2, 40), FLOAT))
        image = ops.reshape(x, (3, 10, 24, 40))
        found = {op: ops.reduce(op, x, [2]) for op in (prims.SUM, prims.AMAX, prims.AMIN)} | {
            "amax 1": ops.reduce(prims.AMAX, x, [1]),
            "sum 1": ops.reduce(prims.SUM, x, [1]),
            "softmax": ops.softmax(x),
            "log_softmax": ops.softmax(x, prims.LOG_SOFTMAX),
            "linear": ops.clamp(ops.matmul(rows, weight), 0, 6),
            "matmul": ops.matmul(rows, ops.exp(weight)),
            "conv": ops.clamp(
                window(graph, prims.CONV, image, (kernels,), (2, 2), (1, 1), 0, 1), 0, 6
            ),
            "max_pool": window(graph, prims.MAX_POOL, image, (), (2, 2), (2, 2), 0, 1),
        }
        results |= {f"{name} at {place}": value for name, value in found.items()}
    graph.check(results, tmp_path)


def test_broadcasting(graph, shape, tmp_path):
    results = {}
    for kept in itertools.product((False, True), repeat=3):
        part = [size if keep else 1 for size, keep in zip(shape, kept, strict=True)]
        rest = [1 if keep else size for size, keep in zip(shape, kept, strict=True)]
        for kind, draw in (("float", graph.floats), ("int", lambda *s: graph.integers(1, 9, *s))):
            a, b, whole = draw(*part), draw(*rest), draw(*shape)
            for op in (prims.SUB, prims.MUL, prims.LE, prims.MAXIMUM, prims.DIV):
                for i, pair in enumerate(
                    [(a, b), (a, whole), (whole, a), (draw(*part[1:]), whole)]
                ):
                    results[f"{kind} {op} {kept} {i}"] = ops.binary(op, *pair)
            results[f"{kind} where {kept}"] = ops.where(a < 1, b, whole)
            results[f"{kind} expand {kept}"] = ops.expand(a, shape)
    graph.check(results, tmp_path)


def test_integers_are_exact(graph, shape, tmp_path):
    a, b = graph.integers(-(2**62), 2**62, *shape), graph.integers(1, 2**20, *shape)
    yes, no = graph.integers(0, 2, *shape, dtype=BOOL), graph.integers(0, 2, *shape, dtype=BOOL)
    results = {
        op: ops.binary(op, a, b)
        for op in (prims.ADD, prims.SUB, prims.AND, prims.OR, prims.XOR, prims.MINIMUM)
    }
    results |= {f"bool {op}": ops.binary(op, yes, no) for op in (prims.AND, prims.OR, prims.XOR)}
    results |= {op: ops.unary(op, a) for op in (prims.NEG, prims.ABS, prims.SIGN)}
    results |= {op: ops.binary(op, a, a + (b & 1)) for op in prims.COMPARISONS}
    close = (b & 3) * (2**31 + 1) + ((a & 3) + 2**60)
    for op, axes in itertools.product(
        (prims.SUM, prims.PROD, prims.AMAX, prims.AMIN), ([0], [2], [0, 1, 2])
    ):
        results |= {f"{op} {axes} {i}": ops.reduce(op, x, axes) for i, x in enumerate((a, close))}
    results |= {f"argmax {axis}": ops.argmax(close, axis) for axis in range(3)}
    index = b & 1
    results |= {
        "mul": b * (2**40 + 1),
        "trunc_div": ops.trunc_div(a, b),
        "by negative": ops.trunc_div(a, -b),
        "by power of two": ops.trunc_div(a & (2**32 - 1), 256),
        "signed by power of two": ops.trunc_div(a, 256),
        "where": ops.where(yes, a, b),
        "cumsum": ops.cumsum(close, 1),
        "maximum": ops.maximum(close, 2**60 + 2**32),
        "topk": ops.gather(close, ops.topk(close, 2), 2),
        "scatter_add": ops.scatter(a, index, close, 1, add=True),
        "pad": ops.pad_axis(a, 1, 1, 0, 2**60 + 1),
        "full": ops.full(shape, 2**60 + 1, INT),
    }
    graph.check(results, tmp_path)


def test_casts(graph, shape, tmp_path):
    dtypes = [np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "f4")]
    results = {}
    for source in dtypes:
        x = graph.integers(0 if source.kind != "i" else -128, 128, *shape, dtype=source)
        results |= {f"{source} {target}": ops.cast(x, target) for target in dtypes}
    results["fractions"] = ops.cast(graph.floats(*shape) * 5.0, INT)
    graph.check(results, tmp_path)


def test_along_axes(graph, shape, tmp_path):
    x = graph.floats(*shape)
    results = {"softmax": ops.softmax(x), "log_softmax": ops.softmax(x, prims.LOG_SOFTMAX)}
    for count in (1, 2, 3):
        for axes, op in itertools.product(
            itertools.combinations(range(3), count), prims.REDUCTIONS
        ):
            operand = x * 0.01 + 1.0 if op is prims.PROD else x
            results[f"{op} {axes}"] = ops.reduce(op, operand, axes)
    for axis in range(3):
        results[f"argmax {axis}"] = ops.argmax(ops.floor(x), axis)
        results[f"cumsum {axis}"] = ops.cumsum(x, axis)
    graph.check(results | {"topk": ops.topk(x, 2)}, tmp_path, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("dtype", [FLOAT, INT, BOOL], ids=str)
def test_moving_data(graph, shape, dtype, tmp_path):
    x, y = (graph.integers(0, 2 if dtype == BOOL else 999, *shape, dtype=dtype) for _ in "xy")
    results = {f"transpose {p}": ops.transpose(x, p) for p in itertools.permutations(range(3))}
    for axis, size in enumerate(shape):
        results |= {
            f"head {axis}": ops.slice_(x, axis, 0, 1),
            f"tail {axis}": ops.slice_(x, axis, 1, size - 1),
            f"last {axis}": ops.slice_(x, axis, size - 1, 1),
            f"stride {axis}": ops.slice_(x, axis, 1, dims.floor_div(size, 2), 2),
            f"view {axis}": ops.slice_(x + y, axis, 1, size - 1) + 1,
            f"two {axis}": ops.concat([x, y], axis),
            f"many {axis}": ops.concat([x, y, ops.slice_(x, axis, 0, 1)] * 4, axis),
            f"pad {axis}": ops.pad_axis(x, axis, 1, 2, 1),
            f"pad by size {axis}": ops.pad_axis(x, axis, shape[0], 0),
        }
    deep = ops.reshape(graph.integers(0, 2, 2**8, shape[0], dtype=dtype), (2,) * 8 + shape[:1])
    results |= {
        "reshape": ops.reshape(x, (-1, shape[1])),
        "deep transpose": ops.transpose(deep, (8, 7, 6, 5, 4, 3, 2, 1, 0)),
        "deep sum": deep + ops.slice_(deep, 3, 0, 1),
        "full": ops.full(shape, 1, dtype),
        "arange": ops.arange(shape[0]),
        "size": ops.as_value(shape[0] * shape[2] + 1, INT),
        "an input": x,
        "it again": x,
    }
    graph.check(results, tmp_path)


def test_indexing(graph, shape, tmp_path):
    x, results = graph.floats(*shape), {}
    for axis in range(3):
        index = ops.check(graph.integers(0, 2, *shape), shape[axis])
        one = ops.slice_(index, axis, 0, 1)
        results |= {
            f"take {axis}": ops.take(x, graph.integers(0, 2, 5), axis),
            f"take fixed {axis}": ops.take(x, ops.constant([1, 0, 1]), axis),
            f"gather {axis}": ops.gather(x, index, axis),
            f"scatter_add {axis}": ops.scatter(x, index, ops.exp(x), axis, add=True),
            f"scatter {axis}": ops.scatter(x, one, ops.slice_(x, axis, 1, 1), axis, add=False),
        }
    for rows in (7, 3000):
        index, source = graph.integers(0, 7, shape[0] * 9), graph.floats(shape[0] * 9, 100)
        index = index * (rows // 7)
        results[f"add_rows {rows}"] = ops.add_rows(graph.floats(rows, 100), index, source)
        results[f"to zeros {rows}"] = ops.add_rows(ops.full((rows, 100), 0.0), index, source)
    graph.check(results, tmp_path)


@pytest.mark.parametrize("wrong", [-1, 19, 2**40, -(2**63)])
@pytest.mark.parametrize("size", [19, N], ids=["fixed", "dynamic"])
def test_an_index_out_of_range_fails_the_run_and_nothing_else(graph, size, wrong, tmp_path):
    x, index = graph.floats(size, 4), graph.given([3, 18])
    with graph.load([ops.take(x, ops.check(index, size), 0)], tmp_path) as module:
        with pytest.raises(trainmod.InputError, match="out of range") as caught:
            module.execute_forward_backward("forward", (graph.feeds["x0"], [3, wrong]))
        assert "0x" not in str(caught.value)
        (taken,) = module.execute_forward_backward("forward", graph.feeds)
    np.testing.assert_array_equal(taken, graph.feeds["x0"][[3, 18]])


@pytest.mark.parametrize("batch", [(), (3,), (2, N)], ids=str)
def test_matmul(graph, batch, tmp_path):
    results = {}
    sizes = [(1, 2, 10), (5, 1, 3), (32, 200, 150), (150, 32, 2), (N, 40, 7), (40, N, 50)]
    for (m, k, n), flip_a, flip_b in itertools.product(sizes, (False, True), (False, True)):
        a = graph.floats(*batch, *((k, m) if flip_a else (m, k)))
        b = graph.floats(*batch, *((n, k) if flip_b else (k, n)))
        sides = {"free": (a, b)}
        if dims.is_static(*b.shape):
            sides["fixed b"] = a, ops.constant(graph.feeds[b["name"]])
        if dims.is_static(*a.shape):
            sides["fixed a"] = ops.constant(graph.feeds[a["name"]]), b
        for kind, pair in sides.items():
            name = f"{kind} {m} {k} {n} {flip_a} {flip_b}"
            results[name] = ops.matmul(*pair, transpose_a=flip_a, transpose_b=flip_b)
            for bias in (graph.floats(n), ops.constant(np.arange(n), FLOAT)):
                biased = ops.matmul(*pair, transpose_a=flip_a, transpose_b=flip_b) + bias
                results[f"{name} {bias.op}"] = ops.clamp(biased, 0, 6)
    graph.check(results, tmp_path, atol=1e-4)


@pytest.mark.parametrize("flip_a", [False, True])
def test_a_deep_product(graph, flip_a, tmp_path):
    a = graph.floats(*((9000, N) if flip_a else (N, 9000)))
    b = graph.floats(9000, 5)
    sides = {"free": b, "fixed": ops.constant(graph.feeds[b["name"]])}
    graph.check(
        {k: ops.matmul(a, side, transpose_a=flip_a) for k, side in sides.items()},
        tmp_path,
        atol=1e-3,
    )


def test_scalings_and_transposes_around_products(graph, tmp_path):
    """ONNX Runtime folds these into a product, and has lost track of what still reads them."""
    steps = [
        lambda a, b: a * 0.5,
        lambda a, b: 0.75 * a,
        lambda a, b: a / 3.0,
        lambda a, b: ops.transpose(a, (0, 2, 1)),
        lambda a, b: ops.transpose(a, (1, 0, 2)),
        lambda a, b: ops.matmul(a, b),
        lambda a, b: ops.matmul(a, b, transpose_b=True),
        lambda a, b: ops.matmul(a, b, transpose_a=True),
    ]
    results = {}
    for trial in range(150):
        pool, unread = [graph.floats(3, 3, 3)], {}
        for _ in range(7):
            a, b = (pool[graph.random.integers(len(pool))] for _ in "ab")
            pool.append(steps[graph.random.integers(len(steps))](a, b))
            unread = {y: None for y in (*unread, pool[-1]) if y not in pool[-1].inputs}
        results |= {f"{trial} {i}": -y for i, y in enumerate(unread)}
    results = dict(zip(results, simplify(Graph.of(results.values())).results, strict=True))
    graph.check(results, tmp_path, rtol=1e-3, atol=1e-3)


def window(graph, op, x, weights, kernel, stride, padding, dilation, groups=1):
    pads = ((padding, 0), (0, padding))
    places = [
        dims.floor_div(size + padding - dilation * (extent - 1) - 1, step) + 1
        for size, extent, step in zip(x.shape[1:3], kernel, stride, strict=True)
    ]
    attrs = {"groups": groups} if weights else {"kernel": kernel}
    attrs |= {
        "places": tuple(places),
        "stride": stride,
        "padding": pads,
        "dilation": (dilation,) * 2,
    }
    if graph.backend == "executorch":
        return Value(op, (x, *weights), channels_last=True, **attrs)
    inputs = [ops.move_axis(v, 3, 1) if v.rank == 4 else v for v in (x, *weights)]
    y = Value(op, inputs, channels_last=False, **attrs)
    return ops.move_axis(y, 1, 3)


@pytest.mark.parametrize("image", [(2, 9, 11), (N, 9, 11), (2, N, 11)], ids=str)
def test_windows(graph, image, tmp_path):
    x, results = graph.floats(*image, 8), {}
    options = itertools.product([(1, 1), (3, 2), (3, 3)], [(1, 1), (2, 3)], (0, 1), (1, 2))
    for kernel, *rest in options:
        if kernel != (1, 1):
            results[f"pool {kernel} {rest}"] = window(graph, prims.MAX_POOL, x, (), kernel, *rest)
        for groups, out in ((1, 6), (2, 6), (8, 8), (8, 16)):
            weight = ops.constant(graph.random.standard_normal((out, *kernel, 8 // groups), FLOAT))
            bias = [ops.constant(np.arange(out), FLOAT)] * (groups > 1)
            y = window(graph, prims.CONV, x, (weight, *bias), kernel, *rest, groups)
            results[f"conv {kernel} {rest} {groups} {out}"] = ops.clamp(y, 0) if out == 8 else y
    graph.check(results, tmp_path)


def test_tensors_of_no_elements(graph, tmp_path):
    none, some = graph.floats(3, 0), graph.floats(3, 40)
    results = {
        "itself": ops.exp(none),
        "sum": ops.reduce(prims.SUM, none, [1]),
        "matmul": ops.matmul(none, none, transpose_b=True),
        "pad": ops.pad_axis(none, 1, 1, 1, 2.0),
        "take": ops.take(some, graph.integers(0, 1, 0), 1),
        "scalar": ops.exp(graph.floats()),
    }
    graph.check(results, tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_tensors_that_share_memory_do_not_overwrite_each_other(graph, seed, tmp_path):
    random = np.random.default_rng(seed)
    pool = [graph.floats(8, 16), graph.floats(8, 16)]
    steps = [
        lambda a, b: a + b,
        lambda a, b: ops.tanh(a),
        lambda a, b: a * ops.slice_(b, 0, 0, 1),
        lambda a, b: ops.slice_(a, 0, 2, 1) - a,
        lambda a, b: ops.concat([ops.slice_(a, 0, 4, 4), -ops.slice_(b, 0, 0, 4)], 0),
        lambda a, b: ops.slice_(ops.concat([a, b, a], 0), 0, 4, 8),
        lambda a, b: ops.reshape(ops.transpose(a, (1, 0)), (8, 16)),
    ]
    for _ in range(60):
        a, b = (pool[-int(random.integers(1, min(len(pool), 4) + 1))] for _ in "ab")
        pool.append(steps[random.integers(len(steps))](a, b))
    graph.check({str(i): pool[i] for i in (20, 40, -3, -2, -1)}, tmp_path, rtol=1e-3, atol=1e-3)
