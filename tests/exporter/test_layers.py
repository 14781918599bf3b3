"""Each layer of the table gives PyTorch's outputs and gradients, for its weights and its inputs.

A family is exported as one model, which is quicker than a row at a time, and a failure is then
narrowed down to its rows. Where a layer draws random numbers, PyTorch is given the artifact's.
"""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import trainmod
from tests.exporter import layers
from tests.exporter.layers import FAMILIES, B, Data, Floats, H, L, W
from tests.exporter.same_draws import SameDraws
from tests.support import BACKENDS, SUFFIXES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEED = 5
EXAMPLE = {B: 3, L: 7, H: 7, W: 8}
OTHER_SIZES = ({B: 5, L: 6, H: 10, W: 9}, {B: 2, L: 8, H: 6, W: 6})
RANGES = {B: (2, 5), L: (5, 8), H: (6, 10), W: (6, 9)}


class Scaled(nn.Module):
    """One row. Each float input is bent by weights, whose gradients show the input's."""

    def __init__(self, row):
        super().__init__()
        self.row, self.layer = row, row.build()
        floats = [spec for spec in row.inputs if isinstance(spec, Floats)]
        shapes = [[1 if size in RANGES else size for size in spec.shape] for spec in floats]
        self.scales = nn.ParameterList(torch.rand(shape) + 0.5 for shape in shapes)

    def forward(self, inputs):
        inputs, scales = iter(inputs), iter(self.scales)

        def argument(spec):
            if not isinstance(spec, Floats):
                return next(inputs) if isinstance(spec, Data) else spec
            # Not a plain product, which a normalisation would cancel along with its gradient.
            x = next(inputs)
            scaled = x + (2 * x).sin() * next(scales) / 4
            return spec.then(scaled) if spec.then else scaled

        args = list(map(argument, self.row.args))
        return tree_leaves(
            self.layer(*args, **{k: argument(v) for k, v in self.row.keywords.items()})
        )


class Model(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.ModuleList(map(Scaled, rows))

    def forward(self, inputs):
        outputs = [y for row, own in zip(self.rows, inputs, strict=True) for y in row(own)]
        outputs = [y for y in outputs if y is not None]
        # The sine makes every entry's gradient differ, so that none cancels in a normalisation.
        return sum((y + y.sin() / 2).sum() for y in outputs if y.is_floating_point()), outputs


def batch(rows, sizes):
    return [[spec.draw([sizes.get(n, n) for n in spec.shape]) for spec in r.inputs] for r in rows]


def dynamic_shapes(rows):
    dims = {name: Dim(name, min=least, max=most) for name, (least, most) in RANGES.items()}
    return ([[[dims.get(n) for n in spec.shape] for spec in row.inputs] for row in rows],)


def assert_close(ours, exact, name):
    exact = exact.detach().to_dense().numpy()
    np.testing.assert_allclose(ours, exact, 0, 1e-4 * np.abs(exact).max() + 2e-5, err_msg=name)


def assert_steps_like_pytorch(module, model, inputs, step):
    """`model` is in float64, and its buffers move along with the module's."""
    outputs = module.execute_forward_backward("forward", tree_leaves(inputs))
    with SameDraws(SEED, step):
        loss, expected = model(
            [[x.double() if x.is_floating_point() else x for x in r] for r in inputs]
        )
    assert [y.shape for y in outputs[1:]] == [y.shape for y in expected]
    model.zero_grad()
    loss.backward()
    for i, (ours, exact) in enumerate(zip(outputs[1:], expected, strict=True)):
        assert_close(ours, exact, f"output {i}")
    for name, gradient in module.named_gradients().items():
        assert_close(gradient, model.get_parameter(name).grad, name)
    for name, buffer in module.named_buffers().items():
        assert_close(buffer, model.get_buffer(name), name)


def check(rows, path, dynamic):
    torch.manual_seed(0)
    model, example = Model(rows), batch(rows, EXAMPLE)
    shapes = dynamic_shapes(rows) if dynamic else None
    trainmod.export(model, (example,), path, dynamic_shapes=shapes)
    reference = copy.deepcopy(model).double()
    with trainmod.load(path, seed=SEED, threads=1) as module:
        for step, sizes in enumerate(OTHER_SIZES if dynamic else [EXAMPLE]):
            assert_steps_like_pytorch(module, reference, batch(rows, sizes), step)
    if not dynamic:
        for row in reference.rows:
            sizes = [x.grad.to_dense().abs().max() for x in row.scales or row.parameters()]
            assert min(sizes) > 2e-4, f"{row.row.layer} has too small a gradient to be checked"


def check_together(rows, backend, folder, dynamic):
    try:
        check(rows, folder / f"all{SUFFIXES[backend]}", dynamic)
    except Exception as error:
        for i, row in enumerate(rows):
            try:
                check([row], folder / f"row{i}{SUFFIXES[backend]}", dynamic)
            except Exception as own:
                error.add_note(f"{row.layer} fails alone: {own}")
        raise


@pytest.mark.once_a_lowering
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_match_pytorch(family, backend, tmp_path):
    check_together(FAMILIES[family], backend, tmp_path, dynamic=False)


@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_match_pytorch_at_other_sizes(family, share, backend, tmp_path):
    """Tracing with dynamic sizes is slow, so in the quick run the backends take a third each."""
    first = (BACKENDS.index(backend) + share) % 3
    check_together(FAMILIES[family][first::3], backend, tmp_path, dynamic=True)


def test_the_manuals_table_is_current():
    text = layers.PAGE.read_text(encoding="utf-8")
    assert layers.table() in text, "run: python -m tests.exporter.layers"
