"""Perplexity and bits per byte on files of any size, through a sliding window."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from meshwright.config.language import DataConfig
from meshwright.data.text.examples import Example, ExampleReader, Exchange, Passage, Tokens
from meshwright.data.text.sources import TextSource
from meshwright.engine.deployment import Deployment
from meshwright.engine.request import Request
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.terminal import counted, progress, say
from meshwright.parallel import hosts
from meshwright.text.tokenizer import Tokenizer

DEFAULT_WINDOW = 2048

# A document's tokens, each with whether it is scored. None ends the document.
Marked = Iterable[tuple[int, bool] | None]


class Windows:
    """Cuts documents into windows in which the model reads `window` tokens, and scores each token once."""

    def __init__(self, prefix: Sequence[int], window: int, stride: int) -> None:
        self._prefix = list(prefix)
        self._window = window
        self._kept = max(1, window + 1 - len(prefix) - stride)

    def cut(self, marked: Marked) -> Iterator[tuple[list[int], list[bool]]]:
        """Each window's tokens, and for each of them whether this window scores it."""
        tokens: list[int] = []
        scored: list[bool] = []
        for item in marked:
            if item is not None:
                scored.append(item[1] and bool(tokens))
                tokens.append(item[0])
            if item is None or len(tokens) > self._window:
                if any(scored):
                    yield tokens, scored
                # A model that expects BOS makes no sense of a window without one.
                tokens = [] if item is None else self._prefix + tokens[-self._kept :]
                scored = [False] * len(tokens)


def _examples(source: TextSource, deployment: Deployment, data: DataConfig, account: Account) -> Iterator[Example]:
    return ExampleReader(deployment.tokenizer, data, account, deployment.config.vocab_size).read(source)


def _closes(example: Example) -> bool:
    return not isinstance(example, Passage) or example.closes


def _scored_bytes(example: Example, tokenizer: Tokenizer) -> int:
    if isinstance(example, Tokens):
        return sum(len(tokenizer.spell(token)) for token in example.ids[1:])
    spans = example.replies if isinstance(example, Exchange) else [(0, len(example.text))]
    return sum(len(tokenizer.control.unmasked(example.text[start:stop]).encode()) for start, stop in spans)


def _marked(examples: Iterable[Example], tokenizer: Tokenizer) -> Marked:
    """Plain text is all scored, after BOS or else the end-of-text token. Of an exchange, only the replies are."""
    for example in examples:
        if isinstance(example, Tokens):
            yield from zip(example.ids, itertools.repeat(True))
        elif isinstance(example, Exchange):
            for index, (ids, marks) in enumerate(tokenizer.encode_in_blocks(example.text, example.replies)):
                if index == 0 and not example.is_chat and (tokenizer.with_prefix(ids) != ids or marks[:1].any()):
                    yield tokenizer.opening, False
                yield from zip(ids, marks.tolist(), strict=True)
        else:
            (ids,) = tokenizer.encode_many([example.text], opening=example.opens)
            if example.opens and ids[:1] != [tokenizer.opening]:
                yield tokenizer.opening, False
            yield from zip(ids, itertools.repeat(True))
        if _closes(example):
            yield None


def measure_perplexity(
    deployment: Deployment, sources: Sequence[TextSource], data: DataConfig, window: int | None, stride: int | None
) -> dict[str, Any]:
    """The fields of an `Evaluation`."""
    tokenizer = deployment.tokenizer
    context = deployment.config.max_positions
    window = min(context, DEFAULT_WINDOW) if window is None else window
    stride = window // 2 if stride is None else stride
    if not 2 <= window <= context:
        raise InputError(f"The window is {window:,} tokens.", f"Give 2 to {context:,}, the model's context.")
    if not 1 <= stride <= window:
        raise InputError(f"The stride is {stride:,} tokens.", f"Give 1 to {window:,}, the window.")
    num_bytes = num_documents = 0
    with hosts.together():
        for source in sources:  # This also finds a bad record before the long work.
            for example in _examples(source, deployment, data, source.account):
                num_bytes += _scored_bytes(example, tokenizer)
                num_documents += _closes(example)
            source.account.warn(source.name)
    hosts.agree({"the data's size": num_bytes, "--window": window, "--stride": stride})
    if not num_bytes:
        raise InputError(
            f"There is no text to score in {', '.join(each.name for each in sources)}.", "Check the files."
        )
    say(
        "Data",
        f"{counted(num_documents, 'document')}, {counted(num_bytes, 'byte')}; window {window:,}, stride {stride:,}",
    )
    say("Devices", deployment.placement.description)

    masks: deque[list[bool]] = deque()
    copies = deployment.num_copies

    def requests() -> Iterator[Request]:
        windows = Windows(tokenizer.prefix, window, stride)
        examples = (each for source in sources for each in _examples(source, deployment, data, Account()))
        cut = windows.cut(_marked(examples, tokenizer))
        for tokens, scored in itertools.islice(cut, jax.process_index() % copies, None, copies):
            first = scored.index(True)
            masks.append(scored[first:])
            yield Request(deployment.encode(tokens, window + 1), 0, score_from=first)

    total = 0.0
    count = 0
    done = 0
    with progress("Scoring", num_bytes) as update:
        for piece in deployment.engine(window, 2).complete(requests()):
            for token in itertools.compress(piece.scores, masks.popleft()):
                total = total - token.logprob
                count = count + 1
                done = done + copies * len(tokenizer.spell(token.id))
            update(done, f"{min(1, done / num_bytes):.0%}; loss {total / count:.4f} over {counted(count, 'token')}")
    if copies > 1:
        total, count = map(sum, zip(*hosts.gather([total, count]), strict=True))
    if not count:
        raise InputError("The data holds no token to score.", "Check the files.")
    return {
        "perplexity": math.exp(min(total / count, 700)),
        **({"bits_per_byte": total / math.log(2) / num_bytes, "bytes": num_bytes} if tokenizer.folder else {}),
        "loss": total / count,
        "tokens": count,
        "documents": num_documents,
        "window": window,
        "stride": stride,
    }
