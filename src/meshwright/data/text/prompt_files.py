"""Reads a file of prompts: one a line, or the records that `finetune` takes, less their replies."""

from pathlib import Path

from meshwright.data.tables.fields import Fields, Records, as_text
from meshwright.data.tables.records import read_records
from meshwright.data.text.shapes import (
    KNOWN_NAMES,
    MESSAGES,
    Instruction,
    as_fields,
    asking_names,
    take_chat,
    take_instruction,
)
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.io.file_types import format_of, open_text, read_lines
from meshwright.text.messages import Chat, read_messages

MAX_PROMPTS = 1_000_000


def read_prompts(path: Path, as_chats: bool = False) -> list[tuple[str, str | Instruction | Chat]]:
    """Each prompt, after the words that name its place in a message. `as_chats` makes a plain prompt a user's turn."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path.")
    prompts = []
    account = Account()
    for place, record in _records(path, account):
        with at_place(f"{path}, {place}: "):
            fields = as_fields(record if isinstance(record, str | list | dict) else as_text(record, "prompt"))
            prompt = _prompt(fields, as_chats, account)
        if prompt is None:
            account.skip("blank prompt", "", place)
            continue
        fields.close(account)
        prompts.append((f"{path}, {place}: ", prompt))
        if len(prompts) > MAX_PROMPTS:
            raise InputError(f"{path} holds more than {MAX_PROMPTS:,} prompts.", "Split it.")
    if not prompts:
        raise InputError(f"{path} holds no prompts.", "Write one on each line.")
    account.warn(str(path))
    return prompts


def _records(path: Path, account: Account) -> Records:
    if (format_of(path) or "text") != "text":
        yield from read_records(path, KNOWN_NAMES, account)
        return
    with open_text(path) as file:
        for number, line in enumerate(read_lines(file, path), 1):
            if line.strip():
                yield f"line {number}", line.rstrip()  # A space that nobody sees would change the reply.


def _prompt(fields: Fields, as_chats: bool, account: Account) -> str | Instruction | Chat | None:
    if fields.find(*MESSAGES) or isinstance(fields.peek("prompt"), list):
        messages = read_messages(fields.take(*MESSAGES) or fields.take("prompt"))
        if len(messages) > 1 and messages[-1]["role"] == "assistant":  # A file of training chats holds the answers.
            account.tally("left out the last reply of", "chat", "")
            messages.pop()
        return take_chat(fields, messages) if messages else None
    names = asking_names(fields)
    # Alpaca's own file also has each record written out as `text`, with its answer.
    text_repeats = bool(names) and str(fields.peek(names[0])).strip() in str(fields.peek("text") or "")
    if "instruction" not in names and fields.find("prompt"):
        text = as_text(fields.take("prompt"), "prompt")
        if fields.find("input"):
            account.guess("each input is put after its prompt")
            text += "\n\n" + as_text(fields.take("input"), "input")
    elif fields.find("prompt") or not names or (fields.find("text") and not text_repeats):
        text = as_text(fields.take("prompt") or fields.take("text"), "prompt")
    else:
        return take_instruction(fields)
    if not fields.has(*MESSAGES, "prompt", "text", "instruction", "question"):
        raise InputError(f"there is no prompt among the fields {fields}.", "Call it prompt, text or messages.")
    if not text.strip():
        return None
    return take_chat(fields, [{"role": "user", "content": text}]) if as_chats else text
