"""Saves over an artifact that is more than one file."""

import os
import shutil
import struct

import pytest
import torch

import trainmod
from tests.unit.small_model import Small, X, Y
from trainmod import ArtifactError
from trainmod.backends.onnxruntime.format import ort_checkpoint, wire
from trainmod.io import atomic


class Wide(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def export_wide(path):
    model = Wide(32, 32)
    model.weight.requires_grad = path.suffix != ".pte"
    return trainmod.export(model, (torch.ones(2, 32),), path, verify=False)


@pytest.fixture
def side_files(monkeypatch):
    monkeypatch.setattr(wire, "INLINE_LIMIT", 3000)
    monkeypatch.setattr(ort_checkpoint, "INLINE_LIMIT", 3000)
    monkeypatch.setattr("trainmod.backends.executorch.lower.EXTERNAL_ABOVE", 3000)


def two_files(folder):
    return trainmod.OrtArtifacts(
        checkpoint=folder / "checkpoint", training_model=folder / "training_model.onnx"
    )


@pytest.mark.parametrize(
    ("name", "side"), [("m.onnx", "*.data"), ("m.pte", "*.ptd"), ("m", "m/*.data")]
)
def test_nothing_is_saved_over_a_side_file(side_files, tmp_path, name, side):
    module = trainmod.load(export_wide(tmp_path / name))
    (file,) = tmp_path.glob(side)
    with pytest.raises(ArtifactError, match="belongs to the artifact"):
        trainmod.save_checkpoint(file, module)
    with pytest.raises(ArtifactError, match="one part of the artifact"):
        module.save(file)


@pytest.mark.parametrize("backup", [shutil.copy, os.link])
def test_a_copy_of_a_model_keeps_its_data_and_new_data_is_as_private(side_files, tmp_path, backup):
    path = export_wide(tmp_path / "m.onnx")
    (old,) = tmp_path.glob("*.data")
    old.chmod(0o600)
    backup(path, tmp_path / "backup.onnx")
    module = trainmod.load(path)
    for _ in range(2):
        module.named_parameters()["weight"] += 1
        module.save(path)
    trainmod.load(tmp_path / "backup.onnx").close()
    assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("*.data")] == [0o600] * 2


def test_a_module_of_some_of_a_folders_files_leaves_the_others(tmp_path):
    folder = export_wide(tmp_path / "m")
    names = set(os.listdir(folder))
    module = trainmod.load(two_files(folder))
    module.named_parameters()["bias"][...] = 7
    with pytest.raises(ArtifactError, match="belongs to the artifact"):
        trainmod.save_checkpoint(folder / "eval_model.onnx", module)
    module.save(folder)
    assert set(os.listdir(folder)) == names
    assert trainmod.load(folder).evaluate("forward", (torch.zeros(2, 32),))[0] == 49

    example = torch.tensor(X[:4]), torch.tensor(Y[:4])
    other = trainmod.export(Small(), example, tmp_path / "other", verify=False)
    with pytest.raises(ArtifactError, match=r"eval_model\.onnx and .* of another model"):
        module.save(other)
    assert "last.bias" in trainmod.load(other).named_parameters()


def save_folder(path, *names):
    with atomic.staged(path) as staged:
        assert staged.parent.stat().st_mode & 0o077 == 0
        staged.mkdir()
        for name in ("training_model.onnx", *names):
            (staged / name).write_text("new")


def test_a_folders_new_and_linked_files_are_as_private_as_the_old(tmp_path):
    save_folder(folder := tmp_path / "m")
    (secret := tmp_path / "secret").write_text("old")
    secret.chmod(0o600)
    (folder / "checkpoint").symlink_to(secret)
    (folder / "notes").mkdir(0o700)
    save_folder(folder, "checkpoint", "checkpoint.data")
    for name in ("checkpoint", "checkpoint.data", "notes"):
        assert (folder / name).stat().st_mode & 0o077 == 0
    assert secret.read_text() == "old"


def test_an_access_list_does_not_become_the_groups_right(tmp_path):
    atomic.write(path := tmp_path / "m", b"old")
    # The owner and user 1234 may read and write, and the group may not.
    entries = [(0x01, 6, -1), (0x02, 6, 1234), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", access)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    atomic.write(path, b"new")
    assert os.getxattr(path, "system.posix_acl_access") == access


def test_a_users_folder_is_not_taken_for_a_killed_saves(tmp_path):
    (mine := tmp_path / ".trainmod-staging-notes").mkdir()
    atomic.write(tmp_path / "m", b"new")
    assert mine.exists()
