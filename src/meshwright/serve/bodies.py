"""The bodies of requests, as OpenAI defines them, with a few more ways to sample."""

import contextlib
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from meshwright.engine.grammars.schemas import Structure
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import MAX_ALTERNATIVES, SAMPLING_OPTIONS, Request, Sampling
from meshwright.errors import OptionError, suggest
from meshwright.serve.refusal import Refusal

MAX_CHOICES = 128
MAX_EMBEDDED = 2048
# These change nothing in a reply.
_IGNORED = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive"),
        *("prediction", "include", "max_tool_calls"),
    )
)
# These are accepted only with a value that asks for nothing, where a route does not take them.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_special_tokens": (True,),
    "background": (False,),
    "truncation": ("disabled",),
    "previous_response_id": (),
    "conversation": (),
}
_INSTEAD = {
    "functions": "Give them as tools.",
    "function_call": "Use tool_choice.",
    **dict.fromkeys(("previous_response_id", "conversation"), "It stores nothing, so send all the items as the input."),
}
_KINDS = {"json": "json_schema", "regex": "regex", "choice": "choices"}  # By vLLM's names.

Count = Annotated[int, Field(ge=0)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class StrictBody(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str = ""

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        values = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        for key, value in values.items():
            if key in cls.model_fields:
                continue
            if key in _UNSUPPORTED and value not in _UNSUPPORTED[key]:
                message = f"This route does not support {key}. {_INSTEAD.get(key, 'Leave it out.')}"
                raise Refusal(400, message, "unsupported_parameter", key)
            if key not in _UNSUPPORTED:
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


class Body(StrictBody):
    """Of a request to generate."""

    prompt_key: ClassVar[str]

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
    stop_token_ids: Ids = []
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = Field(
        {}, description="Give an object from token ids to numbers"
    )
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[Literal["json", "regex", "choice"], Any] = Field(
        {}, description="Give an object with one of json, regex and choice"
    )
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None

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

    def _formats(self) -> dict[str, Any]:
        return {"response_format": self.response_format}

    def _structure(self) -> Structure | None:
        given = {option: ("json_schema", _schema_of(option, value)) for option, value in self._formats().items()}
        for name, kind in _KINDS.items():
            given[f"guided_{name}"] = kind, getattr(self, f"guided_{name}")
            given[f"structured_outputs.{name}"] = kind, self.structured_outputs.get(name)  # type: ignore[call-overload]
        for option, (kind, value) in given.items():
            if kind == "json_schema" and isinstance(value, str):
                with contextlib.suppress(ValueError, RecursionError):
                    given[option] = kind, json.loads(value)
        return Structure.one_of(given)

    def reply_options(self, adapter: str | None) -> ReplyOptions:
        return ReplyOptions(self._structure(), adapter=adapter)

    def requests(self, context: int) -> list[Request]:
        """One for each of a prompt's choices, and still without that prompt."""
        # OpenAI takes a top_p of 0 to mean the likeliest token, and takes negative seeds.
        options = self.model_dump(include=set(SAMPLING_OPTIONS))
        options.update(top_k=max(self.top_k, 0), top_p=self.top_p or 1e-9)
        sampling = Sampling(**options)
        seed = self.seed % 2**64 if self.seed is not None and self.seed < 0 else self.seed
        return [
            Request(
                (),
                self._most_tokens(context),
                sampling,
                seed,
                variant,
                stop=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
                ignore_stop_tokens=self.ignore_eos,
                num_alternatives=self.num_alternatives or 0,
                score_from=1 if self.echoes and self.num_alternatives is not None else None,
                stop_tokens=self.stop_token_ids,
                logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            )
            for variant in range(self.n)
        ]


def _schema_of(option: str, format: Any) -> Any:
    """Chat completions put the schema one level further down than responses do."""
    if not format:
        return None
    format = format if isinstance(format, dict) else {}
    kind = format.get("type")
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    inner = format.get("json_schema", format)
    if kind != "json_schema" or not isinstance(inner, dict) or inner.get("schema") is None:
        fix = (
            'Give {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}.'
        )
        raise OptionError(option, "The format has an unknown type, or lacks its schema.", fix)
    return inner["schema"]


Texts = str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)]
_TEXTS = "Give a text, a list of token ids, or a list of either"


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


class CompletionBody(Body):
    prompt_key = "prompt"

    prompt: Texts = Field(description=_TEXTS)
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
        return _listed(self.prompt)

    @property
    def num_alternatives(self) -> int | None:
        return self.logprobs

    def _most_tokens(self, context: int) -> int:
        return 16 if self.max_tokens is None else self.max_tokens

    @property
    def echoes(self) -> bool:
        return self.echo


Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class Conversing(Body):
    """What the routes that take a chat share."""

    chat_template_kwargs: dict[str, Any] = {}
    tools: Objects = []
    tool_choice: str | dict[str, Any] = Field("auto", description="Give auto, required, none, or a function")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be false with continue_final_message, and true without it")
        return self

    def reply_options(self, adapter: str | None) -> ReplyOptions:
        effort = "none" if self.reasoning.get("enabled") is False else self.reasoning.get("effort")
        return ReplyOptions(
            structure=self._structure(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort or effort,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
            adapter=adapter,
        )


class ChatBody(Conversing):
    prompt_key = "messages"

    messages: Annotated[Objects, Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def num_alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def _most_tokens(self, context: int) -> int:
        return next(each for each in (self.max_completion_tokens, self.max_tokens, context) if each is not None)


class TextEmbeddingsBody(StrictBody):
    input: Texts = Field(description=_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    pooling: Literal["mean", "last"] | None = None

    @property
    def texts(self) -> list[Any]:
        return _listed(self.input)


class DetokenizeBody(StrictBody):
    tokens: Ids
