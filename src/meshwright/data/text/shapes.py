"""Decides what a record is, from its fields: text, a prompt with its completion, an instruction, or a chat."""

import json
import re
from typing import Any, NamedTuple

from meshwright.config.language import PREFERENCE_COLUMNS, DataConfig
from meshwright.data.tables.fields import Fields, as_text, plain_name
from meshwright.errors import InputError
from meshwright.io.json_stream import parse_cell
from meshwright.text.messages import Chat, Message, read_messages, read_tools

MESSAGES = ("messages", "conversations", "conversation")
_COMPLETION = ("completion", "response")
_ANSWERS = (_COMPLETION, ("output",), ("answer", "solution"))  # The first group that a record has is its answer.
_ASKING = ("instruction", "context", "input", "question")  # All that a record has are joined, in this order.
_OTHER_QUESTIONS = ("prompt", "query", "problem")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
BESIDE_A_PROMPT = (*_SYSTEM, *_TOOLS, "history", "chat_template_kwargs")
KNOWN_NAMES = frozenset(
    (
        *MESSAGES,
        *(name for group in _ANSWERS for name in group),
        *_ASKING,
        *_OTHER_QUESTIONS,
        *BESIDE_A_PROMPT,
        "text",
    )
)
_NAME_YOURS = (
    "Use text, or prompt and completion, or question and answer, or messages; or name yours, as in "
    "--set data.columns.text=body or --set data.columns.prompt=ticket --set data.columns.completion=team"
)


class Pair(NamedTuple):
    """Joined as they are, with no template."""

    prompt: str
    completion: str


class Instruction(NamedTuple):
    """Alpaca's records, or a question with its answer."""

    parts: list[str]  # What is asked.
    answer: str | None
    system: str | None
    history: list[Message]
    fields: str  # Their names, for a note.

    def as_messages(self) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        reply = [] if self.answer is None else [{"role": "assistant", "content": self.answer}]
        return [*opening, *self.history, {"role": "user", "content": "\n\n".join(self.parts)}, *reply]

    def as_prompt(self) -> str:
        """Under Alpaca's headings, for a model with no chat template."""
        headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
        sections = [self.system] if self.system else []
        sections += [headings[each["role"]] + each["content"] for each in self.history]
        sections.append(headings["user"] + self.parts[0])
        if self.parts[1:]:
            sections.append("### Input:\n" + "\n\n".join(self.parts[1:]))
        return "\n\n".join([*sections, headings["assistant"]])


Shape = str | Pair | Instruction | Chat


def as_fields(record: Any, ignored: frozenset[str] = frozenset()) -> Fields:
    if isinstance(record, str | list):
        return Fields({"text" if isinstance(record, str) else "messages": record})
    if not isinstance(record, dict):
        raise InputError(f"{json.dumps(record)} is not a record.", 'Write it as {"text": "..."}.')
    return Fields(record, ignored)


def as_messages_if_so(value: Any) -> Any:
    """A list of messages, from one message or from the JSON in a table's cell. Other values stay as they are."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", value):
        return parse_cell(value, "messages", "From Python, fill a table's cell with json.dumps.")
    return [value] if isinstance(value, dict) and not value.keys().isdisjoint(("role", "from")) else value


def take_chat(fields: Fields, messages: list[Message]) -> Chat:
    """With the system prompt, the tools and the template's variables that stand beside the messages."""
    system = as_text(fields.take(*_SYSTEM), "system prompt")
    has_own = bool(messages) and messages[0]["role"] == "system"
    if system and has_own and messages[0]["content"] != system:
        raise InputError(
            "the record has a system prompt, and its chat opens with another.",
            "Remove one, or when training leave the field out: --set data.ignore=system",
        )
    if system and not has_own:
        messages = [{"role": "system", "content": system}, *messages]
    fix = 'Write them as an object, such as {"enable_thinking": false}.'
    variables = fields.take("chat_template_kwargs") or {}
    variables = parse_cell(variables, "chat_template_kwargs", fix) if isinstance(variables, str) else variables
    if not isinstance(variables, dict):
        raise InputError("chat_template_kwargs is not an object.", fix)
    return Chat(messages, read_tools(fields.take(*_TOOLS)), variables)


def asking_names(fields: Fields) -> list[str]:
    """The names of the fields that hold a record's instruction or question, with their input."""
    names = [name for name in _ASKING if fields.find(name)]
    if {"instruction", "question"}.isdisjoint(names):
        names[:0] = [name for name in _OTHER_QUESTIONS if fields.find(name)][:1]
    return names


def take_instruction(fields: Fields, answers: tuple[str, ...] = ()) -> Instruction:
    names = asking_names(fields)
    parts = [as_text(fields.take(name), name) for name in names]
    answer = as_text(fields.take(*answers), "answer") if answers else None
    history = fields.take("history") or []
    fix = "Write it as a list of [question, answer] pairs."
    history = parse_cell(history, "turns of the history", fix) if isinstance(history, str) else history
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise InputError("the history is not a list of pairs.", fix)
    turns = [
        {"role": role, "content": as_text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    system = as_text(fields.take(*_SYSTEM), "system prompt") or None
    spellings = [*map(fields.find, names), fields.find(*answers)]
    return Instruction(parts, answer, system, turns, ", ".join(filter(None, spellings)))


class ShapeReader:
    """For training, where a record needs a reply."""

    def __init__(self, data: DataConfig, makes_chats: bool) -> None:
        """`makes_chats` says whether instructions will be put in a chat template."""
        self._data = data
        self._makes_chats = makes_chats
        columns = data.columns.model_dump(exclude_none=True, exclude=set(PREFERENCE_COLUMNS))
        named = {kind: plain_name(name) for kind, name in columns.items()}
        self._input = named.pop("input", None)
        self._named = {kind: name for kind, name in named.items() if name != kind}
        self._prompt = named["prompt"]
        self._text = named["text"]
        self._completion = (named["completion"],) if "completion" in self._named else _COMPLETION
        self._messages = (named["messages"],) if "messages" in self._named else MESSAGES
        self._roles = {name.strip().lower(): role.strip().lower() for name, role in data.roles.items()}
        self.names = KNOWN_NAMES | {*named.values(), *filter(None, [self._input])}

    def _wants(self, *kinds: str) -> bool:
        """Once the user names a column, other kinds of record no longer count."""
        return not self._named or not self._named.keys().isdisjoint(kinds)

    def read(self, fields: Fields) -> Shape | None:
        """None if the record has the fields of some shape, but is empty."""
        answers = [self._completion] if "completion" in self._named else list(_ANSWERS)
        answers = [group for group in answers if fields.has(*group)]
        is_chat = self._wants("messages") and fields.has(*self._messages)
        is_pair = self._wants("prompt", "completion") and fields.has(self._prompt) and fields.has(*self._completion)
        is_instruction = (
            self._named.keys() <= {"completion"} and bool(answers) and fields.has(*_ASKING, *_OTHER_QUESTIONS)
        )
        is_text = self._wants("text") and fields.has(self._text)

        if is_chat and fields.find(*self._messages):
            return take_chat(fields, read_messages(fields.take(*self._messages), self._roles))
        if is_pair and fields.find(*self._completion) and (fields.find(self._prompt) or not asking_names(fields)):
            return self._pair(fields)
        answer = next((group for group in answers if fields.find(*group)), None) if is_instruction else None
        if answer and asking_names(fields) and not (is_text and self._text_wins(fields, answer)):
            lacks_question = asking_names(fields) == ["context"] and fields.has("instruction", "question")
            instruction = take_instruction(fields, answer)
            is_blank = not ("".join(instruction.parts).strip() and str(instruction.answer).strip())
            return None if lacks_question or is_blank else instruction
        if is_text and fields.find(self._text):
            return as_text(fields.take(self._text), "text")
        if is_chat or is_pair or is_instruction or is_text:
            return None
        if fields.has("chosen"):
            column = "completion" if fields.has("prompt") else "messages"
            raise InputError(
                "the record is a preference pair, of a chosen and a rejected reply, and this training takes one reply.",
                f"Use --method dpo, or to train on the chosen ones, add: --set data.columns.{column}=chosen",
            )
        absent = [name for name in self._named.values() if not fields.has(name)]
        lacking = f", which lack {absent[0]!r}" if absent else ""
        fix = _NAME_YOURS
        if absent and fields.has(*KNOWN_NAMES):
            fix = (
                "A column that data.columns names must be in every file. Check its spelling, or to mix kinds of "
                "file, give their columns the usual names (text, prompt and completion, or messages) and name none."
            )
        elif asking_names(fields):
            fix += ". Prompts without replies need --method grpo, and a --reward"
        raise InputError(f"there is nothing to train on among the fields {fields}{lacking}.", fix)

    def _text_wins(self, fields: Fields, answer: tuple[str, ...]) -> bool:
        """Alpaca's own file also has each record written out as `text`, which suits a model with no template."""
        if not fields.find(self._text):
            return False
        question = asking_names(fields)[0]
        reply = str(fields.find(*answer))
        text = str(fields.peek(self._text))
        if str(fields.peek(question)).strip() in text and str(fields.peek(*answer)).strip() in text:
            return not self._makes_chats
        raise InputError(
            f"the record could be trained as its text, or as its {question!r} with its {reply!r}.",
            f"Leave one out: --set data.ignore={self._text} or --set data.ignore={plain_name(reply)}",
        )

    def _pair(self, fields: Fields) -> Pair | Chat | None:
        prompt = fields.take(self._prompt)
        completion = fields.take(*self._completion)
        if prompt is None and not fields.is_blank(self._prompt):
            return None
        if isinstance(prompt, list) or isinstance(completion, list):
            return self._pair_as_chat(fields, prompt, completion)
        prompt = as_text(prompt, "prompt")
        if self._input and (more := as_text(fields.take(self._input), "input")):
            prompt += more if prompt[-1:].isspace() else f"\n\n{more}"
        for name in () if self._input or "prompt" in self._named else ("input", "context", "instruction"):
            if fields.find(name) and str(fields.peek(name)).strip() not in prompt:
                raise InputError(
                    f"the record has the field {fields.find(name)!r} beside its prompt, which the model would not see.",
                    f"Add it to the prompt with --set data.columns.input={name}, "
                    f"or leave it out with --set data.ignore={name}",
                )
        if self._data.chat:
            return self._pair_as_chat(fields, prompt, completion)
        return Pair(prompt, as_text(completion, "completion"))

    def _pair_as_chat(self, fields: Fields, prompt: Any, completion: Any) -> Chat:
        def as_turns(value: Any, role: str) -> list[Message]:
            if isinstance(value, list):
                return read_messages(value, self._roles)
            return [{"role": role, "content": as_text(value, "prompt" if role == "user" else "completion")}]

        context = as_turns(prompt, "user")
        replies = as_turns(completion, "assistant")
        # UltraFeedback's replies repeat their prompt, and others its last turn.
        if replies[: len(context)] == context:
            replies = replies[len(context) :]
        elif context[-1] in replies[:2]:
            context = [each for each in context[:-1] if each != replies[0]]
        return take_chat(fields, [each | {"weight": 0} for each in context] + replies)
