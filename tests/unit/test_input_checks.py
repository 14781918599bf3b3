import dataclasses
import pickle

import numpy as np
import pytest

from tests.unit.test_manifest import METHOD
from trainmod import ArtifactError, InputError
from trainmod.arrays import ALIGNMENT, address, aligned_zeros, convert, outputs_named
from trainmod.module.inputs import InputChecker
from trainmod.module.signature import check_tables


def check(x_shape, labels, **changes):
    method = dataclasses.replace(METHOD, **changes)
    checker = InputChecker("a step", "forward", method, method.inputs)
    return checker.check((np.zeros(x_shape), labels))


def test_sizes_that_meet_every_relation_pass():
    x, labels = check((2, 4), [0, -100])
    assert (x.dtype, labels.dtype, labels.tolist()) == (np.float32, np.int64, [0, -100])


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((2, 4), [0] * 4, "must equal dimension 0 of input 'x', which is 2, but is 4"),
        ((2, 5), [0] * 2, "dimension 1 of input 'x' .* must be 4, but is 5"),
        ((3, 6), [0] * 3, r"sizes that meet \(\(n % 2\) == 0\)"),
        ((0, 0), [], "at least 1"),
        ((2, 4), [0, 3], "from 0 to 2 .* holds 3"),
        ((64, 128), [-100] * 63 + [-1], "holds -1"),
        ((2, 4), np.eye(2), "not one-hot rows"),
    ],
)
def test_a_batch_that_breaks_one_is_explained(shape, labels, message):
    with pytest.raises(InputError, match=message):
        check(shape, labels)


def test_a_size_past_its_bound_is_refused():
    with pytest.raises(InputError, match="from 1 to 2, but is 4"):
        check((4, 8), [0] * 4, symbols={"n": (1, 2)})


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (0.5, "float64", "int64"),
        (np.nan, "float32", "int64"),
        (2**63, "uint64", "int64"),
        (-1, "int64", "uint64"),
        (2**31, "int64", "int32"),
        (2**24 + 1, "int64", "float32"),
        (2**53 + 1, "int64", "float64"),
        (2, "int64", "bool"),
        (1e300, "float64", "float32"),
    ],
)
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_conversion_that_loses_a_value_is_refused(value, source, target, shape):
    with pytest.raises(InputError, match="cannot hold"):
        convert(np.full(shape, value, source), np.dtype(target), "x")


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [(3.0, "float32", "int64"), (-np.inf, "float64", "float32"), (1, ">i4", "bool")],
)
def test_a_conversion_that_keeps_it_is_made(value, source, target):
    result = convert(np.array(value, source), np.dtype(target), "x")
    assert (result.shape, result.dtype, result) == ((), target, value)


@pytest.mark.parametrize("shape", [(), (0,), (3, 5)])
def test_arrays_start_on_a_cache_line(shape):
    array = aligned_zeros(shape, "float32")
    assert (array.shape, address(array) % ALIGNMENT, array.any()) == (shape, 0, False)


def test_outputs_keep_their_names_through_pickle():
    outputs = pickle.loads(pickle.dumps(outputs_named(("loss", "y"))([1, 2])))
    assert (outputs, outputs["y"], outputs[-2], outputs[1:]) == ((1, 2), 2, 1, (2,))
    with pytest.raises(KeyError, match="'loss', 'y'"):
        outputs["z"]


@pytest.mark.parametrize(
    "tables", [(4, 1, 3, "ab"), (5, 1, 2, "ab"), (5, 1, 3, "aa"), (4, 0, 2, "ab"), (1, 1, 1, "")]
)
def test_tables_that_disagree_with_the_outputs_are_refused(tables):
    check_tables("forward", 5, 1, 3, "ab")
    with pytest.raises(ArtifactError, match="disagree"):
        check_tables("forward", *tables)
