"""A text's embedding, from the hidden states that a language model's head would read."""

import dataclasses
from collections.abc import Sequence
from typing import get_args

from meshwright.engine.deployment import Deployment
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import Pooling, Request
from meshwright.errors import OptionError, suggest


def embedding_request(
    deployment: Deployment, text: str | Sequence[int], pooling: str | None, adapter: str | None, context: int
) -> Request:
    """A model that was trained to embed has its tokenizer end each text with a token, and is read there."""
    suffix = deployment.encoder(adapter).tokenizer.suffix
    chosen = pooling or ("last" if suffix else "mean")
    if chosen not in get_args(Pooling):
        raise OptionError("pooling", f"There is no pooling {str(chosen)[:80]!r}.", suggest("", get_args(Pooling)))
    suffix = suffix if isinstance(text, str) else []
    prepared = deployment.prepare(text, ReplyOptions(adapter=adapter), context - len(suffix))
    prepared = dataclasses.replace(prepared, ids=prepared.ids + suffix)
    return prepared.request(Request((), 0, pooling="last" if chosen == "last" else "mean"))
