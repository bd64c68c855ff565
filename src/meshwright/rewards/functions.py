"""One reward: a built-in one, or a function with the signature that TRL gives its rewards."""

import abc
import asyncio
import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from meshwright.config.post_training import PATTERN
from meshwright.data.text.questions import Question
from meshwright.errors import InputError, MeshwrightError, suggest
from meshwright.io.account import Account
from meshwright.io.terminal import counted
from meshwright.io.user_functions import described, load_function, short_name
from meshwright.rewards.built_in import (
    AGAINST_THE_ANSWER,
    is_ambiguous,
    last_number,
    valid_json,
    without_reasoning,
)

_OTHER_NAMES = {"exact": "exact_match", "em": "exact_match", "valid_json": "json"}
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric")
_SIGNATURE = "def reward(completions, **kwargs) -> list[float]"


class SampledReply(NamedTuple):
    question: Question
    text: str
    ids: list[int]  # With the token that ended it, if one did.
    is_cut: bool


class Reward(abc.ABC):
    name: str

    def scorable(self, questions: Sequence[Question], account: Account) -> Sequence[Question]:
        """Leaves out those that it cannot score, and refuses data that it could only misread."""
        return questions

    @abc.abstractmethod
    def __call__(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> list[float | None]:
        """None where it does not apply. `context` has the arguments that are the same for all the replies."""


def open_reward(reference: str) -> Reward:
    if reference.startswith(PATTERN):
        try:
            pattern = re.compile(reference.removeprefix(PATTERN), re.DOTALL)
        except re.error as error:
            raise InputError(f"The reward {reference} is no regular expression: {error}.", "Correct it.") from error
        return _OfTheReply("pattern", lambda text: float(bool(pattern.search(text))))
    if ":" in reference or reference.lower().endswith(".py"):
        return UserReward(reference)
    name = re.sub(r"[- ]", "_", reference.lower())
    name = _OTHER_NAMES.get(name, name)
    if name == "json":
        return _OfTheReply(name, lambda text: valid_json(without_reasoning(text)))
    if name not in AGAINST_THE_ANSWER:
        known = suggest(name, [*AGAINST_THE_ANSWER, "json", f"{PATTERN}REGEX"])
        raise InputError(f"There is no reward {reference[:80]!r}.", f"{known} Your own is FILE.py:FUNCTION.")
    return _AgainstTheAnswer(name)


class _OfTheReply(Reward):
    def __init__(self, name: str, score: Callable[[str], float]) -> None:
        self.name = name
        self._score = score

    def __call__(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> list[float | None]:
        return [self._score(reply.text) for reply in replies]


class _AgainstTheAnswer(Reward):
    def __init__(self, name: str) -> None:
        self.name = name
        self._score = AGAINST_THE_ANSWER[name]

    def scorable(self, questions: Sequence[Question], account: Account) -> Sequence[Question]:
        wanted = "an answer with a number in it" if self.name == "number" else "an expected answer"
        kept = []
        for question in questions:
            if self.name == "number" and (unclear := next(filter(is_ambiguous, question.answers), None)):
                problem = f"{question.place}: the answer {unclear[-40:]!r} can be read as more than one number."
                raise InputError(problem, "Write it as in 0.5, 1200 or -3.")
            if any(map(self._can_use, question.answers)):
                kept.append(question)
            else:
                account.skip("record", f"without {wanted}", question.place)
        if questions and not kept:
            raise InputError(
                f"The reward {self.name} needs {wanted}, which no record has. The first is {questions[0].place}.",
                "Give each record an answer, or name its field: --set data.columns.completion=NAME",
            )
        return kept

    def _can_use(self, answer: str) -> bool:
        return last_number(answer) is not None if self.name == "number" else bool(answer.strip())

    def __call__(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> list[float | None]:
        return [
            max(self._score(without_reasoning(reply.text), without_reasoning(each)) for each in reply.question.answers)
            for reply in replies
        ]


class UserReward(Reward):
    def __init__(self, reference: str) -> None:
        self.name = short_name(reference)
        self._function = load_function(reference)
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._takes = None if takes_any else {each.name for each in named}
        self._needs = [each.name for each in named if each.default is each.empty]
        self._columns: dict[str, None] = {}

    def scorable(self, questions: Sequence[Question], account: Account) -> Sequence[Question]:
        self._columns |= {name: None for each in questions for name in _columns(each) if name not in _ALWAYS_GIVEN}
        lacking = [name for name in self._needs if name not in (*_ALWAYS_GIVEN, *self._columns)]
        if questions and lacking:
            raise InputError(
                f"The reward {self.name} takes {lacking[0]!r}, and the data has no such field.",
                f"It can take: {', '.join([*_ALWAYS_GIVEN, *list(self._columns)[:20]])}. Write it as: {_SIGNATURE}",
            )
        return questions

    def __call__(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> list[float | None]:
        try:
            returned = self._call(replies, context)
        except Exception as error:
            culprit = next((each for each in replies if self._raises([each], context)), None)
            where = _where(culprit) if culprit else f"a batch that begins with {replies[0].question.place}"
            problem = f"The reward {self.name} raised {described(error)}, on {where}."
            raise MeshwrightError(problem, "Correct the function.") from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(replies):
            found = counted(len(values), "score") if isinstance(values, list | tuple) else repr(values)[:40]
            problem = f"The reward {self.name} gave {found} for {len(replies):,} replies."
            raise MeshwrightError(problem, f"Give one number for each, as in: {_SIGNATURE}.")
        return [self._as_score(value, reply) for value, reply in zip(values, replies, strict=True)]

    def _call(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> Any:
        """Chats are given as lists of messages, and other prompts as text."""
        records = [_columns(reply.question) for reply in replies]
        arguments = {
            **{name: [record.get(name) for record in records] for name in self._columns},
            "prompts": [reply.question.prompt for reply in replies],
            "completions": [
                each.text if isinstance(each.question.prompt, str) else [{"role": "assistant", "content": each.text}]
                for each in replies
            ],
            "completion_ids": [reply.ids for reply in replies],
        }
        arguments = {**copy.deepcopy(arguments), **context}  # What the function changes must not reach later steps.
        result = self._function(
            **{key: each for key, each in arguments.items() if self._takes is None or key in self._takes}
        )
        if not inspect.iscoroutine(result):
            return result
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has an event loop running.
            return thread.submit(asyncio.run, result).result()

    def _raises(self, replies: Sequence[SampledReply], context: Mapping[str, Any]) -> bool:
        try:
            self._call(replies, context)
        except Exception:
            return True
        return False

    def _as_score(self, value: Any, reply: SampledReply) -> float | None:
        if value is None:
            return None
        if hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0 and math.isfinite(value):
            return float(value)
        raise MeshwrightError(
            f"The reward {self.name} gave {repr(value)[:40]} for {_where(reply)}.",
            "Give a finite number, or None where the reward does not apply.",
        )


def _columns(question: Question) -> dict[str, Any]:
    """A chat's last reply has no column of its own, so the expected answer is offered as one."""
    return {**({"answer": question.answers[0]} if question.answers else {}), **question.columns}


def _where(reply: SampledReply) -> str:
    return f"{reply.question.place}, whose reply was {reply.text[:200]!r}"
