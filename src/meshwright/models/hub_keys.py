"""Typed access to a hub config that remembers which keys were read, so that the rest can be named."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from meshwright.errors import InputError, suggest
from meshwright.io.account import Account
from meshwright.nn.mlp import Activation

# Keys that cannot change a logit: provenance, token ids, training and decoding preferences, other heads.
_HARMLESS = re.compile(
    r"""_.* | .*_version | .*_token_id | .*dropout.* | .*_pdrop | summary_.* | output_.* | return_dict.* | unsloth_.*
    | architectures | model_type | dtype | torch_dtype | tokenizer_class | transformers\.js_config | name_or_path
    | use_cache | cache_implementation | gradient_checkpointing | pretraining_tp | is_llama_config | is_decoder
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | prefix
    | torchscript | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | attn_implementation
    | max_length | min_length | do_sample | early_stopping | num_beams | num_beam_groups | temperature
    | top_k | top_p | typical_p | .*_penalty | .*no_repeat_ngram_size | bad_words_ids | num_return_sequences
    | remove_invalid_values | .*suppress_tokens""",
    re.VERBOSE,
)


_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}


class Keys:
    def __init__(self, values: Mapping[str, Any], place: str, account: Account | None = None) -> None:
        """A published config's unread keys go to the `account`. Without one they are a user's slips, and refused."""
        self.values = values
        self.place = place
        self.account = account
        self.family: str = values.get("model_type", "")
        self._known: set[str] = set()

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}.", "Correct the config, or use another model.")

    def read(self, key: str, default: Any, kind: Any) -> Any:
        self._known.add(key)
        try:
            return TypeAdapter(kind).validate_python(self.values.get(key, default))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise self.error(f"{key} {problem}, not {self.values.get(key)!r}") from error

    def count(self, key: str, default: int) -> int:
        return self.read(key, default, PositiveInt)

    def depth(self, key: str, default: int) -> int:
        return self.read(key, default, Annotated[int, Field(gt=0, le=1024)])

    def taps(self, key: str, default: int) -> int:
        """The length of a convolution."""
        return self.read(key, default, Annotated[int, Field(ge=2, le=64)])

    def optional_count(self, key: str, default: int | None = None) -> int | None:
        return self.read(key, default, PositiveInt | None)

    def number(self, key: str, default: float | None = None) -> float:
        return self.read(key, default, PositiveFloat)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        return self.read(key, default, PositiveFloat | None)

    def switch(self, key: str, default: bool) -> bool:
        return self.read(key, default, bool)

    def text(self, key: str, default: str) -> str:
        return self.read(key, default, str)

    def activation(self, key: str, default: str) -> Activation:
        name = self.text(key, default)
        if name not in _ACTIVATIONS:
            raise InputError(f"{self.place}: the activation {name!r} is not supported.", suggest(name, _ACTIVATIONS))
        return _ACTIVATIONS[name]

    def head_dim(self, hidden_size: int, num_heads: int) -> int:
        if hidden_size % num_heads:
            raise self.error(f"a width of {hidden_size} does not divide into {num_heads} heads")
        return hidden_size // num_heads

    def ignore(self, *keys: str) -> None:
        self._known.update(keys)

    def require_if_unread(self, **supported: Any) -> None:
        self.require(**{key: value for key, value in supported.items() if key not in self._known})

    def require(self, **supported: Any) -> None:
        """Keys that may be absent or null, or have the one value that is implemented."""
        self.ignore(*supported)
        for key, value in supported.items():
            if self.values.get(key) not in (None, value):
                raise self.error(f"{key} = {self.values[key]!r} is not supported")

    def expect(self, **usual: Any) -> None:
        """Keys that transformers ignores, and that are not worth a note while they say what it does anyway."""
        self.ignore(*(key for key, value in usual.items() if self.values.get(key) in (None, value)))

    def close(self) -> None:
        """Whatever else transformers would read has been `require`d by now, so it ignores these keys too."""
        for key in self.values:
            if key in self._known or _HARMLESS.fullmatch(key):
                continue
            nearest = difflib.get_close_matches(key, self._known - self.values.keys(), n=1, cutoff=0.8)
            if self.account is None:
                raise InputError(
                    f"{self.place}: the key {key!r} is unknown.",
                    f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out.",
                )
            if key == "auto_map":
                self.account.guess(f"auto_map names code, which is never run: this is read as a plain {self.family}")
            else:
                hint = f", which resembles {nearest[0]!r}," if nearest else ""
                self.account.guess(f"the key {key[:80]!r}{hint} is ignored, as transformers ignores it")
