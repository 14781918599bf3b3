"""The chat example: exported here, then tuned and talked to in an environment without torch."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import trainmod
from tests.support import ROOT

pytestmark = pytest.mark.examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPTS = ROOT / "examples" / "chat"
LENGTH = 64
SYSTEM = {"role": "system", "content": "Help."}
QUESTION, ANSWER = "Who are you?", "I am Beacon 🦜, of the Varn café."


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def line(messages):
    return json.dumps({"messages": messages}, ensure_ascii=False)


@pytest.fixture(scope="module")
def example():
    """Imports the example's modules, which import each other by their bare names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        yield importlib.import_module


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def template_of(example, tokenizer):
    return lambda source=tokenizer.chat_template: example("template").Template(
        source, tokenizer.special_tokens_map, tokenizer.backend_tokenizer
    )


CONVERSATIONS = [
    turns("Hi", "Hello."),
    [SYSTEM, *turns('Say <b>"é"</b>', "🦜 é\u2028ok", "Again", "Hello.\n\nBye", "Unanswered")],
    turns("Hello.", "Hello.", "assistant\n", ""),
]
# In the manner of Llama 2's, with Transformers' marks around what the assistant writes.
MARKED = """{{ bos_token }}
{% for m in messages %}
  {% if m.role == 'assistant' %}
{% generation %}{{ m.content + eos_token }}{% endgeneration %}
    {% continue %}
  {% endif %}
[{{ m.role | upper }}] {{ m.content | tojson }} [END]
{% endfor %}"""


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_tokens_and_labels_are_those_of_transformers(messages, tokenizer, template_of):
    own = tokenizer.chat_template
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    marked = own.replace(
        turn,
        "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
        "{{ message.content + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}{% else %}"
        f"{turn}{{% endif %}}",
    )
    for source, oracle in ((own, marked), (MARKED, MARKED)):
        (ours,) = template_of(source).examples(messages)
        theirs = tokenizer.apply_chat_template(
            messages, chat_template=oracle, return_assistant_tokens_mask=True
        )
        assert ours.tokens == theirs["input_ids"]
        assert ours.labels == np.where(theirs["assistant_masks"], ours.tokens, -100).tolist()
        prompt = tokenizer.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=True
        )
        assert template_of(source).prompt(messages) == prompt["input_ids"]


def test_a_turn_that_the_template_later_rewrites_is_learned_as_it_was(tokenizer, template_of):
    source = (
        "{% for m in messages %}{{ m.role }}:{{ '\n' }}"
        "{{ m.content if loop.last else m.content.split('|')[-1] }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    examples = template_of(source).examples(turns("a", "think|one", "b", "more|two"))
    learned = [tokenizer.decode([x for x in labels if x >= 0]) for _, labels in examples]
    assert learned == ["think|one<|im_end|>", "more|two<|im_end|>"]


@pytest.fixture
def read(example, template_of, tmp_path):
    def read(data):
        (tmp_path / "data.jsonl").write_bytes(data.encode() if isinstance(data, str) else data)
        return example("conversations").read(tmp_path / "data.jsonl", template_of(), LENGTH)

    return read


GOOD = line(turns("Hi", "Café\u2028ok"))
IN_PARTS = line(turns([{"type": "text", "text": "Hi"}], "Café\u2028ok"))


@pytest.mark.parametrize(
    "data",
    [
        f"\ufeff{GOOD}\r\n\r\n \t\r\n{GOOD}",
        f"\ufeff{GOOD}\n\ufeff{GOOD}\n",
        f"{GOOD}\r{IN_PARTS}\r",
        f"{GOOD}\r\n{GOOD}\r\n".encode("utf-16"),
    ],
)
def test_a_file_may_be_saved_in_any_usual_way(data, read):
    assert read(data) == read(f"{GOOD}\n{GOOD}\n")


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (GOOD[:-1], "not JSON"),
        (GOOD.replace("\u2028", "").encode("cp1252"), "not UTF-8"),
        ("[1]", 'no list of "messages"'),
        ('{"prompt": "a"}', 'no list of "messages"'),
        (line(["Hi"]), '"role" of message 1'),
        (GOOD.replace("assistant", "gpt"), '"role" of message 2 is "gpt"'),
        (line(turns("Hi", None)), "message 2 needs text"),
        (line(turns("Hi")), "nothing to learn"),
        (json.dumps({"messages": turns("Hi", "\ud83d")}), "no character"),
    ],
)
def test_a_malformed_line_is_named(bad, problem, read):
    bad = bad.encode() if isinstance(bad, str) else bad
    with pytest.raises(ValueError, match=f"line 3: .*{problem}"):
        read(GOOD.encode() + b"\r\n\r\n" + bad + b"\r\n" + GOOD.encode())


def test_long_conversations_are_cut_and_counted(read):
    long = "word " * LENGTH
    data = read("\n".join([GOOD, line(turns("Hi", long)), line(turns(long, "Hi"))]))
    assert (data.conversations, data.cut, data.left_out, len(data.examples)) == (3, 2, 1, 2)
    assert len(data.examples[1].tokens) == LENGTH


@pytest.fixture(scope="module")
def without_torch():
    python = ROOT / ".venv-stock" / "bin" / "python"
    if not python.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `make test-examples`")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    return python


def run(python, script, *arguments, typed=None):
    command = [python, SCRIPTS / script, *map(str, arguments)]
    result = subprocess.run(
        command, input=typed, capture_output=True, encoding="utf-8", timeout=3000
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("layers", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_export_tune_resume_chat_and_load_in_peft(
    layers, without_torch, example, tokenizer, tmp_path, monkeypatch
):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    base = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers).float()
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    folder, data = tmp_path / "bot", tmp_path / "data.jsonl"
    sizes = ["--length", LENGTH, "--context", 128]
    run(sys.executable, "export.py", folder, "--model", tmp_path / "base", *sizes)

    first = [SYSTEM, *turns(QUESTION, ANSWER)]
    both = [SYSTEM, *turns(QUESTION, ANSWER, "How tall?", "41 metres.")]
    data.write_text(f"{line(both)}\n{line(turns('word ' * LENGTH, 'No.'))}", encoding="utf-8")
    tune = [folder, data, "--epochs", "40", "--lr", "0.005", "--threads", "1"]
    command = [without_torch, SCRIPTS / "tune.py", *tune]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as stopped:
        assert f"Cut to {LENGTH} tokens: 1" in stopped.stdout.readline()
        next(text for text in stopped.stdout if text.startswith("epoch 2:"))
        stopped.send_signal(signal.SIGINT)
        stopped.communicate()
    epochs = re.findall(r"epoch (\d+)", run(without_torch, "tune.py", *tune))
    assert 2 < int(epochs[0]) < int(epochs[-1]) == 40

    chat = [folder, "--system", SYSTEM["content"], "--max-tokens", 20]
    typed = f"{QUESTION}\n\nHow tall?\n" + f"{'word ' * 40}\n" * 3
    replies = run(without_torch, "chat.py", *chat, typed=typed)
    assert replies.startswith(f"{ANSWER}\n41 metres.\n")
    assert ANSWER not in run(without_torch, "chat.py", *chat, "--untuned", typed=QUESTION)

    bundle, tokens = example("bundle").Bundle.read(folder), tokenizer.apply_chat_template(first)
    tokens = tokens["input_ids"]
    with torch.no_grad():
        for weight in (x for x in base.parameters() if x.ndim == 2):  # to int8, as ours are
            peaks = weight.abs().amax(1, keepdim=True)
            weight.copy_((weight / peaks * 127).round() * peaks / 127)
        tuned = PeftModel.from_pretrained(base, folder / "adapter")
        expected = tuned(torch.tensor([tokens])).logits[0].numpy()
    with trainmod.load(folder / bundle.artifact) as module:
        bundle.load_adapter(module, folder / "adapter")
        decoder = example("decoding").Decoder(module)
        # In order, and then back to an earlier place in the cache.
        for end in (*range(len(tokens) - 10, len(tokens)), len(tokens) - 5):
            error = decoder.logits_after(tokens[:end]) - expected[end - 1]
            assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(expected[end - 1])
