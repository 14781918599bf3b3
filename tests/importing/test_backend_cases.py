"""ONNX's own test cases for its operators: each is right, or refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import trainmod
from tests.importing.support import as_tuple

pytestmark = pytest.mark.thorough

# Their expected outputs are draws of NumPy's generator.
UNSEEDED_DRAWS = re.compile(r"test_bernoulli(_double)?(_expanded)?")
# They expect NumPy's own rounding error, or that float32 tells log(1 + 3e-8) from zero.
# On AVX-512, PyTorch's own GELU is off by up to 1e-6 in its lower tail.
BELOW_ROUNDING = re.compile(r"test_dft_inverse|test_geglu|test_logsoftmax_small_.*_expanded")


def arrays(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays(item)]
    if isinstance(value, onnx.TensorProto):
        return [onnx.numpy_helper.to_array(value)]
    return [] if value is None else [np.asarray(value)]


def is_standard_float32(case):
    """It has a float32 input or output, and none in half precision."""
    types = {array.dtype.name for array in arrays(case.data_sets)}
    is_standard = all(entry.domain in ("", "ai.onnx") for entry in case.model.opset_import)
    return is_standard and "float32" in types and not types & {"float16", "bfloat16"}


def as_input(value):
    return arrays(value)[0] if isinstance(value, onnx.TensorProto) else value


def assert_right(ours, theirs, case):
    if isinstance(theirs, list | tuple):
        for mine, expected in zip(ours, theirs, strict=True):
            assert_right(mine, expected, case)
    elif theirs is None:
        assert ours is None
    else:
        atol = max(case.atol, 1e-6) if BELOW_ROUNDING.match(case.name) else case.atol
        expected = arrays(theirs)[0]
        ours = ours.detach().numpy()
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(ours, expected, case.rtol, atol)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def test_nine_in_ten_are_right_and_none_is_wrong():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if is_standard_float32(case)]
    cases = [case for case in cases if not UNSEEDED_DRAWS.fullmatch(case.name)]
    refused, wrong = [], {}
    for case in cases:
        try:
            module = trainmod.from_onnx(case.model.SerializeToString())
            for inputs, expected in case.data_sets:
                assert_right(as_tuple(module(*map(as_input, inputs))), expected, case)
        except trainmod.ExportError as error:
            nodes = all_nodes(case.model.graph)
            names = [f"the {n.op_type} node {n.name or n.output[0]!r}" for n in nodes]
            assert any(name in str(error) for name in names), error
            refused.append(case.name)
        except Exception as error:
            wrong[case.name] = repr(error)[:200]
    print(f"{len(cases)} cases: {len(refused)} refused, {len(wrong)} wrong")
    assert not wrong
    assert len(cases) > 1000
    assert len(refused) <= 0.1 * len(cases), refused
