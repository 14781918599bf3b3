"""A JSONL file of conversations, as examples to train on."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from template import IGNORED, Example, Messages, Template

ROLES = ("system", "developer", "user", "assistant", "tool")
_FORM = (
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
)


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    conversations: int = 0
    # How many were too long, and how many of those had nothing of the assistant's left.
    cut: int = 0
    left_out: int = 0


def read(path: Path, template: Template, length: int) -> Dataset:
    """The file's conversations, cut to `length` tokens. A ValueError names any line at fault."""
    data = Dataset()
    for number, line in _lines(path):
        try:
            record = json.loads(line)
            examples = template.examples(_messages(record), record.get("tools"))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: this is not JSON ({error.msg}: column {error.colno}). "
                f"Write each conversation on one line, as {_FORM}."
            ) from error
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from error
        cut = [Example(tokens[:length], labels[:length]) for tokens, labels in examples]
        kept = [example for example in cut if set(example.labels[1:]) - {IGNORED}]
        data.examples += kept
        data.conversations += 1
        data.cut += cut != examples
        data.left_out += not kept
    if not data.conversations:
        raise ValueError(f"{path} holds no conversation. Write one on each line, as {_FORM}.")
    if not data.examples:
        raise ValueError(
            f"no conversation in {path} reaches an assistant's turn within {length} tokens. "
            "Export with a larger --length."
        )
    return data


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {number}: this is not UTF-8. Save it as that.") from error
    # `splitlines` would also split at characters that a JSON string may hold.
    for number, line in enumerate(re.split("\r*\n|\r", text), 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
            yield number, line


def _messages(record: Any) -> Messages:
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(f'it has no list of "messages". Write it as {_FORM}')
    messages = [_message(message, number) for number, message in enumerate(messages, 1)]
    if all(message["role"] != "assistant" for message in messages[1:]):
        raise ValueError('it has no reply with the role "assistant", so there is nothing to learn')
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(r"it has half of a \ud800-style pair, which is no character") from error
    return messages


def _message(message: Any, number: int) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, dict) else None
    if role not in ROLES:
        raise ValueError(
            f'the "role" of message {number} is {json.dumps(role)}, but must be one of '
            f"{', '.join(ROLES)}"
        )
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f'message {number} needs text as its "content"')
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
