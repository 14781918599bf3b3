"""Each family of operators gives ONNX's answers, and exports with dynamic sizes."""

import pytest
import torch

import trainmod
from tests.importing.families import FAMILIES
from tests.importing.support import as_tuple, assert_close, export_with_loss, reference
from tests.support import BACKENDS

AXES = {0: torch.export.Dim("n", max=4), 1: torch.export.Dim("t", max=4)}
SIZES = [(1, 1), (4, 4), (3, 2)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_computes_what_onnx_does(name):
    model = FAMILIES[name]()
    module = trainmod.from_onnx(model.SerializeToString())
    torch.manual_seed(0)
    for sizes in SIZES:
        x = torch.randn(*sizes, 4)
        assert_close(module(x), reference(model, x))


def assert_exports(name, backend, folder):
    module = trainmod.from_onnx(FAMILIES[name]().SerializeToString())
    torch.manual_seed(0)
    path = export_with_loss(module, [torch.randn(2, 3, 4)], folder, backend, [AXES])
    with trainmod.load(path, threads=1) as loaded:
        for sizes in SIZES:
            x = torch.randn(*sizes, 4)
            _, *outputs = loaded.execute_forward_backward("forward", [x])
            assert_close(tuple(outputs), as_tuple(module(x)))


@pytest.mark.once_a_lowering
def test_arithmetic_on_sizes_stays_dynamic(backend, tmp_path):
    assert_exports("sizes", backend, tmp_path)


# Each family has its turn on one backend, and the slow run has the others.
CASES = [
    pytest.param(name, backend, marks=pytest.mark.slow if (i - j) % 3 else pytest.mark.thorough)
    for i, name in enumerate(FAMILIES)
    for j, backend in enumerate(BACKENDS)
]


@pytest.mark.parametrize(("name", "backend"), CASES, indirect=["backend"])
def test_a_family_exports(name, backend, tmp_path):
    assert_exports(name, backend, tmp_path)
