"""Turns texts into vectors with a frozen T5, and keeps those of captions so that each is embedded once."""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.errors import InputError
from meshwright.io.cache import cache_folder
from meshwright.io.terminal import counted, progress
from meshwright.kernels.tuning import TUNING
from meshwright.models.t5.hub import T5Files
from meshwright.models.t5.model import T5Encoder
from meshwright.nn.weights import named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Axis, Execution

FORMAT_VERSION = 1
MAX_CHARACTERS = 20_000  # Of a text. No more is read, as no more could fit in its tokens.
_TOKENS_AT_ONCE = 2**11


def padded_length(count: int) -> int:
    """Few lengths, so few compilations."""
    return max(8, 1 << (count - 1).bit_length())


def as_batch(vectors: Sequence[np.ndarray | None], length: int, width: int) -> HostBatch:
    """None is no text at all: one word of zeros."""
    batch: HostBatch = {
        "text": np.zeros((len(vectors), length, width), np.float16),
        "words": np.ones(len(vectors), np.int32),
    }
    for row, each in enumerate(vectors):
        if each is not None:
            batch["text"][row, : len(each)] = each
            batch["words"][row] = len(each)
    return batch


class Encoder:
    """Runs on this host's devices alone."""

    def __init__(self, files: T5Files, max_tokens: int) -> None:
        self.files = files
        self.max_tokens = max_tokens
        self.width = files.config.d_model

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """In tokens, before any is cut off."""
        return [len(each) for each in self._ids(texts)]

    def batch_length(self, texts: Sequence[str]) -> int:
        """The tokens that a batch needs for the longest of these."""
        return min(padded_length(max(self.lengths(texts))), self.max_tokens)

    def _ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), 4096):
            some = [each[:MAX_CHARACTERS].encode(errors="replace").decode() for each in texts[start : start + 4096]]
            yield from (each.ids for each in self.files.tokenizer.encode_batch_fast(some))

    def embed(self, texts: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Each text with a row of float16 for each token, the shortest first. The weights are freed afterwards."""
        if not texts:
            return
        devices = jax.local_devices()
        large = sum(spec.size for spec in named(self.files.blueprint).values()) > 2**30
        execution = Execution(
            Mesh(np.array(devices).reshape(1, -1, 1), MeshShape._fields),
            jnp.dtype(TUNING[devices[0].platform].large_encoder_dtype if large else "float32"),
            devices[0].platform,
        )
        model = self.files.load(execution.mesh, execution.dtype)
        by_length: dict[int, list[tuple[str, np.ndarray]]] = {}
        for text, ids in zip(texts, self._ids(texts), strict=True):
            kept = np.array(ids[:-1][: self.max_tokens - 1] + ids[-1:], np.int32)
            by_length.setdefault(padded_length(len(kept)), []).append((text, kept))
        for length, alike in sorted(by_length.items()):
            size = len(devices) * max(1, min(_TOKENS_AT_ONCE // length, padded_length(-(-len(alike) // len(devices)))))
            for start in range(0, len(alike), size):
                some = alike[start : start + size]
                tokens = np.full((size, length), -1, np.int32)
                for row, (_, kept) in enumerate(some):
                    tokens[row, : len(kept)] = kept
                with execution.precision():
                    found = np.asarray(
                        _encode(model, jax.device_put(tokens, execution.sharding(Axis("batch", size))), execution)
                    )
                if not np.isfinite(found).all():
                    raise InputError(f"{self.files.reference} gives vectors that are not finite.", "Fetch it again.")
                yield from ((text, rows[: len(kept)]) for (text, kept), rows in zip(some, found, strict=False))


@functools.partial(jax.jit, static_argnums=2)
def _encode(model: T5Encoder, tokens: jax.Array, execution: Execution) -> jax.Array:
    return model(jnp.maximum(tokens, 0), tokens >= 0, execution).astype(jnp.float16)


class Captions:
    """An SQLite file for each encoder and length, with a row for each caption. `about` names the encoder."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.path = (
            cache_folder("captions") / f"{encoder.files.fingerprint[:32]}-{encoder.max_tokens}-v{FORMAT_VERSION}.sqlite"
        )

    def _opened(self) -> contextlib.closing[sqlite3.Connection]:
        return contextlib.closing(sqlite3.connect(self.path, timeout=600))

    def add(self, captions: Iterable[str]) -> int:
        """Gives how many were new. What is done survives a kill."""
        files = self._encoder.files
        about = {"format_version": FORMAT_VERSION, "encoder": files.reference, "fingerprint": files.fingerprint}
        with filelock.FileLock(self.path.with_suffix(".lock")), self._opened() as store:
            store.execute("CREATE TABLE IF NOT EXISTS about (key TEXT PRIMARY KEY, value)")
            store.execute("CREATE TABLE IF NOT EXISTS captions (caption TEXT PRIMARY KEY, vectors BLOB)")
            store.executemany("INSERT OR IGNORE INTO about VALUES (?, ?)", about.items())
            known = "SELECT 1 FROM captions WHERE caption = ?"
            new = [each for each in dict.fromkeys(captions) if not store.execute(known, [json.dumps(each)]).fetchone()]
            with progress("Embedding", len(new)) as update:
                for done, (text, vectors) in enumerate(self._encoder.embed(new), 1):
                    store.execute(
                        "INSERT INTO captions VALUES (?, ?)", (json.dumps(text), vectors.astype("<f2").tobytes())
                    )
                    if done % 256 == 0:
                        store.commit()
                        update(done, f"{done:,} of {counted(len(new), 'caption')}")
            store.commit()
        return len(new)

    def read(self, captions: Iterable[str]) -> dict[str, np.ndarray]:
        query = "SELECT vectors FROM captions WHERE caption = ?"
        with self._opened() as store:
            rows = {each: store.execute(query, [json.dumps(each)]).fetchone()[0] for each in set(captions)}
        return {each: np.frombuffer(row, "<f2").reshape(-1, self._encoder.width) for each, row in rows.items()}

    def batch(self, captions: Sequence[str | None], length: int) -> HostBatch:
        vectors = self.read(filter(None, captions))
        return as_batch([vectors[each] if each else None for each in captions], length, self._encoder.width)
