"""Files from ExecuTorch's own recipe, whole and damaged."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trainmod
from tests.executorch.support import (
    assert_close,
    assert_refused,
    edited,
    our_losses,
    recipe,
    sgd_losses,
    upstream_losses,
)
from trainmod.backends.executorch.format import container, external, tables


class OutOfOrder(nn.Module):
    """Two layers of one shape, used last first; zero biases; and two weights with one gradient."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.second, self.first = nn.Linear(4, 4), nn.Linear(4, 4)
        self.p, self.q = nn.Parameter(torch.zeros(3, 4)), nn.Parameter(torch.zeros(12))

    def forward(self, x, labels):
        logits = self.second(self.first(x).tanh()) * (1 + (self.p + self.q.view(3, 4)))
        return F.cross_entropy(logits, labels), logits.detach()


BATCHES = [(torch.linspace(-1, 1 + i, 12).reshape(3, 4), torch.tensor([i, 0, 3])) for i in range(4)]
MODELS = {"forward": OutOfOrder(0), "other": OutOfOrder(1)}


@pytest.fixture(scope="module")
def data():
    return bytes(recipe({name: (model, BATCHES[0]) for name, model in MODELS.items()}).buffer)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    methods = {"forward": (MODELS["forward"], BATCHES[0])}
    program = recipe(methods, external_mutable_weights=True, remove_view_copy=False)
    (folder / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(folder)
    next(folder.glob("*.ptd")).rename(folder / "model.ptd")
    return folder / "model.pte", folder / "model.ptd"


def test_each_method_has_its_own_weights_and_pytorchs_losses(data):
    with trainmod.load(data) as module:
        assert set(module.method_names) == set(MODELS)
        assert [spec.name for spec in module.signature().inputs] == ["input_0", "input_1"]
        losses = {name: [] for name in MODELS}
        for name, model in MODELS.items():
            for fqn, weight in model.named_parameters():
                np.testing.assert_array_equal(module.named_parameters(name)[fqn], weight.detach())
        for inputs in BATCHES:
            for name in MODELS:
                losses[name] += our_losses(module, [inputs], method=name)
        gradients = module.named_gradients()
        assert not np.shares_memory(gradients["p"], gradients["q"])
    for name, model in MODELS.items():
        assert_close(losses[name], sgd_losses(model, BATCHES))


def test_a_checkpoint_holds_every_methods_weights(data, tmp_path):
    with trainmod.load(data) as module, trainmod.load(data) as fresh:
        for name in MODELS:
            our_losses(module, BATCHES[:2], method=name)
        trainmod.save_checkpoint(tmp_path / "run.safetensors", module)
        trainmod.load_checkpoint(tmp_path / "run.safetensors", fresh)
        for name, model in MODELS.items():
            expected = sgd_losses(model, BATCHES)[2:]
            assert_close(our_losses(fresh, BATCHES[2:], method=name), expected)


def test_a_save_keeps_apart_weights_that_began_equal(data, tmp_path):
    with trainmod.load(data) as module:
        module.named_parameters()["p"][...] = 0.5
        expected = our_losses(module, BATCHES, lr=0)
        saved = module.save(tmp_path / "saved.pte")
    assert_close(upstream_losses(saved, BATCHES, lr=0), expected)
    assert_refused(lambda: trainmod.load(saved.read_bytes()[:-1]), "checksum")


def test_a_bad_label_changes_nothing_and_there_is_no_eval_graph(data, tmp_path):
    with trainmod.load(data) as module:
        for label in (4, -1, 2**40):
            with pytest.raises(trainmod.InputError, match="out of range"):
                module.execute_forward_backward("forward", (BATCHES[0][0], [0, label, 1]))
        assert_close(our_losses(module, BATCHES), sgd_losses(MODELS["forward"], BATCHES))
        assert_refused(lambda: module.export_inference(tmp_path / "x.pte"), "eval graph")


def test_weights_in_a_ptd_and_a_save_over_the_program(pair, tmp_path):
    program, weights = (shutil.copy(file, tmp_path) for file in pair)
    expected = sgd_losses(MODELS["forward"], BATCHES)
    assert_refused(lambda: trainmod.load(pair[0].read_bytes()), r"\.ptd")
    with trainmod.load(program) as module:
        assert_close(our_losses(module, BATCHES[:2]), expected[:2])
        module.save(program)
    assert_close(upstream_losses(program, BATCHES[2:]), expected[2:])
    with trainmod.load(program, data=weights) as module:
        assert_close(our_losses(module, BATCHES[2:]), expected[2:])


@pytest.mark.parametrize("file", ["nvflare/xor_test_model.pte", "executorch/xor.pte"])
def test_published_files_learn_xor(shared, file):
    x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], "f4"), np.array([0, 1, 1, 0])
    with trainmod.load(shared / "data" / file) as module:
        rows = module.signature().inputs[0].shape[0]
        optimizer = trainmod.optim.Adam(module.named_parameters(), 0.05)
        losses = []
        for start in list(range(0, 4, rows)) * 400:
            inputs = x[start : start + rows], y[start : start + rows]
            losses.append(module.execute_forward_backward("forward", inputs)[0])
            optimizer.step(module.named_gradients())
    assert np.mean(losses[-4:]) < 0.05 < np.mean(losses[:4])


def test_an_inference_program_is_refused():
    program = recipe({"forward": (nn.Linear(2, 2), (torch.ones(1, 2),))}, training=False)
    assert_refused(lambda: trainmod.load(bytes(program.buffer)), "inference-only")


def _set_index(pte):
    pte.plan("__et_training_gradients_index_forward")["values"][0]["val"][1]["value"] = 1


def _drop_table(pte):
    pte.plans.remove(pte.plan("__et_training_fqn_forward"))


def _reverse_gradients(pte):
    outputs = pte.plan("forward")["outputs"]
    pte.plan("forward")["outputs"] = outputs[:2] + outputs[2:8][::-1] + outputs[8:]


def _rename_operator(pte):
    pte.plan("forward")["operators"][0]["name"] = "aten::unheard_of"


def _ask_for_memory(pte):
    pte.plan("forward")["non_const_buffer_sizes"] = (0, 2**50)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_set_index, "disagree"),
        (_drop_table, "incomplete"),
        (_reverse_gradients, "disagree"),
        (_rename_operator, "no kernel.*unheard_of"),
        (_ask_for_memory, "memory"),
    ],
)
def test_a_program_that_contradicts_itself_is_refused(data, edit, cause):
    assert_refused(lambda: trainmod.load(edited(data, edit)), cause)


def test_every_truncation_is_refused(data):
    for size in [*range(8, 80), *range(80, len(data), len(data) // 60)]:
        assert_refused(lambda size=size: trainmod.load(data[:size]), "truncated")


CHANGES = st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4)


def changed(data, changes):
    data = bytearray(data)
    for place, byte in changes:
        data[int(place * len(data))] = byte
    return bytes(data)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(CHANGES, CHANGES)
def test_the_readers_give_a_whole_program_or_an_artifact_error(pair, in_program, in_weights):
    program, weights = (file.read_bytes() for file in pair)
    with contextlib.suppress(trainmod.ArtifactError):
        pte = container.read(changed(program, in_program), "the program")
        external.move_in(pte, changed(weights, in_weights), "the weights")
        described = tables.describe(pte, "the program")
        again = container.read(b"".join(container.pieces(pte)), "the copy")
        assert tables.describe(again, "the copy").methods == described.methods
