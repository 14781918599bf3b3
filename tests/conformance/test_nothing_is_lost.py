"""No save replaces the loaded artifact with something else, deletes a file, or widens a mode."""

import os
import shutil
import stat
import warnings
from pathlib import Path

import pytest

import trainmod
from trainmod import ArtifactError


def copy_of(case, folder):
    target = folder / case.path.name
    (shutil.copytree if case.path.is_dir() else shutil.copy)(case.path, target)
    return target


def files_of(artifact):
    return sorted(artifact.iterdir()) if artifact.is_dir() else [artifact]


def contents(artifact):
    return {file.name: file.read_bytes() for file in files_of(artifact)}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def spellings(file, folder):
    (folder / "symbolic").symlink_to(file)
    os.link(file, folder / "hard")
    (folder / "parent").symlink_to(file.parent)
    yield from (file, os.path.relpath(file), folder / "parent" / file.name)
    yield from (folder / "symbolic", folder / "hard")


def assert_refused(module, path):
    def batches():
        pytest.fail("training began")
        yield

    trainer = trainmod.Trainer(module, trainmod.optim.SGD(module.named_parameters()))
    for save in (
        lambda: trainmod.save_checkpoint(path, module),
        lambda: module.export_inference(path),
        lambda: trainer.fit(batches(), checkpoint=path),
    ):
        with pytest.raises(ArtifactError, match="belongs to the artifact"):
            save()


@pytest.mark.parametrize("saved_to", [None, "same", "other"])
def test_only_save_replaces_the_artifact(classifier, tmp_path, monkeypatch, saved_to):
    artifact = copy_of(classifier, tmp_path)
    monkeypatch.chdir(tmp_path)
    with trainmod.load(artifact.name) as module:
        if saved_to == "other":
            artifact = artifact.with_stem("other")
        if saved_to:
            module.save(artifact.name)
        before = contents(artifact)
        for number, file in enumerate(files_of(artifact)):
            (elsewhere := tmp_path / str(number)).mkdir()
            monkeypatch.chdir(elsewhere)
            for path in spellings(file, elsewhere):
                assert_refused(module, path)
        assert contents(artifact) == before
        module.save(artifact)
    trainmod.load(artifact).close()


def test_a_renamed_artifact_is_still_kept_and_its_old_name_is_free(classifier, tmp_path):
    artifact = copy_of(classifier, tmp_path)
    with trainmod.load(artifact) as module:
        moved = artifact.rename(tmp_path / "moved")
        assert_refused(module, files_of(moved)[0])
        for _ in range(2):
            trainmod.save_checkpoint(artifact, module)


def test_other_saves_may_go_beside_or_inside_the_artifact(classifier, tmp_path):
    artifact = copy_of(classifier, tmp_path)
    folder = artifact if artifact.is_dir() else tmp_path
    with trainmod.load(artifact) as module:
        for _ in range(2):
            trainmod.save_checkpoint(folder / "run.safetensors", module)
            module.export_inference(folder / "inference")
            module.save(artifact)
    assert {"run.safetensors", "inference"} < set(os.listdir(folder))


def test_a_save_keeps_each_files_mode(classifier, tmp_path):
    artifact = copy_of(classifier, tmp_path)
    artifact.chmod(0o750)
    for file, private in zip(files_of(artifact), (0o600, 0o640, 0o400, 0o660), strict=False):
        file.chmod(private)
    before = {path: mode(path) for path in (artifact, *files_of(artifact))}
    with trainmod.load(artifact) as module:
        module.save(artifact)
    assert {path: mode(path) for path in before} == before


def test_only_a_folder_with_a_files_name_is_warned_of(module, classifier, tmp_path):
    for name, like_a_file in (("x.onnx", True), ("x.PT", True), ("run-0.1", False), ("x", False)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            path = module.save(tmp_path / name)
        expected = [Path(__file__)] if like_a_file and path.is_dir() else []
        assert [Path(warning.filename) for warning in caught] == expected
