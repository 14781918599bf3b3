"""A file that cannot be trained raises `ArtifactError`, and the message names the cause."""

import io
import pickle
import zipfile

import numpy as np
import pytest

import trainmod
from tests.conformance.checks import inference_path, refused, run_python
from trainmod import ArtifactError


def zip_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


NOT_MODELS = {
    "text": b"epoch,loss\n1,0.5\n",
    "web page": b"<!DOCTYPE html><html><body>Not Found</body></html>",
    "git lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "zip archive": zip_archive(),
    "zeros": bytes(4096),
    "noise": np.random.default_rng(0).bytes(4096),
}


def files_of(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


def test_any_changed_byte_or_lost_tail_is_refused(batchnorm, tmp_path):
    printed = run_python("-m", "tests.conformance.children.damage", batchnorm.path, tmp_path)
    *not_refused, tries = printed.splitlines()
    assert not not_refused
    assert int(tries) > 1000


def test_a_missing_path_is_named(classifier, tmp_path):
    with refused(ArtifactError, "absent", "exist|[Nn]o such"):
        trainmod.load(tmp_path / f"absent{classifier.suffix}")


def test_an_empty_file_is_called_empty(classifier, tmp_path_factory):
    for index in range(len(files_of(classifier.path))):
        path = classifier.copy_to(tmp_path_factory.mktemp("blank"))
        file = files_of(path)[index]
        file.write_bytes(b"")
        with refused(ArtifactError, file.name, "empty"):
            trainmod.load(path)


def test_empty_bytes_are_called_empty():
    with refused(ArtifactError, "empty"):
        trainmod.load(b"")


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_of_another_kind_is_refused(classifier, tmp_path, kind):
    path = classifier.copy_to(tmp_path)
    for file in files_of(path):
        file.write_bytes(NOT_MODELS[kind])
    with refused(ArtifactError, path.name):
        trainmod.load(path)
    with refused(ArtifactError):
        trainmod.load(NOT_MODELS[kind])


def test_a_folder_that_holds_no_artifact_is_refused(classifier, tmp_path):
    path = tmp_path / f"model{classifier.suffix}"
    path.mkdir()
    with refused(ArtifactError, "folder"):
        trainmod.load(path)


def test_an_inference_model_is_not_trainable(module, classifier, tmp_path):
    path = inference_path(classifier, tmp_path)
    module.export_inference(path)
    for source in (path, path.read_bytes()):
        with refused(ArtifactError, "inference", "export"):
            trainmod.load(source)


def test_a_checkpoint_is_not_an_artifact(module, tmp_path):
    trainmod.save_checkpoint(tmp_path / "run.safetensors", module)
    with refused(ArtifactError, "load_checkpoint"):
        trainmod.load(tmp_path / "run.safetensors")
