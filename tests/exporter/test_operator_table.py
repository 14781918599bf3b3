"""The table says how each operator is handled, and the tracer does as it says."""

import pytest
import torch

import trainmod
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators import schemas
from trainmod.frontends.torch.operators.__main__ import main
from trainmod.frontends.torch.operators.table import Way, handling
from trainmod.frontends.torch.tracing import tracer

FIRST_WAYS = {
    "split.Tensor": Way.SIZED_FORM,
    "lstm.input": Way.SUBSTITUTE,
    "index_put": Way.SPECIAL_CASE,
    "sym_size.int": Way.QUERY,
    "_assert_async.msg": Way.ASSERTION,
    "equal": Way.READ,
    "t_": Way.VIEW_CHANGE,
    "rand.generator": Way.DRAW,
    "nonzero": Way.SELECTION,
    "add_.Tensor": Way.WRITE,
    "add.out": Way.WRITE,
    "matmul": Way.COMPOSITE,
    "slice.Tensor": Way.SIZED_SHAPE,
    "convolution": Way.CONVOLUTION_SHAPE,
    "as_strided": Way.STRIDED_VIEW,
    "polar": Way.COMPLEX_RULE,
    "tanh": Way.RULE,
    "logcumsumexp": Way.DECOMPOSITION,
}


@pytest.mark.parametrize("name", FIRST_WAYS)
def test_an_operator_has_its_ways_in_order(name):
    ways = list(handling(compat.find_overload(name)))
    assert ways[0] is FIRST_WAYS[name]
    assert ways == [way for way in Way if way in ways]


def test_the_tracer_knows_only_what_the_table_says(monkeypatch, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().sum()

    tanh = torch.ops.aten.tanh.default
    monkeypatch.setattr(tracer, "handling", lambda op: {} if op is tanh else handling(op))
    with pytest.raises(trainmod.ExportError, match=r"no rule for aten\.tanh"):
        trainmod.export(Model(2, 2), (torch.ones(1, 2),), tmp_path / "model.onnx", verify=False)


def test_an_operator_that_torch_lacks_is_left_out():
    table = compat.by_overload({"removed": abs, "add.removed": abs, "add.Tensor": sum})
    assert table == {torch.ops.aten.add.Tensor: sum}
    assert schemas.overloads("removed") == []


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("tanh", "aten.tanh.out\n  write"),
        ("aten.mm.default", "rules/products.py:"),
        ("aten::lstm", "composites/recurrent.py:"),
        ("prims::sin", "decomposition"),
        ("interpolate", "sized form"),
        ("linalg_eig.default", "refused"),
        ("set_.source_Tensor", "refused"),
    ],
)
def test_the_command_prints_the_ways(name, printed, capsys):
    main([name])
    assert printed in capsys.readouterr().out


def test_the_command_names_an_unknown_operator(capsys):
    with pytest.raises(SystemExit):
        main(["add.nothing"])
    assert "no operator 'add.nothing'" in capsys.readouterr().err
