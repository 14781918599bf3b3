"""A model's chat template and tokenizer, applied as Transformers does but without it."""

import json
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.sandbox
from tokenizers import Tokenizer

IGNORED = -100
Messages = list[dict[str, Any]]


class Example(NamedTuple):
    tokens: list[int]
    # The token itself where the assistant writes it, and otherwise IGNORED.
    labels: list[int]


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str], tokenizer: Tokenizer) -> None:
        # A template comes with a downloaded model, so it gets no access to Python.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        self._template = environment.from_string(source, globals=special_tokens | functions)
        self.tokenizer = tokenizer

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens that the assistant's next turn follows."""
        text = self._render(messages, None, add_generation_prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def examples(self, messages: Messages, tools: Any = None) -> list[Example]:
        """The conversation, labelled with the assistant's turns.

        Some templates write a turn differently once others follow it, say without its reasoning.
        Such a turn is an example of its own, in the form that the model must produce.
        """
        whole = self._render(messages, tools)
        spans: dict[str, list[range]] = {}
        for turn in range(1, len(messages)):
            if messages[turn]["role"] == "assistant":
                before = self._render(messages[:turn], tools, add_generation_prompt=True)
                after = self._render(messages[: turn + 1], tools)
                span = range(_common_length(before, after), len(after.rstrip()))
                spans.setdefault(whole if whole.startswith(after) else after, []).append(span)
        return [self._labelled(text, written) for text, written in spans.items()]

    def _labelled(self, text: str, spans: list[range]) -> Example:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        labels = [
            token if any(start < span.stop and span.start < end for span in spans) else IGNORED
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
        return Example(encoding.ids, labels)

    def _render(self, messages: Messages, tools: Any, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template does not take this: {error}") from error


class _Generation(jinja2.ext.Extension):
    """Lets a template have Transformers' `{% generation %}` blocks."""

    tags = frozenset({"generation"})

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _common_length(a: str, b: str) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
