"""What is asked of the engine, and what it gives back. Imports no JAX."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from meshwright.errors import InputError

if TYPE_CHECKING:
    from meshwright.engine.grammars.matcher import Grammar

MAX_ALTERNATIVES = 20
MAX_BIASES = 512
MAX_STOP_TOKENS = 256
MAX_STOPS = 32
MAX_STOP_CHARS = 256

FinishReason = Literal["stop", "length"]
Pooling = Literal["mean", "last"]


def _require(holds: bool, name: str, value: object, fix: str) -> None:
    if not holds:
        raise InputError(f"{name} is {value}.", fix)


@dataclass(frozen=True)
class Sampling:
    """In order: the penalties, temperature, top-k, top-p, min-p. Temperature 0 takes the likeliest token.

    With `filter_first`, top-p is judged before both the temperature and top-k.
    """

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    filter_first: bool = False

    def __post_init__(self) -> None:
        heat = self.temperature
        repetition = self.repetition_penalty
        _require(math.isfinite(heat) and heat >= 0, "The temperature", heat, "Give 0 for the likeliest text, or more.")
        _require(self.top_k >= 0, "top-k", self.top_k, "Give a number of tokens, or 0 for all.")
        _require(0 < self.top_p <= 1, "top-p", self.top_p, "Give a share above 0 and at most 1.")
        _require(0 <= self.min_p <= 1, "min-p", self.min_p, "Give a share from 0 to 1.")
        _require(0.01 <= repetition <= 100, "The repetition penalty", repetition, "Give 0.01 to 100; 1 is none.")
        for name, value in (("presence", self.presence_penalty), ("frequency", self.frequency_penalty)):
            _require(-2 <= value <= 2, f"The {name} penalty", value, "Give -2 to 2; 0 is none.")

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def penalises(self) -> bool:
        return self.penalties != (1, 0, 0)


SAMPLING_OPTIONS = tuple(each.name for each in dataclasses.fields(Sampling))
GREEDY = Sampling(0)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    seed: int | None = None
    variant: int = 0  # Which of several completions from one seed.
    stop: Sequence[str] = ()
    ignore_stop_tokens: bool = False
    num_alternatives: int = 0
    distributions: bool = False
    score_from: int | None = None  # The first token of the prompt, from 1 on, whose log-probability is wanted.
    stop_tokens: Sequence[int] = ()  # Beside the model's own.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: "Grammar | None" = None
    adapter: int = 0  # From 1 on, one of the deployment's.
    pooling: Pooling | None = None  # Asks for an embedding of the prompt, and for nothing else.

    def __post_init__(self) -> None:
        _require(self.max_tokens >= 0, "max-tokens", self.max_tokens, "Give 0 or more; it cannot be negative.")
        _require((self.seed or 0) >= 0, "The seed", self.seed, "Give 0 or more; it cannot be negative.")
        wanted = self.num_alternatives
        _require(0 <= wanted <= MAX_ALTERNATIVES, "The number of top log-probabilities", wanted, "Give 0 to 20.")
        if len(self.stop) > MAX_STOPS or not all(0 < len(each) <= MAX_STOP_CHARS for each in self.stop):
            raise InputError(
                "There are too many stop strings, or one is empty or too long.",
                f"Give at most {MAX_STOPS}, of 1 to {MAX_STOP_CHARS} characters each.",
            )
        count = len(self.stop_tokens)
        _require(count <= MAX_STOP_TOKENS, "The number of stop tokens", count, f"Give at most {MAX_STOP_TOKENS}.")
        count = len(self.logit_bias)
        _require(count < MAX_BIASES, "The number of biased tokens", count, f"Give fewer than {MAX_BIASES}.")
        for token, bias in self.logit_bias.items():
            _require(-100 <= bias <= 100, f"The bias of the token {token}", bias, "Give -100 to 100.")

    @property
    def is_steered(self) -> bool:
        return bool(self.grammar or self.logit_bias)


@dataclass(frozen=True)
class Token:
    """Log-probabilities are the model's own, before penalties, temperature and filters."""

    id: int
    logprob: float
    alternatives: dict[int, float]  # The likeliest first.
    distribution: np.ndarray | None = None
    text: str = ""  # The characters that this token completes.
    pooled: np.ndarray | None = None  # The sum of the hidden states that its position asked for.


@dataclass(frozen=True)
class Delta:
    """The next part of a reply. The first delta carries the prompt's scores, and the last a reason."""

    tokens: list[Token]
    finish_reason: FinishReason | None = None
    scores: list[Token] = field(default_factory=list)
    num_reused: int = 0  # Tokens of the prompt that were in the KV cache.
    embedding: np.ndarray | None = None  # Of length 1.
    stop_token: int | None = None  # The one that ended the reply. It is not among the `tokens`.

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @classmethod
    def joined(cls, deltas: Sequence["Delta"]) -> "Delta":
        tokens = [token for delta in deltas for token in delta.tokens]
        first, last = deltas[0], deltas[-1]
        return cls(tokens, last.finish_reason, first.scores, first.num_reused, first.embedding, last.stop_token)
