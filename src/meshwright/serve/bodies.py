"""The bodies of requests, as OpenAI defines them, with a few more ways to sample."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from meshwright.engine.request import MAX_ALTERNATIVES, SAMPLING_OPTIONS, Request, Sampling
from meshwright.errors import suggest
from meshwright.serve.refusal import Refusal

MAX_CHOICES = 128
# These change nothing in a reply.
_IGNORED = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
)
# These are accepted only with the value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    prompt_key: ClassVar[str]

    model: str = ""
    max_tokens: Count | None = None
    temperature: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # Other servers write "all" as -1.
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        values = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        for key, value in values.items():
            if key in _UNSUPPORTED and value not in _UNSUPPORTED[key]:
                raise Refusal(400, f"This server does not support {key}. Leave it out.", "unsupported_parameter", key)
            if key not in _UNSUPPORTED and key not in cls.model_fields:
                message = f"There is no parameter {key[:80]!r}. {suggest(key[:80], cls.model_fields)}"
                raise Refusal(400, message, "unknown_parameter", key[:80])
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0]) if first["loc"] else ""
            problem = first["msg"].removeprefix("Value error, ")
            if key and first["type"] != "missing":
                problem = cls.model_fields[key].description or problem
            raise Refusal(400, f"{key}: {problem}." if key else f"{problem}.", param=key or None) from error

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def num_alternatives(self) -> int | None:
        """None if no log-probabilities are wanted."""
        raise NotImplementedError

    def _most_tokens(self, context: int) -> int:
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    @property
    def variables(self) -> dict[str, Any]:
        """For the chat template."""
        return {}

    def requests(self, prompts: list[list[int]], context: int) -> list[Request]:
        """One for each choice of the reply."""
        # OpenAI takes a top_p of 0 to mean the likeliest token, and takes negative seeds.
        options = self.model_dump(include=set(SAMPLING_OPTIONS))
        options.update(top_k=max(self.top_k, 0), top_p=self.top_p or 1e-9)
        sampling = Sampling(**options)
        seed = self.seed % 2**64 if self.seed is not None and self.seed < 0 else self.seed
        return [
            Request(
                prompt,
                self._most_tokens(context),
                sampling,
                seed,
                variant,
                stop=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
                ignore_stop_tokens=self.ignore_eos,
                num_alternatives=self.num_alternatives or 0,
                score_from=1 if self.echoes and self.num_alternatives is not None else None,
            )
            for prompt in prompts
            for variant in range(self.n)
        ]


Ids = Annotated[list[int], Field(fail_fast=True)]


class CompletionBody(Body):
    prompt_key = "prompt"

    prompt: str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)] = Field(
        description="Give a text, a list of token ids, or a list of either"
    )
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("This server does not support best_of. Ask for n completions with logprobs, and choose")
        return self

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]

    @property
    def num_alternatives(self) -> int | None:
        return self.logprobs

    def _most_tokens(self, context: int) -> int:
        return 16 if self.max_tokens is None else self.max_tokens

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatBody(Body):
    prompt_key = "messages"

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    chat_template_kwargs: dict[str, Any] = {}
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs

    @property
    def num_alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def _most_tokens(self, context: int) -> int:
        return next(each for each in (self.max_completion_tokens, self.max_tokens, context) if each is not None)
