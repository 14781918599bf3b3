"""Each example, run as a user runs it, at a small size. Between them they use every backend."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.examples

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments, status=0):
        command = [sys.executable, ROOT / "examples" / script, *map(str, arguments)]
        environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200
        )
        output = result.stdout + result.stderr
        assert result.returncode == status, output
        return output

    return run


def figures(pattern, output):
    return [float(figure) for figure in re.findall(pattern, output)]


def test_digits_reach_97_percent_on_both_backends(run):
    output = run("digits.py")
    for backend in ("executorch", "onnxruntime-training"):
        (accuracy,) = figures(backend + r": held-out accuracy ([\d.]+)%, [\d.]+ ms", output)
        assert accuracy >= 97
    assert "epoch 10/10: 100%" in output


def test_digits_fail_when_trained_too_little(run):
    assert "below 97%" in run("digits.py", "--backend", "onnxruntime", "--epochs", 1, status=1)


def test_a_carried_state_predicts_better_than_a_reset_one(run, tmp_path):
    output = run("streaming_lstm.py", "--backend", "executorch", "--steps", 400)
    carried, reset = figures(r"loss ([\d.]+)", output)
    assert carried < reset / 5
    assert (tmp_path / "streaming_loss.png").read_bytes().startswith(b"\x89PNG")


def test_captured_states_classify(run):
    output = run("hidden_states.py", "--backend", "onnxruntime-training", "--steps", 300)
    assert "(30, 8, 32)" in output
    assert figures(r"accuracy ([\d.]+)%", output)[0] > 85


@pytest.mark.parametrize("source", [[], ["--onnx", "small.onnx"]], ids=["torch", "onnx"])
def test_text_classification_follows_pytorch(run, tmp_path, source):
    import onnx.utils
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    AutoModel.from_pretrained(ENCODER, num_hidden_layers=1).save_pretrained(tmp_path / "small")
    AutoTokenizer.from_pretrained(ENCODER).save_pretrained(tmp_path / "small")
    if source:
        whole = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        inputs = ["input_ids", "attention_mask", "token_type_ids"]
        first_layer = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
        onnx.utils.extract_model(whole, tmp_path / "small.onnx", inputs, [first_layer], False)
    topics = {"fruit": "apple pear plum cherry", "animal": "dog cat horse cow"}
    rows = [
        f"{opening} {word}{', really' * repeats};{topic}"
        for topic, words in topics.items()
        for word in words.split()
        for opening in ("I saw a", "Where is the", "Café", "Look at that big")
        for repeats in range(4)
    ]
    content = "\r\n".join(["My notes", "Text;Label", *rows])
    (tmp_path / "rows.csv").write_bytes(content.encode("cp1252"))

    arguments = ["rows.csv", "--encoding", "cp1252", "--model", "small", "--epochs", 5]
    arguments += ["--compare", "--output", "out", *source]
    ours, pytorch = figures(r"accuracy ([\d.]+)%", run("text_classification.py", *arguments))
    assert ours == pytorch > 90

    encoded = AutoTokenizer.from_pretrained(tmp_path / "out")(["a plum"], return_tensors="np")
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    (logits,) = session.run(None, {"tokens": encoded.input_ids, "mask": encoded.attention_mask})
    assert (tmp_path / "out" / "labels.txt").read_text().split()[logits.argmax()] == "fruit"
