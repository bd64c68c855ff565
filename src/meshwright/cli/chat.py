"""A conversation in the terminal."""

import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from meshwright.cli.generation_output import Printer
from meshwright.cli.output import print_json
from meshwright.errors import InputError, PromptTooLongError
from meshwright.io.terminal import console, say, warn

if TYPE_CHECKING:
    from meshwright import LanguageModel

Messages = list[dict[str, Any]]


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
            asked = [*turns, {"role": "user", "content": line}]
            if waiting := _unanswered(turns):
                asked[-1] |= {"role": "tool", "tool_call_id": waiting[0]["id"]}
            if len(waiting) > 1:
                turns = asked
            else:
                asked = _fitted(model, opening, asked, settings)
                if printer.as_json:
                    reply = model.generate(opening + asked, **settings)
                    records.append({"prompt": line, **printer.record(reply)})
                else:
                    reply = printer.show("", model.stream(opening + asked, **settings))
                turns = [*asked, reply.message]
            if waiting := _unanswered(turns):
                say("Tool", f"Type the result of {waiting[0]['function']['name']}.")
        except InputError as error:
            warn(f"{error.problem} {error.fix}")
        except KeyboardInterrupt:
            console.print()
            warn("Cut short. The model will not remember this exchange.")
    if printer.as_json:
        print_json(records)


def _unanswered(turns: Messages) -> list[Any]:
    """The last reply's calls that have no result yet."""
    num_results = sum(1 for _ in itertools.takewhile(lambda each: each["role"] == "tool", reversed(turns)))
    return turns[-1 - num_results].get("tool_calls", [])[num_results:] if turns else []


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


def _fitted(model: "LanguageModel", opening: Messages, turns: Messages, settings: Any) -> Messages:
    """Forgets the oldest exchanges until there is room for a reply."""
    longest = model.context - min(settings["max_tokens"], model.context // 4)
    for start in (index for index, turn in enumerate(turns) if turn["role"] == "user"):
        try:
            if len(model.encode(opening + turns[start:], **settings)) <= longest:
                break
        except PromptTooLongError:
            continue
    if start:
        warn("The context is full, so the model has forgotten the start of this conversation.")
    return turns[start:]
