"""The Whisper example, against Transformers' own generation."""

import subprocess
import sys
import wave

import numpy as np
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.examples

MODEL = "openai/whisper-tiny"
RATE = 16000
TEXT = "Seven green herons of Varn."


def vowels():
    """Eight seconds of a buzz through moving formants, which Whisper takes for speech."""
    time = np.arange(8 * RATE) / RATE
    formants = 500 + 250 * np.sin(5 * time), 1500 + 600 * np.sin(23 * time)
    sound = sum(
        np.sin(2 * np.pi * pitch * time) * np.exp(-(((pitch - formant) / 120) ** 2))
        for pitch in range(120, 3000, 120)
        for formant in formants
    )
    return (5000 * sound * np.abs(np.sin(11 * time))).astype("<i2")


def test_it_transcribes_as_generate_does_and_then_learns(tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    samples = vowels()
    with wave.open(str(tmp_path / "clip.wav"), "wb") as clip:
        clip.setparams((1, 2, RATE, 0, "NONE", ""))
        clip.writeframes(samples.tobytes())
    script = [sys.executable, ROOT / "examples" / "transcribe.py", tmp_path / "clip.wav"]
    result = subprocess.run([*script, "--text", TEXT], capture_output=True, timeout=1200)
    assert result.returncode == 0, result.stderr.decode()
    lines = dict(line.split(": ", 1) for line in result.stdout.decode().splitlines())

    processor = WhisperProcessor.from_pretrained(MODEL)
    features = processor(samples / 2**15, sampling_rate=RATE, return_tensors="pt").input_features
    net = WhisperForConditionalGeneration.from_pretrained(MODEL)
    (tokens,) = net.generate(features, language="en", task="transcribe", max_new_tokens=124)
    assert len(tokens) > 2
    assert lines["heard"] == processor.decode(tokens, skip_special_tokens=True).strip()
    assert lines["tuned"] == TEXT
