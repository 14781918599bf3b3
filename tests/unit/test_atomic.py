"""Kills and full disks are tried on every backend's own saves, in the conformance suite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from trainmod import ArtifactError, InputError
from trainmod.io import atomic


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def save_folder(path, text, *names):
    with atomic.staged(path) as staged:
        staged.mkdir()
        for name in ("training_model.onnx", *names):
            (staged / name).write_text(text)


def save_pair(path, companion, text):
    with atomic.staged(path) as staged:
        staged.write_text(f"\x08see {companion}")
        staged.with_name(companion).write_text(text)


def test_a_save_that_raises_leaves_only_the_old_file(tmp_path):
    atomic.write(tmp_path / "model", b"old")
    with pytest.raises(ZeroDivisionError), atomic.staged(tmp_path / "model") as staged:
        staged.write_text("new")
        raise ZeroDivisionError
    assert os.listdir(tmp_path) == ["model"]
    assert contents(tmp_path) == {"model": "old"}


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    atomic.write(tmp_path / "model", b"old")
    (tmp_path / "model").chmod(0o600)
    (tmp_path / "link").symlink_to("model")
    atomic.write(tmp_path / "link", b"n", b"ew")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "model").read_text() == "new"
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600


def test_replacing_a_folder_keeps_every_file_that_it_does_not_replace(tmp_path):
    folder = tmp_path / "run"
    save_folder(folder, "old", "eval_model.onnx")
    (folder / "logs").mkdir()
    (folder / "logs" / "loss.csv").write_text("mine")
    (folder / "training_model.backup.onnx").write_text("mine")
    save_folder(folder, "new")
    assert contents(tmp_path) == {
        "run/training_model.onnx": "new",
        "run/eval_model.onnx": "old",
        "run/logs/loss.csv": "mine",
        "run/training_model.backup.onnx": "mine",
    }


def test_the_working_directory_can_be_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("old", "new"):
        save_folder(".", text)
        assert Path("training_model.onnx").read_text() == text


def test_a_folder_of_other_things_is_refused(tmp_path):
    (tmp_path / "checkpoint").write_text("mine")
    with pytest.raises(ArtifactError, match="holds other files"):
        save_folder(tmp_path, "new", "checkpoint")
    assert contents(tmp_path) == {"checkpoint": "mine"}


def test_a_file_and_a_folder_do_not_replace_each_other(tmp_path):
    atomic.write(tmp_path / "file", b"old")
    with pytest.raises(ArtifactError, match="is a file"):
        save_folder(tmp_path / "file", "new")
    with pytest.raises(ArtifactError, match="is a folder"):
        atomic.write(tmp_path, b"new")


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ArtifactError, match="pipe"):
        atomic.write(tmp_path / "pipe", b"new")


def test_a_companion_that_would_be_overwritten_is_refused(tmp_path):
    for _ in range(2):
        save_pair(tmp_path / "m.pte", "m.ptd", "old")
    with pytest.raises(ArtifactError, match=r"m\.ptd exists"):
        save_pair(tmp_path / "m.pte", "m.ptd", "new")
    assert contents(tmp_path)["m.ptd"] == "old"


def test_only_the_replaced_files_own_data_is_removed(tmp_path):
    names = [f"m.onnx.{digit * 16}.data" for digit in "012"]
    save_pair(tmp_path / "m.onnx", names[0], "renamed")
    (tmp_path / "m.onnx").rename(tmp_path / "backup.onnx")
    save_pair(tmp_path / "m.onnx", names[1], "old")
    save_pair(tmp_path / "m.onnx", names[2], "new")
    assert contents(tmp_path).keys() == {"backup.onnx", "m.onnx", names[0], names[2]}


def test_the_next_save_clears_what_a_killed_one_left_but_not_a_running_one(tmp_path):
    killed = (
        "import os, sys\nfrom trainmod.io import atomic\n"
        "with atomic.staged(sys.argv[1]) as path:\n path.write_text('half')\n os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "a"], check=True, cwd=ROOT)
    assert list(contents(tmp_path).values()) == ["half"]
    with atomic.staged(tmp_path / "a") as running:
        running.write_text("a")
        atomic.write(tmp_path / "b", b"b")
    assert contents(tmp_path) == {"a": "a", "b": "b"}


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ArtifactError, match="Create its folder"):
        atomic.write(tmp_path / "absent" / "model", b"new")


@pytest.mark.parametrize("path", ["", "a\0b", None, 3, b"model"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(InputError, match="must name a file"):
        atomic.write(path, b"new")
