"""Formulas of dynamic sizes against Python's own integers."""

import itertools
import operator
import random

from trainmod.extents import resolve
from trainmod.ir import arithmetic, dims

N, M = dims.symbol("n", 3), dims.symbol("m", 5)
BOUNDS = {"n": (1, 6), "m": (2, 5)}
POINTS = list(itertools.product(range(1, 7), range(2, 6)))
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    (dims.floor_div, operator.floordiv),
    (lambda a, b: dims.dim(arithmetic.Mod(a, b)), operator.mod),
    (dims.larger, max),
    (dims.smaller, min),
]


def formulas(seed):
    """Each with its value at every point."""
    generator = random.Random(seed)
    pool = [(N, [n for n, _ in POINTS]), (M, [m for _, m in POINTS])]
    pool += [(number, [number] * len(POINTS)) for number in (-3, 1, 2, 4)]
    for _ in range(12):
        (a, left), (b, right) = generator.choices(pool, k=2)
        symbolic, plain = generator.choice(OPERATIONS)
        if 0 not in right:
            pool.append((dims.dim(symbolic(a, b)), list(map(plain, left, right))))
            yield pool[-1]


def test_a_simplified_formula_keeps_its_values_and_stays_under_its_bound():
    for formula, values in itertools.chain(*map(formulas, range(60))):
        extent = dims.to_extent(formula)
        assert [resolve(extent, {"n": n, "m": m}) for n, m in POINTS] == values, formula
        assert dims.example_of(formula) == values[POINTS.index((3, 5))], formula
        bound = dims.upper_bound(formula, BOUNDS)
        assert bound is None or bound >= max(values), formula


def test_sizes_that_are_worked_out_in_two_ways_are_equal():
    assert dims.floor_div(6 * N * M, 2 * M) == 3 * N
    assert dims.floor_div(dims.floor_div(N, 2), 3) == dims.floor_div(2 * N, 12)
    assert dims.floor_div(N + 4, 2) == dims.floor_div(N, 2) + dims.floor_div(4, 2)
    assert dims.larger(N, dims.larger(M, 1)) == dims.larger(M, N)


def test_bounds_are_tight_for_ordinary_shapes():
    assert dims.upper_bound(dims.ceil_div(N * M, 4) + dims.smaller(N, 3), BOUNDS) == 11
    assert dims.upper_bound(dims.smaller(N, 8), {"n": (1, None)}) == 8
    assert dims.upper_bound(2 * N, {"n": (1, None)}) is None
