"""Packed sequences, with their lengths as an input."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import trainmod
from tests.exporter.agreement import export
from tests.exporter.selections import assert_same, ramp


class Packed(nn.Module):
    def __init__(self, layer, *, is_sorted=False, total=False, as_given=None, starts=False):
        super().__init__()
        self.layer, self.is_sorted, self.total, self.starts = layer, is_sorted, total, starts
        self.as_given = as_given or torch.Tensor.cpu
        self.first = nn.Linear(3, 3)

    def forward(self, x, lengths):
        x = self.first(x)
        packed = rnn.pack_padded_sequence(x, self.as_given(lengths), True, self.is_sorted)
        packed = packed._replace(data=packed.data.tanh())
        start = x[None, :, 0] if self.starts else None
        output, last = self.layer(packed, start)
        total = x.shape[1] if self.total else None
        padded, again = rnn.pad_packed_sequence(output, True, -1.0, total)
        last = last if isinstance(last, tuple) else (last,)
        loss = sum(map(ramp, (*last, output.data))) + ramp(padded.sum(1) / again[:, None])
        return loss, padded, again, output.data, *last


def batch(lengths, steps=4):
    return torch.randn(len(lengths), steps, 3), torch.tensor(lengths)


def assert_right(model, backend, folder, *more, **options):
    with trainmod.load(export(model, batch([4, 3, 1]), folder, backend, **options)) as module:
        for inputs in (batch([3, 3, 2]), batch([1, 1, 1]), batch([4, 4, 4]), *more):
            assert_same(module, model, inputs)
        for lengths in ([4, 3, 0], [5, 3, 1], *([[1, 2, 3]] if model.is_sorted else [])):
            with pytest.raises(trainmod.InputError, match="length"):
                module.execute_forward_backward("forward", batch(lengths))


@pytest.mark.thorough
def test_a_stacked_bidirectional_lstm(backend, tmp_path):
    model = Packed(nn.LSTM(3, 2, 2, bidirectional=True))
    assert_right(model, backend, tmp_path, batch([2, 4, 1]), verify=False)


VARIANTS = {
    "sorted": lambda: Packed(nn.GRU(3, 2, bidirectional=True), is_sorted=True, total=True),
    "first state": lambda: Packed(nn.RNN(3, 3, nonlinearity="relu"), starts=True),
    "list": lambda: Packed(nn.LSTM(3, 3, proj_size=2), as_given=lambda n: n.tolist()),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, tmp_path):
    assert_right(VARIANTS[name](), "onnxruntime", tmp_path, verify=False)


@pytest.mark.thorough
def test_a_dynamic_batch_and_length(tmp_path):
    rows = Dim("rows", max=4)
    shapes = ({0: rows, 1: Dim("steps", max=5)}, {0: rows})
    others = batch([2], steps=2), batch([1, 5, 2, 5], steps=5), batch([1, 1], steps=1)
    model = Packed(nn.GRU(3, 2, bidirectional=True), total=True)
    assert_right(model, "executorch", tmp_path, *others, dynamic_shapes=shapes, verify=False)


@pytest.mark.thorough
def test_dropout_between_layers_is_verified(tmp_path):
    export(Packed(nn.RNN(3, 2, 2, dropout=0.5)), batch([2, 4, 1]), tmp_path)


def test_lengths_that_are_constants(tmp_path):
    model = Packed(nn.RNN(3, 2, bidirectional=True), as_given=lambda _: [1, 3])
    with trainmod.load(export(model, batch([1, 3]), tmp_path)) as module:
        assert module.signature().outputs[1].shape == (2, 3, 4)
