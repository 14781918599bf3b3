"""Python state that reaches a result through text, or that holds an earlier batch's size."""

import json
import logging

import pytest
import torch
from torch.export import Dim

import trainmod
from tests.exporter.agreement import assert_right, export
from tests.exporter.test_python_state import Model, X, refusal

BATCH = ({0: Dim("batch", max=16)},)

TESTS_OF_TEXT = {
    "suffix": lambda m: str(m.step).endswith("000"),
    "digit": lambda m: f"{m.step:04d}"[0] == "1",
    "substring": lambda m: "99" in repr(m.step),
    "length": lambda m: len(str(m.step)) > 3,
    "key": lambda m: str(m.step) in {"500", "900"},
    "joined": lambda m: "step" + str(m.step) == "step700",
    "number again": lambda m: int(str(m.step).zfill(5)[:2]) > 0,
}


@pytest.mark.parametrize("name", TESTS_OF_TEXT)
def test_a_counter_that_is_tested_as_text_is_named(name, tmp_path):
    model = Model(lambda m, h: -h if TESTS_OF_TEXT[name](m) else h, counts=True)
    assert "`step`" in refusal(model, tmp_path)


def test_text_that_is_only_logged_is_harmless(tmp_path):
    def logs(m, h):
        if str(m.step).endswith("000"):
            print("step " + str(m.step).zfill(6), f"{m.step:>8}", json.dumps({str(m.step): 1}))
        logging.getLogger("model").warning(str(m.step))
        m.label = ",".join([str(m.step), "done"])
        m.table[str(m.step)] = []
        m.table[str(m.step)].append("seen")
        return h

    model = Model(logs, counts=True, table={})
    assert export(model, X, tmp_path, verify=False).exists()
    assert model.table == {}


def first_size(m, h):
    m.kept = m.kept or h.shape[0]
    return h / m.kept


def first_shape(m, h):
    m.kept = m.kept or {"shape": h.shape}
    return h / m.kept["shape"][0]


def first_scale_in_eval(m, h):
    if not m.training and m.kept is None:
        m.kept = 1 / len(h)
    return h if m.training else h * m.kept


def first_ramp(m, h):
    if m.kept is None:
        m.kept = torch.arange(len(h)).sum()
    return h * m.kept


def largest_size(m, h):
    m.kept = max(m.kept or 0, len(h))
    return h / m.kept


@pytest.mark.parametrize(
    "body", [first_size, first_shape, first_scale_in_eval, first_ramp, largest_size]
)
def test_a_size_that_is_kept_for_later_batches_is_named(body, tmp_path):
    with pytest.raises(trainmod.ExportError, match="`kept`"):
        export(Model(body, kept=None), X, tmp_path, dynamic_shapes=BATCH, verify=False)


def present_size(m, h):
    m.kept = len(h)
    return h / m.kept


def growing_table(m, h):
    if m.kept is None or len(m.kept) < len(h):
        m.kept = torch.outer(torch.arange(len(h)), m.rates).cos()
    return h * m.kept[: len(h)]


@pytest.mark.parametrize("body", [present_size, growing_table])
def test_a_kept_size_that_changes_no_result_is_harmless(body, tmp_path):
    model = Model(body, kept=None)
    model.register_buffer("rates", torch.rand(4))
    path = export(model, X, tmp_path, dynamic_shapes=BATCH, verify=False)
    with trainmod.load(path) as module:
        assert_right(module, model, lambda: (torch.randn(9, 4),))
