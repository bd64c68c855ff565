"""From a prompt as people give it (text, token ids or chat messages) to the ids that the model sees."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshwright.data.chat import read_messages
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError, PromptTooLongError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, context: int, vocab_size: int) -> list[int]:
    given: Any = prompt
    try:
        if isinstance(prompt, str):
            prompt.encode()
            ids = tokenizer.encode(prompt) or [tokenizer.opening]
        elif len(given) and isinstance(given[0], Mapping):
            ids = tokenizer.encode_chat(read_messages(list(given)))
        else:
            ids = [int(each) for each in given]
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not UTF-8 text.", "Check its encoding, or the terminal's.") from error
    if not 0 < len(ids) <= context:
        kind = PromptTooLongError if ids else InputError
        raise kind(f"The prompt has {len(ids):,} tokens.", f"Give 1 to {context:,}, the model's context.")
    if outside := [each for each in ids if not 0 <= each < vocab_size]:
        raise InputError(
            f"The prompt holds the token id {outside[0]}.", f"This model's ids run from 0 to {vocab_size - 1}."
        )
    return ids
