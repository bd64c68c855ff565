"""Turns texts into vectors with a frozen T5, and keeps those of captions so that each is embedded once."""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.errors import InputError
from meshwright.io.cache import cache_folder
from meshwright.io.terminal import counted, progress
from meshwright.kernels.tuning import TUNING
from meshwright.models.imagen.prompts import ReadPrompts, text_batch
from meshwright.models.t5.hub import T5Files
from meshwright.models.t5.model import T5Encoder
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Axis, Execution

FORMAT_VERSION = 1
MAX_CHARACTERS = 20_000  # Of a text. No more is read, as no more could fit in its tokens.
_TOKENS_AT_ONCE = 2**11


def padded_length(count: int) -> int:
    """Few lengths, so few compilations."""
    return max(8, 1 << (count - 1).bit_length())


def encoder_dtype(num_parameters: int, platform: str) -> jnp.dtype:
    return jnp.dtype(TUNING[platform].large_encoder_dtype if num_parameters > 2**30 else "float32")


class Encoder:
    """Runs on this host's devices alone."""

    def __init__(self, files: T5Files, max_tokens: int, padded: bool = False) -> None:
        """`padded` is DeepFloyd IF's way: a text is in lower case, and the U-Net reads its padding's vectors too."""
        self.files = files
        self.max_tokens = max_tokens
        self.padded = padded
        self.width = files.config.d_model

    def needed_for(self, prompts: Iterable[str | None]) -> list[str]:
        """The texts to embed."""
        return list(dict.fromkeys([*(each for each in prompts if each is not None), *([""] if self.padded else [])]))

    def reader(self, vectors: Mapping[str, np.ndarray], length: int) -> ReadPrompts:
        """A prompt that is dropped is one word of zeros or, to DeepFloyd IF, the empty text."""
        dropped = vectors[""] if self.padded else np.zeros((1, self.width), np.float16)
        return functools.partial(text_batch, {**vectors, None: dropped}, length)  # type: ignore[dict-item]

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """In tokens, before any is cut off."""
        return [len(each) for each in self._ids(texts)]

    def batch_length(self, texts: Sequence[str]) -> int:
        """The tokens that a batch needs for the longest of these."""
        return self.max_tokens if self.padded else min(padded_length(max(self.lengths(texts))), self.max_tokens)

    def _ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), 4096):
            some = [each[:MAX_CHARACTERS].encode(errors="replace").decode() for each in texts[start : start + 4096]]
            some = [each.lower() for each in some] if self.padded else some
            yield from (each.ids for each in self.files.tokenizer.encode_batch_fast(some))

    def embed(self, texts: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Each text with a row of float16 for each token, the shortest first. The weights are freed afterwards."""
        if not texts:
            return
        devices = jax.local_devices()
        execution = Execution(
            Mesh(np.array(devices).reshape(1, -1, 1), tuple(MeshShape().sizes)),
            encoder_dtype(self.files.num_parameters, devices[0].platform),
            devices[0].platform,
        )
        model = self.files.load(execution.mesh, execution.dtype)
        by_length: dict[int, list[tuple[str, np.ndarray]]] = {}
        for text, ids in zip(texts, self._ids(texts), strict=True):
            kept = np.array(ids[:-1][: self.max_tokens - 1] + ids[-1:], np.int32)
            by_length.setdefault(self.max_tokens if self.padded else padded_length(len(kept)), []).append((text, kept))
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
                for (text, kept), rows in zip(some, found, strict=False):
                    yield text, rows if self.padded else rows[: len(kept)]


@functools.partial(jax.jit, static_argnums=2)
def _encode(model: T5Encoder, tokens: jax.Array, execution: Execution) -> jax.Array:
    return model(jnp.maximum(tokens, 0), tokens >= 0, execution).astype(jnp.float16)


class Captions:
    """An SQLite file for each encoder and length, with a row for each caption. `about` names the encoder."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        length = f"{encoder.max_tokens}{'-padded' * encoder.padded}"
        self.path = cache_folder("captions") / f"{encoder.files.fingerprint[:32]}-{length}-v{FORMAT_VERSION}.sqlite"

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
            needed = self._encoder.needed_for(captions)
            new = [each for each in needed if not store.execute(known, [json.dumps(each)]).fetchone()]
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
        return self._encoder.reader(self.read(self._encoder.needed_for(captions)), length)(captions)
