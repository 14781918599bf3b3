"""The folder that export.py writes, and the PEFT adapter that tune.py adds to it."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy
from template import Template
from tokenizers import Tokenizer

import trainmod

VERSION = 1
SETTINGS, TOKENIZER = "chat.json", "tokenizer.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    # The name of the trainmod artifact in the folder.
    artifact: str
    chat_template: str
    special_tokens: dict[str, str]
    stop_tokens: list[int]
    # The most tokens in a training example, and in a chat.
    length: int
    context: int

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        try:
            settings = json.loads((folder / SETTINGS).read_bytes())
            if (version := settings.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}, not {VERSION}")
            return cls(folder, **settings)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{folder / SETTINGS} cannot be read ({error}). Pass a folder that export.py wrote."
            ) from error

    def write(self) -> None:
        settings = {"version": VERSION} | dataclasses.asdict(self)
        del settings["folder"]
        (self.folder / SETTINGS).write_text(json.dumps(settings, indent=2))

    def template(self) -> Template:
        tokenizer = Tokenizer.from_buffer((self.folder / TOKENIZER).read_bytes())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return Template(self.chat_template, self.special_tokens, tokenizer)

    def load(self, threads: int | None) -> trainmod.TrainingModule:
        return trainmod.load(self.folder / self.artifact, threads=threads, seed=0)

    def save_adapter(self, module: trainmod.TrainingModule, adapter: Path) -> None:
        files = {
            ADAPTER_CONFIG: (self.folder / ADAPTER_CONFIG).read_bytes(),
            ADAPTER_WEIGHTS: safetensors.numpy.save(_by_peft_name(module), {"format": "pt"}),
        }
        adapter.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            partial = adapter / f"{name}.partial"
            partial.write_bytes(data)
            partial.replace(adapter / name)

    def load_adapter(self, module: trainmod.TrainingModule, adapter: Path) -> None:
        weights = _by_peft_name(module)
        try:
            saved = safetensors.numpy.load((adapter / ADAPTER_WEIGHTS).read_bytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{adapter} is damaged ({error}). Run tune.py again.") from error
        if {n: x.shape for n, x in saved.items()} != {n: x.shape for n, x in weights.items()}:
            raise ValueError(f"{adapter} is of another model or rank. Run tune.py again.")
        for name, weight in weights.items():
            weight[...] = saved[name]


def _by_peft_name(module: trainmod.TrainingModule) -> dict:
    return {
        name.removeprefix("net.").replace(".default.", "."): weight
        for name, weight in module.named_parameters().items()
    }


def at_least(least: int, kind: type = int) -> Callable[[str], float]:
    """An argument's type, for a number with a lower bound."""

    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but is {text}")
        return kind(text)

    return number


def run(main: Callable[[], None]) -> None:
    """Call `main`, and report what the user can mend without a traceback."""
    try:
        main()
    except (trainmod.TrainmodError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
