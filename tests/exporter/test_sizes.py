"""Dynamic sizes: every size in a range is taken and right, unless the model's code branches."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import trainmod
from tests.exporter import programs
from tests.exporter.agreement import export
from tests.exporter.programs import Program
from tests.support import BACKENDS

RIGHT = ("right", "")


def refused(program, folder):
    """The sizes that are refused. All others must match PyTorch."""
    model, found = program.model(), set()
    with trainmod.load(program.export(folder, "onnxruntime"), threads=1) as module:
        for sizes in program.sizes():
            batch = program.batch(*sizes)
            try:
                loss, _ = module.execute_forward_backward("forward", batch)
            except trainmod.InputError:
                found.add(sizes)
                continue
            exact = programs.eager(model, batch, torch.float64)
            for name, ours in ({"loss": loss} | module.named_gradients()).items():
                np.testing.assert_allclose(ours, exact[name], 1e-3, 1e-3, err_msg=f"{sizes}")
    return found


@pytest.mark.parametrize("number", range(2))
def test_a_random_program_is_right_at_every_size(number, backend, tmp_path):
    program = programs.generate(number * len(BACKENDS) + BACKENDS.index(backend))
    assert programs.judge(program, tmp_path, backend) == RIGHT, program


def test_a_slice_may_clamp_or_be_empty(backend, tmp_path):
    lines = ["h = torch.cat([h[:, L // 2, None], self.linear(h[:, 3:8]).roll(1, 1), h[:, -3:]], 1)"]
    assert programs.judge(Program(lines), tmp_path, backend) == RIGHT


@pytest.fixture
def strictest(request):
    """ExecuTorch, which plans memory for the sizes, unless `--backend` leaves it out."""
    chosen = request.config.getoption("backend") or ["executorch"]
    return "executorch" if "executorch" in chosen else chosen[0]


@pytest.mark.parametrize(
    "program",
    [
        Program(["h = h.transpose(0, 1).reshape(h.shape).reshape(B, -1, L).mT"], example=(4, 4)),
        Program(["h = h[:, ::2] * torch.linspace(1, 2, B)[:, None, None]"], example=(1, 1)),
        Program(["h = h * 1; h[:, L - 2] = 0; h = F.pad(h, (0, 0, 0, 8 - L))"], is_open=True),
        Program(["h = torch.cat(h.split(8, 1)[::-1], 1) * min(L, 3) / math.sqrt(L)"]),
    ],
    ids=["equal sizes", "sizes of one", "signs that change", "pieces"],
)
def test_the_example_ties_nothing(program, strictest, tmp_path):
    assert programs.judge(program, tmp_path, strictest) == RIGHT


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("h = h - h.mean(0) if B > 1 else h", "rows"),
        ("h = 2 * h - h.detach() if L == 1 else h", "length"),
        ("h = h * 2 if B * L != 1 else h", "rows"),
        ("h = h * 2 if B == 1 and L > 10 else h", "rows"),
        ("h = h * 2 if B == 1 and not self.training else h", "rows"),
        ("h = h * (B != 1) + h", "rows"),
        ("h = h.squeeze(0).cumsum(0).reshape(B, L, D)", "rows"),
    ],
)
def test_another_result_at_size_one_is_refused_without_verification(line, name, tmp_path):
    with pytest.raises(trainmod.ExportError, match=rf"Dim\('{name}', min=2\)"):
        Program([line]).export(tmp_path, "onnxruntime")


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("assert B > 1", lambda rows, length: rows == 1),
        ("h = h * 2 if L > 3 else h", lambda rows, length: length <= 3),
        ("h = h * len(h.split(8, 1))", lambda rows, length: length > 8),
        ("h = attend(h, h, h, is_causal=L > 1)", lambda rows, length: False),
    ],
)
def test_a_branch_refuses_the_sizes_at_which_it_matters(line, is_refused, tmp_path):
    program = Program([line])
    assert refused(program, tmp_path) == {size for size in program.sizes() if is_refused(*size)}


def test_an_example_on_the_side_of_a_branch_that_only_size_one_takes_is_explained(tmp_path):
    program = Program(["h = h * 2 if B > 1 else h"], example=(1, 5))
    with pytest.raises(trainmod.ExportError, match="larger example"):
        program.export(tmp_path, "onnxruntime")


def test_the_check_of_a_program_can_fail(tmp_path):
    program = Program(["h = h * 1.01 if torch.compiler.is_compiling() else h"])
    assert programs.judge(program, tmp_path, "onnxruntime")[0] == "wrong"


def test_a_remainder_of_a_negative_size_is_pythons(strictest, tmp_path):
    model, example = Program(["h = F.pad(h, (0, 0, 0, -L % 4))"]).model(), Program([]).batch(2, 5)
    shapes = [{1: Dim("length", max=9)}] * 2
    path = export(model, example, tmp_path, strictest, dynamic_shapes=shapes, verify=False)
    with trainmod.load(path) as module:
        for length, padded in ((1, 4), (4, 4), (7, 8)):
            assert module.evaluate("forward", Program([]).batch(2, length))[1].shape[1] == padded
