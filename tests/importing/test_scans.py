"""Scan, and recurrent nodes with options that torch's layers lack, as loops."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import export, wrong_gradients
from tests.importing.support import WithLoss, assert_close, parse, reference
from trainmod.errors import ExportError

pytestmark = pytest.mark.thorough

HEADER = "g (float[t, b, 4] x, int32[b] lengths)"
RECURRENT = parse(
    HEADER
    + """ => (float[] y1, float[] y2, float[] y3, float[] y4, float[] y5, float[] y6) {
    y1, y2, y3 = LSTM<hidden_size = 2, direction = "bidirectional">(x, lw, lr, lb, lengths, , , lp)
    y4, y5 = GRU<hidden_size = 2, clip = 2.0>(x, gw, gr)
    y6 = RNN<hidden_size = 2, activations = ["Relu"], direction = "reverse">(x, rw, rr)
    }""",
    **{"lw": (2, 8, 4), "lr": (2, 8, 2), "lb": (2, 16), "lp": (2, 6)},
    **{"gw": (1, 6, 4), "gr": (1, 6, 2), "rw": (1, 2, 4), "rr": (1, 2, 2)},
)


def scanning(line):
    """`twice` is made of `w`, and the body reads both. Part of its state is a whole number."""
    return parse(
        HEADER
        + """ => (float[] y1, int32[] y2, float[] y3, float[] y4) {
        axes = Constant<value = int64[1] {0}>()
        start = ReduceMean<keepdims = 0>(x, axes)
        twice = Add(w, w)
        moved = MatMul(x, twice)
        y1, y2, y3, y4 = Scan(start, lengths, moved, x) <num_scan_inputs = 2,
            scan_input_directions = [0, 1], scan_output_axes = [1, 0],
            body = e (float[] old, int32[] n, float[] a, float[] b) =>
                (float[] new, int32[] m, float[] first, float[] second) {
                mixed = Gemm(old, w, a)
                scaled = MatMul(b, twice)
                added = Add(mixed, scaled)
                %s
                m = Add(n, lengths)
                first = Mul(new, old)
                second = Identity(b)
            }>
        }""".replace("%s", line),
        w=(4, 4),
    )


PLAIN = scanning("""half = Constant<value = float {0.5}>()
    size = Shape(old)
    same = Reshape(added, size)
    bent = Tanh(same)
    new = Mul(bent, half)""")
INDEXING = scanning("""order = Constant<value = int64[4] {1, 0, 3, 3}>()
    picked = Gather<axis = 1>(added, order)
    new = Tanh(picked)""")


def batch(time, rows):
    return torch.randn(time, rows, 4), torch.randint(1, time + 1, (rows,), dtype=torch.int32)


def shapes(longest, most_rows=None):
    time, rows = Dim("time", max=longest), Dim("rows", max=most_rows)
    return {"dynamic_shapes": ({0: time, 1: rows}, {0: rows})}


@pytest.mark.parametrize("source", [RECURRENT, PLAIN], ids=["recurrent", "scan"])
def test_the_length_may_be_dynamic_and_long(source, backend, tmp_path):
    body, first = trainmod.from_onnx(source.SerializeToString()), batch(6, 3)
    assert_close(body(*first), reference(source, *first))
    model, sizes = WithLoss(body), shapes(5000, 4) if backend == "executorch" else shapes(None)
    with trainmod.load(export(model, first, tmp_path, backend, verify=False, **sizes)) as module:
        for inputs in (first, batch(1, 1), batch(90, 2)):
            assert not wrong_gradients(module, model, inputs)


def test_a_body_that_indexes_is_unrolled(tmp_path):
    model = WithLoss(trainmod.from_onnx(INDEXING.SerializeToString()))
    export(model, batch(3, 2), tmp_path, **shapes(5))
    with pytest.raises(ExportError, match="needs a bound of at most 4096"):
        export(model, batch(3, 2), tmp_path, **shapes(None))


def test_a_penalty_on_the_gradient(tmp_path):
    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = WithLoss(trainmod.from_onnx(PLAIN.SerializeToString()))

        def forward(self, x, lengths):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                loss = self.inner(x, lengths)[0]
                (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            return loss + 100 * slope.square().sum()

    export(Penalised(), batch(40, 2), tmp_path)
