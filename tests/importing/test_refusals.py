"""What `from_onnx` and `load` say of files that they cannot use."""

import random
import shutil

import pytest
import torch

import trainmod
from tests.importing.families import FAMILIES
from tests.importing.support import parse
from trainmod import ArtifactError, ExportError, InputError

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def one_graph(nodes, opset=21):
    return parse(f"g (float[2] x) => (float[] y) {{ {nodes} }}", opset).SerializeToString()


@pytest.mark.parametrize(
    ("source", "error", "text"),
    [
        (one_graph("[mine] y = local.Odd(x)"), ExportError, "local.Odd node 'mine'"),
        (one_graph("[mine] y = Cast<to = 8>(x)"), ExportError, "Cast node 'mine'.*STRING"),
        (one_graph("[mine] y = Relu<new = 1>(x)"), ExportError, "Relu node 'mine'.*'new'"),
        (one_graph("y = Add(x, x)", opset=6), ExportError, "version_converter"),
        (one_graph("y = Relu(x)", opset=999), ExportError, "opset 999"),
        (one_graph("y = Relu(z)"), ArtifactError, "damaged.*'z'"),
        (one_graph("y = Add(x)"), ArtifactError, "damaged.*1 inputs"),
        (one_graph("y = Concat(x)"), ArtifactError, "damaged.*'axis'"),
        (one_graph("y = Relu(z) z = Relu(y)"), ArtifactError, "cycle"),
        (one_graph("y = Relu(x) y = Relu(x)"), ArtifactError, "twice"),
        (one_graph("y = Relu(x)")[:-20], ArtifactError, "truncated"),
        (b"", ArtifactError, "empty"),
        (b"PK\x03\x04" + bytes(40), ArtifactError, "zip archive"),
        (POINTER, ArtifactError, "Git LFS pointer"),
        ("nowhere.onnx", ArtifactError, "cannot read"),
        (3, InputError, "path or bytes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_source_is_explained(source, error, text):
    with pytest.raises(error, match=text):
        trainmod.from_onnx(source)


def test_outputs_can_stop_before_an_unsupported_node():
    module = trainmod.from_onnx(one_graph("z = Relu(x) y = local.Odd(z)"), outputs=["z"])
    assert module(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]


def test_nodes_may_come_out_of_order():
    module = trainmod.from_onnx(one_graph("y = Neg(z) z = Relu(x)"))
    assert module(torch.tensor([-1.0, 1.0])).tolist() == [0, -1]


@pytest.mark.parametrize("family", ["control", "images", "quantised"])
def test_a_changed_byte_gives_a_module_or_an_error_of_ours(family):
    whole, rng, refused = FAMILIES[family]().SerializeToString(), random.Random(0), 0
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            trainmod.from_onnx(data)
        except trainmod.TrainmodError:
            refused += 1
    assert refused > 30


def test_load_sends_an_inference_model_to_from_onnx():
    with pytest.raises(ArtifactError, match=r"inference-only.*from_onnx"):
        trainmod.load(one_graph("y = Relu(x)"))


@pytest.mark.parametrize("read", [trainmod.load, trainmod.from_onnx])
class TestOtherFiles:
    @pytest.mark.parametrize("name", ["checkpoint", "training_model.onnx", "eval_model.onnx"])
    def test_a_pointer_in_a_folder(self, read, name, shared, tmp_path):
        folder = shutil.copytree(shared / "data" / "onnxruntime_go", tmp_path / "folder")
        (folder / name).unlink()
        (folder / name).write_bytes(POINTER)
        with pytest.raises(ArtifactError, match=f"{name} is a Git LFS pointer"):
            read(folder)

    def test_ort_files(self, read, shared):
        folder = shared / "data" / "onnxruntime_testdata" / "ort_format"
        model = folder / "training_model.ort"
        separate = trainmod.OrtArtifacts(checkpoint=folder / "checkpoint", training_model=model)
        for source in (folder, model, model.read_bytes(), separate):
            with pytest.raises(ArtifactError, match=r"\.ort format") as caught:
                read(source)
            assert "damaged" not in str(caught.value)

    def test_a_nominal_checkpoint(self, read, shared):
        folder = shared / "data" / "onnxruntime_testdata"
        checkpoint, model = folder / "nominal_checkpoint", folder / "training_model.onnx"
        separate = trainmod.OrtArtifacts(checkpoint=checkpoint, training_model=model)
        for source in (folder, checkpoint, separate):
            with pytest.raises(ArtifactError, match="is a nominal checkpoint"):
                read(source)
