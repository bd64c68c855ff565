"""Reads a file of prompts: one a line, or records with a `prompt`, a `text` or `messages`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.data.chat import read_messages
from meshwright.data.records import read_lines, read_records
from meshwright.data.sources import format_of, open_text
from meshwright.errors import InputError, at_place

MAX_PROMPTS = 1_000_000
_FIELDS = ("messages", "prompt", "text")


def read_prompts(path: Path) -> list[tuple[str, Any]]:
    """Each prompt, after the words that name its place in a message. Blank ones are left out."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path.")
    prompts = []
    for place, record in _records(path):
        with at_place(f"{path}, {place}: "):
            prompt = _prompt(record)
        if prompt:
            prompts.append((f"{path}, {place}: ", prompt))
        if len(prompts) > MAX_PROMPTS:
            raise InputError(f"{path} holds more than {MAX_PROMPTS:,} prompts.", "Split it.")
    if not prompts:
        raise InputError(f"{path} holds no prompts.", "Write one on each line.")
    return prompts


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    file_format = format_of(path) or "text"
    if file_format != "text":
        yield from read_records(path, file_format, _FIELDS)
        return
    with open_text(path) as file:
        for number, line in enumerate(read_lines(file, path), 1):
            yield f"line {number}", line.rstrip()  # A space that nobody sees would change the reply.


def _prompt(record: Any) -> str | list[dict[str, Any]] | None:
    field = None
    if isinstance(record, dict):
        fields = {name.strip().lower(): value for name, value in record.items()}
        if not fields.keys() & _FIELDS:
            raise InputError(
                f"there is no prompt among the fields {', '.join(map(repr, list(record)[:20]))}.",
                "Call it prompt, text or messages.",
            )
        field = next((name for name in _FIELDS if fields.get(name) not in (None, "", [])), None)
        record = fields[field] if field else None
    if isinstance(record, list | dict) or field == "messages":
        messages = read_messages(record)
        # A file of training chats holds the answers too.
        return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
    return None if record is None or not str(record).strip() else str(record)
