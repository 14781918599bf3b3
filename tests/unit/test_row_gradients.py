"""Clearing a table's gradient by its written pages, on each way of finding them."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmod import optim
from trainmod.arrays import aligned_zeros
from trainmod.module import pages
from trainmod.module.row_gradients import RowGradient, nonzero_parts

ROWS, WIDTH = 60_001, 9

needs_pages = pytest.mark.skipif(pages._working_finder() is None, reason="no page map")


@pytest.fixture(params=["best", "read_page_map", "none"])
def finder(request, monkeypatch):
    if request.param == "read_page_map":
        if pages._working_finder() is None:
            pytest.skip("no page map")
        monkeypatch.setattr(pages, "_working_finder", lambda: pages.read_page_map)
    elif request.param == "none":
        monkeypatch.setattr(pages, "_working_finder", lambda: None)


def step(table, random):
    """Fill `table` with random rows, and return what it should then hold."""
    indices = random.choice([0, ROWS - 1, *random.integers(ROWS, size=3)], 4)
    values = random.standard_normal((4, WIDTH), np.float32)
    table.fill(indices, values)
    expected = np.zeros((ROWS, WIDTH), np.float32)
    for index, row in zip(indices, values, strict=True):
        expected[index] += row
    return expected


def test_any_pattern_of_writes_is_cleared(finder):
    random, array = np.random.default_rng(0), aligned_zeros((ROWS, WIDTH), np.float32)
    table = RowGradient(array)
    for stride in [0] * 20 + [1] * 9 + [0] * 9 + [*random.choice([0, 1, 250, 9001], 30)]:
        assert np.array_equal(step(table, random), array)
        if stride:
            array[random.integers(stride) :: stride] = 7


def test_clipping_reaches_what_a_caller_wrote(finder):
    array = aligned_zeros((ROWS, WIDTH), np.float32)
    table = RowGradient(array)
    expected = step(table, np.random.default_rng(0))
    array[31_000] = expected[31_000] = 5
    for gradient in (array, expected):
        optim.clip_grad_norm({"table": gradient}, 1)
        optim.clip_grad_value({"table": gradient}, 0.1)
    assert_array_equal(array, expected)


@needs_pages
def test_few_pages_stay_in_memory_even_after_a_caller_has_written_to_all():
    random, array = np.random.default_rng(0), aligned_zeros((ROWS, WIDTH), np.float32)
    table = RowGradient(array)
    for count in range(60):
        step(table, random)
        if count < 5:
            array[...] = 1
    optim.clip_grad_value({"table": array}, 0.1)
    assert sum(part.nbytes for part in nonzero_parts(array)) < array.nbytes / 10


@needs_pages
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_and_its_parent_each_clear_their_own_pages():
    random, array = np.random.default_rng(0), aligned_zeros((ROWS, WIDTH), np.float32)
    table = RowGradient(array)
    step(table, random)
    array[20_000] = 1
    if (child := os.fork()) == 0:
        array[40_000] = 1
        os._exit(int(not np.array_equal(step(table, random), array)))
    assert_array_equal(step(table, random), array)
    assert os.waitpid(child, 0)[1] == 0
