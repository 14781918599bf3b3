"""What we write is a standard .pte, and stores each weight once."""

import os
import shutil
import warnings

import numpy as np
import pytest
import torch

import trainmod
from tests.executorch.support import (
    Net,
    assert_close,
    assert_refused,
    batch,
    edited,
    our_losses,
    sgd_losses,
    stock,
    upstream_losses,
)
from tests.support import ROOT, sealed
from trainmod.backends.executorch import lower, runtime
from trainmod.backends.executorch.format import container, ours
from trainmod.io import checksum

BATCHES = [batch(rows, seed) for seed, rows in enumerate((8, 8, 3, 16, 8))]


def export(model, path):
    rows = {0: torch.export.Dim("rows", min=2, max=16)}
    names = ("loss", "logits", "hidden")
    return trainmod.export(model, batch(), path, output_names=names, dynamic_shapes=[rows] * 3)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Net()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("whole") / "net.pte")


@pytest.fixture(scope="module")
def split(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lower, "EXTERNAL_ABOVE", 0)
        return export(model, tmp_path_factory.mktemp("split") / "net.pte")


def test_upstream_trains_it_with_pytorchs_losses(model, path):
    assert_close(upstream_losses(path, BATCHES), sgd_losses(model, BATCHES))


def test_upstream_goes_on_from_a_save(model, path, tmp_path):
    with trainmod.load(path) as module:
        our_losses(module, BATCHES[:2])
        saved = module.save(tmp_path / "saved.pte")
    assert_close(upstream_losses(saved, BATCHES[2:]), sgd_losses(model, BATCHES)[2:])
    assert saved.stat().st_size < 1.2 * path.stat().st_size


def test_upstreams_deserializer_reads_what_ours_does(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
        from executorch.exir._serialize._program import deserialize_pte_binary

    data = path.read_bytes()
    theirs, mine = deserialize_pte_binary(data).program, container.read(data, "net.pte")
    for their, my in zip(theirs.execution_plan, mine.plans, strict=True):
        assert (their.name, their.outputs) == (my["name"], list(my["outputs"]))
        assert [i.instr_args.args for i in their.chains[0].instructions] == [
            list(i["instr_args"][1]["args"]) for i in my["chains"][0]["instructions"]
        ]
        assert [(type(v.val).__name__, getattr(v.val, "sizes", [])) for v in their.values] == [
            (v["val"][0], list(v["val"][1].get("sizes", ()))) for v in my["values"]
        ]
    assert XNNHeader.from_bytes(bytes(mine.payloads[0][:30])).is_valid()
    products = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "linear", "convolution")}
    assert products.isdisjoint(operator.name for operator in theirs.execution_plan[0].operators)


def test_a_frozen_weight_is_stored_once(model, path):
    """It is looked up, and multiplied plain and transposed, in three methods."""
    assert path.read_bytes().count(model.table.weight[7].numpy().tobytes()) == 1


def test_the_stock_runtime_runs_the_predict_method(model, path):
    logits, _ = stock(path).run_method(ours.predict_name("forward"), BATCHES[2][:2])
    with trainmod.load(path) as module:
        assert_close(logits, module.predict("forward", BATCHES[2][:2])["logits"])


@pytest.mark.parametrize(
    ("outputs", "count"), [(("hidden",), 1), (("hidden", "logits"), 2), (("loss",), 3)]
)
def test_any_outputs_come_from_only_the_inputs_they_need(path, outputs, count, tmp_path):
    with trainmod.load(path) as module:
        for inputs in BATCHES[1:4]:
            our_losses(module, [inputs])
            expected = module.evaluate("forward", inputs)
            predicted = module.predict("forward", inputs[:count], outputs=outputs)
            deployed = stock(module.export_inference(tmp_path / f"{len(inputs[0])}.pte", outputs))
            assert deployed.method_names() == ["forward"]
            for found in (predicted, deployed.forward(inputs[:count])):
                for name, array in zip(outputs, found, strict=True):
                    np.testing.assert_array_equal(array, expected[name])
    assert_refused(lambda: trainmod.load(tmp_path / "3.pte"), "inference-only")


def test_weights_in_a_ptd(model, path, split, tmp_path):
    data = split.with_suffix(".ptd")
    row = model.table.weight[7].numpy().tobytes()
    assert (split.read_bytes().count(row), data.read_bytes().count(row)) == (0, 1)
    expected = sgd_losses(model, BATCHES)
    assert_close(stock(split, data).forward(BATCHES[0])[0], expected[0])
    for source, given in ((split, None), (split.read_bytes(), data), (split, data.read_bytes())):
        with trainmod.load(source, data=given) as module:
            assert_close(our_losses(module, BATCHES[:2]), expected[:2])
            saved = module.save(tmp_path / "saved.pte")
    assert os.listdir(tmp_path) == ["saved.pte"]
    assert saved.read_bytes().count(row) == 1
    with trainmod.load(saved, data=data) as module:
        assert_close(our_losses(module, BATCHES[2:]), expected[2:])


def test_a_missing_damaged_or_wrong_ptd_is_refused(path, split, tmp_path):
    data = split.with_suffix(".ptd").read_bytes()
    body = bytearray(data[: -checksum.SEAL_SIZE])
    body[len(body) // 2] ^= 1
    alone = shutil.copy(split, tmp_path)
    assert_refused(lambda: trainmod.load(alone), "net.ptd is missing")
    assert_refused(lambda: trainmod.load(path, data=data), "holds all of its weights")
    for given, cause in [
        (b"", "empty"),
        (data[:-100], "truncated"),
        (bytes(body) + data[len(body) :], "checksum"),
        (sealed(body), "another program's weights"),
        (path, "not a .ptd"),
        (tmp_path, "folder"),
    ]:
        assert_refused(lambda given=given: trainmod.load(split, data=given), cause)


def test_a_newer_version_is_refused(path):
    data = path.read_bytes()

    def bump(pte):
        text = bytes(pte.named[ours.MANIFEST])
        pte.named[ours.MANIFEST] = text.replace(b'"version":2', b'"version":3')

    def inflate(pte):
        pte.named[ours.MANIFEST] = bytes(17 << 20)

    assert_refused(lambda: trainmod.load(sealed(edited(data, bump))), "newer")
    assert_refused(lambda: trainmod.load(sealed(edited(data, inflate))), "limit")
    newer = data[:4] + b"ET13" + data[8 : -checksum.SEAL_SIZE]
    assert_refused(lambda: trainmod.load(newer), "newer")


def test_modules_go_on_when_the_thread_count_changes(model, path):
    count = runtime.bindings()._threadpool_get_thread_count
    with trainmod.load(path) as first:
        usual, losses = count(), our_losses(first, BATCHES[:2])
        before = first.evaluate("forward", BATCHES[0])["logits"]
        with trainmod.load(path, threads=usual + 1):
            assert count() == usual + 1
            assert_close(first.evaluate("forward", BATCHES[0])["logits"], before)
            losses += our_losses(first, BATCHES[2:4])
        assert count() == usual
        assert_close(losses + our_losses(first, BATCHES[4:]), sgd_losses(model, BATCHES))


def test_a_file_of_format_version_1_still_trains():
    """The fixture is loss = mean((w * x - y) ** 2) with w = 2, as nn.Linear(1, 1, bias=False)."""
    x, y = np.array([[1.0], [2.0]]), np.array([[1.0], [1.0]])
    with trainmod.load(ROOT / "tests" / "fixtures" / "executorch_v1.pte") as module:
        assert module.execute_forward_backward("forward", (x, y))["loss"] == 5
        assert module.named_gradients()["layer.weight"] == 7
        module.named_parameters()["layer.weight"][...] = 3
        assert module.predict("forward", (x,))[0].tolist() == [[3], [6]]
