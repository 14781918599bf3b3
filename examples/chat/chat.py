"""Chat with an exported model and its adapter. Ctrl-C stops a reply, and Ctrl-D ends the chat."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from bundle import Bundle, at_least, run
from decoding import Decoder
from template import Messages
from tokenizers.decoders import DecodeStream


class Chat:
    def __init__(self, bundle: Bundle, decoder: Decoder, system: str | None) -> None:
        self._bundle, self._decoder, self._template = bundle, decoder, bundle.template()
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: Messages = []

    def reply(self, text: str, max_tokens: int, temperature: float) -> Iterator[str]:
        """Yield the reply's text as it is made."""
        turns, prompt = self._fitted([*self._turns, {"role": "user", "content": text}], max_tokens)
        answer = {"role": "assistant", "content": ""}
        self._turns = [*turns, answer]
        # A token may hold only part of a character.
        stream = DecodeStream(skip_special_tokens=True)
        count = min(max_tokens, self._bundle.context - len(prompt))
        for token in self._decoder.generate(prompt, count, temperature):
            if token in self._bundle.stop_tokens:
                return
            if piece := stream.step(self._template.tokenizer, token):
                answer["content"] += piece
                yield piece

    def _fitted(self, turns: Messages, max_tokens: int) -> tuple[Messages, list[int]]:
        """The latest turns that leave room for a reply, and their tokens."""
        context = self._bundle.context
        for first in range(0, len(turns), 2):
            prompt = self._template.prompt(self._system + turns[first:])
            if len(prompt) + min(max_tokens, context // 4) <= context:
                break
        if len(prompt) >= context:
            raise ValueError(
                f"this message makes a prompt of {len(prompt)} tokens, and a chat holds {context}. "
                "Shorten it, or export with a larger --context."
            )
        return turns[first:], prompt


def messages() -> Iterator[str]:
    """The user's lines, typed or piped."""
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                yield text


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="what export.py wrote")
    add("--adapter", type=Path, help="default: FOLDER/adapter, if tune.py has written it")
    add("--untuned", action="store_true", help="use no adapter")
    add("--system", help="a system prompt, in place of the template's own")
    add("--max-tokens", type=at_least(1), default=256, help="in a reply")
    add("--temperature", type=at_least(0, float), default=0, help="0 takes the likeliest token")
    add("--threads", type=at_least(1))
    return parser.parse_args()


def main() -> None:
    options = parse()
    sys.stdin.reconfigure(errors="replace")
    sys.stdout.reconfigure(errors="replace")
    bundle = Bundle.read(options.folder)
    adapter = options.adapter or bundle.folder / "adapter"
    with bundle.load(options.threads) as module:
        if not options.untuned and (options.adapter or adapter.exists()):
            bundle.load_adapter(module, adapter)
        chat = Chat(bundle, Decoder(module), options.system)
        for text in messages():
            try:
                for piece in chat.reply(text, options.max_tokens, options.temperature):
                    print(piece, end="", flush=True)
            except KeyboardInterrupt:
                pass
            except ValueError as error:
                print(f"error: {error}", file=sys.stderr)
            print()


if __name__ == "__main__":
    run(main)
