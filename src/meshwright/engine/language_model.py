"""A language model that is ready to use."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

import numpy as np

from meshwright.config.language import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE
from meshwright.engine.deployment import Deployment
from meshwright.engine.embedding import embedding_request
from meshwright.engine.grammars.schemas import Structure
from meshwright.engine.prompts import Prepared, Prompt
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import SAMPLING_OPTIONS, Delta, FinishReason, Request, Sampling
from meshwright.errors import InputError, suggest
from meshwright.text.replies.parser import ReplyParser

MAX_COMPLETIONS = 1024


@dataclass(frozen=True)
class Generation:
    """What follows the prompt, without the token or string that stopped it.

    Log-probabilities are the model's own, before penalties, temperature and filters. If asked for, `top_logprobs`
    maps the likeliest ids at each step to theirs, and `distributions` has a row of all of them for each token.
    `finish_reason` is None only in the deltas of a stream before its last.

    `text` is all that the model wrote. In a chat, that is also split into `reasoning`, `content` and `tool_calls`.
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    top_logprobs: list[dict[int, float]] | None = None
    distributions: np.ndarray | None = field(default=None, compare=False)
    content: str = field(default="", compare=False)
    reasoning: str = field(default="", compare=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to append to its chat."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content, **{key: part for key, part in parts.items() if part}}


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
    stop_token_ids: Sequence[int]
    logit_bias: Mapping[int, float] | None
    json_schema: Any  # A schema, or a pydantic class.
    regex: str | None
    choices: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str | None
    continue_final_message: bool
    adapter: str | None


def _checked(
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    temperature: float = DEFAULT_TEMPERATURE,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    top_logprobs: int = 0,
    distributions: bool = False,
    stop_token_ids: Sequence[int] = (),
    logit_bias: Mapping[int, float] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    choices: Sequence[str] | None = None,
    **others: Any,
) -> tuple[Request, ReplyOptions]:
    """The request is still without its prompt."""
    schema = json_schema.model_json_schema() if hasattr(json_schema, "model_json_schema") else json_schema
    given = {"json_schema": schema, "regex": regex, "choices": list(choices) if type(choices) is tuple else choices}
    structure = Structure.one_of({kind: (kind, value) for kind, value in given.items()})
    try:
        biases = {int(token): float(bias) for token, bias in (logit_bias or {}).items()}
    except (TypeError, ValueError) as error:
        raise InputError("logit_bias cannot be read.", "Map token ids to numbers, as in {42: -100}.") from error
    of_reply = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "continue_final_message", "adapter")
    options = {name: others.pop(name) for name in of_reply if name in others}
    if unknown := next((name for name in others if name not in SAMPLING_OPTIONS), None):
        advice = "Use json_schema." if unknown == "response_format" else suggest(unknown, Options.__annotations__)
        raise TypeError(f"There is no option {unknown!r}. {advice}")
    request = Request(
        (),
        max_tokens,
        Sampling(temperature, **others),
        seed,
        stop=[stop] if isinstance(stop, str) else list(stop),
        num_alternatives=top_logprobs,
        distributions=distributions,
        stop_tokens=list(stop_token_ids),
        logit_bias=biases,
    )
    return request, ReplyOptions(structure, variables=chat_template_kwargs or {}, **options)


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

    def encode(
        self, prompt: Prompt, *, chat_template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> list[int]:
        """The token ids that the model sees for this prompt, when `generate` is given these options."""
        _, wanted = _checked(chat_template_kwargs=chat_template_kwargs, **options)
        return self._deployment.prepare(prompt, wanted).ids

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
        model, wanted = _checked(**options)
        prepared = [self._deployment.prepare(each, wanted) for each in prompts]
        requests = [
            each.request(dataclasses.replace(model, variant=variant)) for each in prepared for variant in range(n)
        ]
        deltas = enumerate(self._deployment.engine_for(requests).complete(requests))
        return (self._generation(delta, model, prepared[index // n].new_parser()) for index, delta in deltas)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Generation]:
        """What `generate` gives, in deltas as they come. None ends inside a character, and a call comes whole."""
        model, wanted = _checked(**options)
        prepared: Prepared = self._deployment.prepare(prompt, wanted)
        requests = [prepared.request(model)]
        parser = prepared.new_parser()
        deltas = self._deployment.engine_for(requests).stream(requests)
        return (self._generation(delta, model, parser) for _, delta in deltas)

    def logprobs(self, prompt: Prompt, *, adapter: str | None = None) -> np.ndarray:
        """Row `i` holds the log-probability of each token of the vocabulary after `encode(prompt)[: i + 1]`."""
        prepared = self._deployment.prepare(prompt, ReplyOptions(adapter=adapter))
        # The last row comes from scoring one more token, which is never fed.
        prepared = dataclasses.replace(prepared, ids=[*prepared.ids, 0])
        requests = [prepared.request(Request((), 0, distributions=True, score_from=1))]
        (delta,) = self._deployment.engine_for(requests).complete(requests)
        return np.array([each.distribution for each in delta.scores])

    def embed(
        self, texts: Iterable[str | Sequence[int]], *, pooling: str | None = None, adapter: str | None = None
    ) -> np.ndarray:
        """A row of length 1 for each text: the `mean` of its last hidden states, or the `last` of them."""
        if isinstance(texts, str):
            raise InputError("embed takes a list of texts, and got one text.", "Put it in a list.")
        deployment = self._deployment
        requests = [embedding_request(deployment, each, pooling, adapter, self.context) for each in texts]
        rows = [delta.embedding for delta in deployment.engine_for(requests).complete(requests)]
        return np.array(rows, np.float32).reshape(len(rows), deployment.config.hidden_size)

    def _generation(self, delta: Delta, request: Request, parser: ReplyParser) -> Generation:
        tokens = delta.tokens
        rows = None
        if request.distributions:
            rows = np.array([each.distribution for each in tokens], np.float32)
            rows = rows.reshape(len(tokens), self._deployment.config.vocab_size)
        top = [each.alternatives for each in tokens] if request.num_alternatives else None
        ids = [each.id for each in tokens]
        logprobs = [each.logprob for each in tokens]
        parts = parser.add(delta.text, is_last=delta.finish_reason is not None)
        return Generation(delta.text, ids, logprobs, delta.finish_reason, top, rows, **vars(parts))
