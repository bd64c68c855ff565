"""A language model that is ready to use."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

import numpy as np

from meshwright.config.language import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE
from meshwright.engine.deployment import Deployment
from meshwright.engine.prompts import Prompt
from meshwright.engine.request import Delta, FinishReason, Request, Sampling
from meshwright.errors import InputError

MAX_COMPLETIONS = 1024


@dataclass(frozen=True)
class Generation:
    """What follows the prompt, without the token or string that stopped it.

    Log-probabilities are the model's own, before penalties, temperature and filters. If asked for, `top_logprobs`
    maps the likeliest ids at each step to theirs, and `distributions` has a row of all of them for each token.
    `finish_reason` is None only in the deltas of a stream before its last.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    top_logprobs: list[dict[int, float]] | None = None
    distributions: np.ndarray | None = field(default=None, compare=False)


class Options(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    filter_first: bool
    stop: str | Sequence[str]
    seed: int | None
    top_logprobs: int
    distributions: bool
    chat_template_kwargs: Mapping[str, Any] | None


def _request(
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    temperature: float = DEFAULT_TEMPERATURE,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    top_logprobs: int = 0,
    distributions: bool = False,
    chat_template_kwargs: Any = None,  # These shape the prompt.
    **filters: Any,
) -> Request:
    """Checked, and still without its prompt."""
    return Request(
        (),
        max_tokens,
        Sampling(temperature, **filters),
        seed,
        stop=[stop] if isinstance(stop, str) else list(stop),
        num_alternatives=top_logprobs,
        distributions=distributions,
    )


class LanguageModel:
    """Made by `meshwright.load`. A prompt is text, token ids, or a list of chat messages."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return self._deployment.config.max_positions

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that these token ids add in the middle of a text."""
        return self._deployment.tokenizer.decode(tokens, after=[self._deployment.tokenizer.eos])

    @property
    def has_chat_template(self) -> bool:
        return self._deployment.tokenizer.template_source is not None

    def encode(self, prompt: Prompt, *, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The token ids that the model sees for this prompt."""
        return self._deployment.encode(prompt, variables=chat_template_kwargs)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continues the prompt until a stop token or string, `max_tokens`, or the end of the model's context."""
        return next(self.generate_many([prompt], **options))

    def generate_many(
        self, prompts: Iterable[Prompt], *, n: int = 1, **options: Unpack[Options]
    ) -> Iterator[Generation]:
        """`n` completions for each prompt, made together and given in order. The first is what `generate` gives."""
        if isinstance(prompts, str):
            raise InputError("generate_many takes a list of prompts, and got one text.", "Put it in a list.")
        if not 1 <= n <= MAX_COMPLETIONS:
            raise InputError(f"n is {n}.", f"Ask for 1 to {MAX_COMPLETIONS:,} completions a prompt.")
        variables = options.get("chat_template_kwargs")
        model = _request(**options)
        requests = [
            dataclasses.replace(model, prompt=ids, variant=variant)
            for ids in (self.encode(each, chat_template_kwargs=variables) for each in prompts)
            for variant in range(n)
        ]
        return (self._generation(each, model) for each in self._deployment.engine_for(requests).complete(requests))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Generation]:
        """What `generate` gives, in deltas as they come. None ends inside a character."""
        ids = self.encode(prompt, chat_template_kwargs=options.get("chat_template_kwargs"))
        requests = [dataclasses.replace(_request(**options), prompt=ids)]
        deltas = self._deployment.engine_for(requests).stream(requests)
        return (self._generation(delta, requests[0]) for _, delta in deltas)

    def logprobs(self, prompt: Prompt) -> np.ndarray:
        """Row `i` holds the log-probability of each token of the vocabulary after `encode(prompt)[: i + 1]`."""
        # The last row comes from scoring one more token, which is never fed.
        requests = [Request([*self.encode(prompt), 0], 0, distributions=True, score_from=1)]
        (delta,) = self._deployment.engine_for(requests).complete(requests)
        return np.array([each.distribution for each in delta.scores])

    def _generation(self, delta: Delta, request: Request) -> Generation:
        tokens = delta.tokens
        rows = None
        if request.distributions:
            rows = np.array([each.distribution for each in tokens], np.float32)
            rows = rows.reshape(len(tokens), self._deployment.config.vocab_size)
        top = [each.alternatives for each in tokens] if request.num_alternatives else None
        ids = [each.id for each in tokens]
        logprobs = [each.logprob for each in tokens]
        return Generation(delta.text, ids, logprobs, delta.finish_reason, top, rows)
