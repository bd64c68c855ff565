"""Finds the text that a chat template writes around each message, by rendering chats of marks."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.errors import InputError
from meshwright.text.chat import ChatTemplate
from meshwright.text.messages import Chat

_MARK = "MeshwrightMessage{}End"
_EXCHANGE = ("user", "assistant")


@dataclass(frozen=True)
class Turns:
    """Each runs from the end of one message's content to the start of the next one's."""

    opening: str  # Without a system message. It holds any default one.
    before_system: str
    after_system: str
    before_reply: str  # An earlier reply, which many templates write otherwise than the next.
    after_reply: str
    prompt: str
    notes: tuple[str, ...]


def find_turns(template: ChatTemplate, day: datetime.date) -> Turns | None:
    """None if the template does not write every turn alike."""

    def between(*roles: str, day: datetime.date = day) -> list[str] | None:
        return _between_messages(template, roles, day)

    pieces = between(*_EXCHANGE, "user")
    if pieces is None:
        return None
    opening, before_reply, after_reply, prompt = pieces
    later = [before_reply, after_reply, before_reply, after_reply, prompt]
    if between("user") != [opening, prompt] or between(*_EXCHANGE * 2, "user") != [opening, *later]:
        return None

    notes = []
    if with_system := between("system", "user"):
        before_system, after_system, last = with_system
        if last != prompt or between("system", *_EXCHANGE * 2, "user") != [before_system, after_system, *later]:
            notes.append("In Ollama the system message stays in the first turn, where the chat template moves it.")
    else:
        before_system, after_system = opening, "\n\n"
        notes.append("The chat template has no place for a system message. Ollama puts one before the user's first.")
    if between("user", day=day + datetime.timedelta(days=400)) != [opening, prompt]:
        notes.append("The chat template writes today's date. In the Modelfile it stays the day of this export.")
    return Turns(opening, before_system, after_system, before_reply, after_reply, prompt, tuple(notes))


def _between_messages(template: ChatTemplate, roles: Sequence[str], day: datetime.date) -> list[str] | None:
    """None unless the template writes each message once, in order."""
    marks = [_MARK.format(index) for index in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        text = template.render(Chat(messages), prompt=True, day=day)
    except InputError:
        return None
    pattern = _MARK.format(r"\d+")
    return re.split(pattern, text) if re.findall(pattern, text) == marks else None
