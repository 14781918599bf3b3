"""What the two conversions make of damaged, foreign and partial files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import trainmod
from tests.conformance.checks import contents, refused
from tests.support import ROOT
from trainmod import ArtifactError, InputError
from trainmod.io import checkpoint_file

VELOCITY = "__trainmod_optimizer__/momentum_buffer/w"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "standalone_v1_onnx", tmp_path / "app")


@pytest.fixture
def state(folder):
    """The weights, their velocity, the step count's three digits, and the fingerprint."""
    state = np.fromfile(folder / "state.bin", "<f4")
    state[4:11] = 1e-42, -0.0, 3, 4, 5, 6, 0
    return state


@pytest.fixture
def checkpoint(folder, state, tmp_path):
    return trainmod.state_to_checkpoint(folder, state, tmp_path / "checkpoint")


def changed(state, position, value):
    return np.where(np.arange(len(state)) == position, np.float32(value), state)


@pytest.mark.parametrize(
    "form", [np.ndarray.tobytes, np.ndarray.tolist, lambda x: x.astype(">f4"), memoryview]
)
def test_a_state_may_come_in_any_exact_form(folder, state, tmp_path, form):
    file = trainmod.state_to_checkpoint(str(folder), form(state), tmp_path / "file")
    assert checkpoint_file.read(file)[1]["optimizer"]["step"] == 5 + 6 * 2**24
    assert trainmod.checkpoint_to_state(folder, file).tobytes() == state.tobytes()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: x[:-1], "length 15|has 60"),
        (lambda x: np.tile(x, 2), "length 15|has 60"),
        (lambda x: x.byteswap(), "fingerprint"),
        (lambda x: changed(x, 14, 1), "fingerprint"),
        (lambda x: changed(x, 8, 0.5), "step count"),
        (lambda x: changed(x, 8, np.nan), "step count"),
        (lambda x: changed(x, 9, 2**24), "step count"),
        (lambda x: changed(changed(x, 8, -1), 9, 0), "step count"),
        (lambda x: changed(x, 10, 2**20), "step count"),
    ],
)
def test_a_wrong_state_is_refused(folder, state, tmp_path, damage, words):
    with refused(InputError, words):
        trainmod.state_to_checkpoint(folder, damage(state), tmp_path / "file")
    damage(state).tofile(tmp_path / "state")
    with refused(ArtifactError, words):
        trainmod.state_to_checkpoint(folder, tmp_path / "state", tmp_path / "file")
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("given", [None, {}, b"abc", np.zeros(15, int), np.zeros((1, 15), "f")])
def test_what_is_no_state_is_refused(folder, tmp_path, given):
    with refused(InputError, "state"):
        trainmod.state_to_checkpoint(folder, given, tmp_path / "file")


@pytest.mark.parametrize(
    "name", ["state.bin", "trainmod.json", "train.onnx", "weights.data", "mine"]
)
def test_a_checkpoint_does_not_replace_what_the_app_needs(folder, name):
    shutil.copy(folder / "state.bin", folder / "mine")
    before = contents(folder)
    with refused(ArtifactError, "another path"):
        trainmod.state_to_checkpoint(folder, folder / "mine", folder / name)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:-30], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "{}", "no format version"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade trainmod"),
        (lambda text: text.replace('"offset": 4', '"offset": 5'), "checksum"),
        (lambda text: text.replace('"length"', '"size"'), "checksum"),
        (lambda text: text.replace('"frozen_hash"', '"hash"'), "lacks 'frozen_hash'"),
    ],
)
def test_a_damaged_description_is_refused(folder, checkpoint, damage, words):
    file = folder / "trainmod.json"
    file.write_text(damage(file.read_text()))
    with refused(ArtifactError, "trainmod.json", words):
        trainmod.checkpoint_to_state(folder, checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_may_be_formatted_and_added_to(folder, state, checkpoint, encoding):
    file = folder / "trainmod.json"
    document = json.loads(file.read_text().replace(": 0.0", ": 0")) | {"note": "é"}
    file.write_text(json.dumps(document, indent="\t", sort_keys=True), encoding, newline="\r\n")
    assert trainmod.checkpoint_to_state(folder, checkpoint).tobytes() == state.tobytes()


def test_missing_files_are_named(folder, checkpoint, tmp_path):
    for wrong in (tmp_path, tmp_path / "absent", folder / "train.onnx"):
        with refused(ArtifactError, "export_standalone"):
            trainmod.checkpoint_to_state(wrong, checkpoint)
    for wrong in (folder, tmp_path / "absent"):
        with refused(ArtifactError, wrong.name):
            trainmod.state_to_checkpoint(folder, wrong, checkpoint)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors, facts: tensors.pop("w"), "lacks: 'w'"),
        (lambda tensors, facts: tensors.update(v=np.ones(1, "f")), "does not train: 'v'"),
        (lambda tensors, facts: tensors.update(w=np.ones((2, 2), "f")), "shape"),
        (lambda tensors, facts: tensors.pop(VELOCITY), "momentum_buffer/w"),
        (lambda tensors, facts: facts.update(frozen_hash="0"), "other frozen weights"),
        (lambda tensors, facts: facts["optimizer"].update(kind="Adam"), "state of Adam"),
        (lambda tensors, facts: facts["optimizer"].update(steps={"w": 1}), "joined"),
        (lambda tensors, facts: facts["optimizer"].update(step=-1), "step count"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(folder, checkpoint, edit, words):
    tensors, facts = checkpoint_file.read(checkpoint)
    edit(tensors, facts)
    checkpoint_file.write(checkpoint, tensors, facts)
    with refused(ArtifactError, words):
        trainmod.checkpoint_to_state(folder, checkpoint)


def test_other_options_in_a_checkpoint_are_warned_of(folder, state, checkpoint):
    tensors, facts = checkpoint_file.read(checkpoint)
    facts["optimizer"]["groups"][0]["momentum"] = 0.9
    checkpoint_file.write(checkpoint, tensors, facts)
    with pytest.warns(UserWarning, match="other options"):
        assert trainmod.checkpoint_to_state(folder, checkpoint).tobytes() == state.tobytes()


def test_plain_weights_start_the_optimizer_afresh(folder, state, tmp_path):
    save_file({"w": np.float16([1, 2, 3, 4]), "frozen": np.ones(3)}, tmp_path / "plain")
    with pytest.warns(UserWarning, match="'frozen'"):
        found = trainmod.checkpoint_to_state(folder, tmp_path / "plain")
    assert found.tolist() == [1, 2, 3, 4, *[0] * 7, *state[11:]]
