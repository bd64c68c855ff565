"""A conversation in the terminal."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from meshwright.cli.generation_output import Printer
from meshwright.cli.output import print_json
from meshwright.errors import InputError, PromptTooLongError
from meshwright.io.terminal import console, say, warn

if TYPE_CHECKING:
    from meshwright import LanguageModel

Messages = list[dict[str, str]]


def converse(model: "LanguageModel", opening: Messages, settings: Any, printer: Printer) -> None:
    """With --json, the replies are printed together at the end."""
    # Finds a missing template or a bad setting, and reads the weights, before anyone has typed.
    model.stream([*opening, {"role": "user", "content": "Hello"}], **settings)
    say("Chat", "/clear starts afresh, Ctrl-C cuts a reply short, and /exit or Ctrl-D leaves.")
    turns: Messages = []
    records = []
    for line in _lines():
        if line.strip().lower() == "/clear":
            turns = []
            continue
        try:
            asked = _fitted(model, opening, [*turns, {"role": "user", "content": line}], settings["max_tokens"])
            if printer.as_json:
                records.append({"prompt": line, **printer.record(model.generate(opening + asked, **settings))})
                reply = records[-1]["text"]
            else:
                reply = printer.show("", model.stream(opening + asked, **settings))
            turns = [*asked, {"role": "assistant", "content": reply}]
        except InputError as error:
            warn(f"{error.problem} {error.fix}")
        except KeyboardInterrupt:
            console.print()
            warn("Cut short. The model will not remember this exchange.")
    if printer.as_json:
        print_json(records)


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty() and sys.stdout.isatty()
    if typed and sys.platform != "win32":
        import readline  # noqa: F401  (Gives `input` editing and a history.)
    while True:
        try:
            line = input("\n> " if typed else "")
        except (EOFError, KeyboardInterrupt):
            console.print()
            return
        if line.strip().lower() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line


def _fitted(model: "LanguageModel", opening: Messages, turns: Messages, max_tokens: int) -> Messages:
    """Forgets the oldest exchanges until there is room for a reply."""
    longest = model.context - min(max_tokens, model.context // 4)
    for start in range(0, len(turns), 2):
        try:
            if len(model.encode(opening + turns[start:])) <= longest:
                break
        except PromptTooLongError:
            continue
    if start:
        warn("The context is full, so the model has forgotten the start of this conversation.")
    return turns[start:]
