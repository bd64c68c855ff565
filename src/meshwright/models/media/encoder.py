"""A model on its devices, which runs over images, clips or sentences: each exactly once, on any mesh."""

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.data.images.checking import each_of
from meshwright.errors import Unreadable
from meshwright.io.terminal import counted, progress, working
from meshwright.kernels.tuning import TUNING
from meshwright.models.batched import device_batches, require_finite
from meshwright.models.media.family import MediaFamily
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution

DAMAGED = "part of it cannot be decoded"
VECTORS = ("images", "video_for_text", "video_for_audio", "audio")  # The outputs that are embeddings.
_ITEMS_AT_ONCE = 1024
Values = dict[str, np.ndarray]


class Examples(NamedTuple):
    """Images or clips as they were found. Each has a `name`."""

    items: list[Any]
    name: str
    notes: list[str]
    unreadable: dict[str, str]  # Why, by the names of files that are not among the items.
    texts: Sequence[str | None] = ()  # Each item's label or sentence, where those were asked for.
    fingerprint: str = ""


class Decoded(NamedTuple):
    """An item that is ready for the devices."""

    name: str
    views: list[HostBatch]


class Encoded(NamedTuple):
    values: Values  # A row for each item, which is of zeros for what the item lacks.
    errors: dict[int, str]  # Why an item could not be decoded, by its row.


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))


class MediaEncoder(abc.ABC):
    """An item has one or more views, such as a clip's windows, and its outputs are the mean of theirs."""

    searched: ClassVar[str]  # The output that shares a space with text.
    template: ClassVar[str]  # By default, what turns a label into a sentence.

    def __init__(self, model: MediaFamily, execution: Execution, network: Any) -> None:
        """Without a `network`, the model's own weights are loaded when they are first needed."""
        self.model = model
        self.execution = dataclasses.replace(execution, remat="none")
        if network is not None:
            self.network = network
        self._compiled: set[tuple[Any, int]] = set()
        self._run = jax.jit(self._outputs, out_shardings=execution.sharding())
        self._run_text = jax.jit(self._text_outputs, out_shardings=execution.sharding())

    @functools.cached_property
    def network(self) -> Any:
        with working("Loading", "the weights"):
            return self.model.on_devices(self.execution.mesh)

    @abc.abstractmethod
    def find(self, paths: Sequence[str], cut: bool) -> Examples:
        """Everything at these paths. With `cut`, a long recording becomes several clips."""

    @abc.abstractmethod
    def find_labelled(self, paths: Sequence[str]) -> Examples:
        """The split to evaluate on."""

    @abc.abstractmethod
    def find_pairs(self, paths: Sequence[str]) -> Examples | None:
        """The split to evaluate on, with its sentences, if it has any."""

    @abc.abstractmethod
    def item_of(self, given: Any, name: str) -> Any:
        """From what a program holds in memory."""

    @abc.abstractmethod
    def whole_file(self, path: Path, name: str) -> Any:
        """The item that is all of one file. It may raise `Unreadable`."""

    def screen(self, items: Sequence[Any], name: str) -> tuple[dict[str, str], list[str]]:
        """Those that cannot be read, and notes on all, if `find` has not said so already."""
        return {}, []

    @abc.abstractmethod
    def key(self, item: Any) -> str | None:
        """Tells an item from all others, and changes with its file. One that has no file has none."""

    def views(self, item: Any) -> list[Any]:
        return [item]

    @abc.abstractmethod
    def look(self, view: Any) -> HostBatch:
        """Decodes it, or raises `Unreadable`."""

    @abc.abstractmethod
    def thumbnail(self, item: Any, side: int) -> np.ndarray: ...

    @abc.abstractmethod
    def blank(self) -> HostBatch:
        """Of the form that `look` gives."""

    @abc.abstractmethod
    def forward(self, network: Any, batch: Arrays) -> Arrays: ...

    @property
    @abc.abstractmethod
    def views_per_device(self) -> int: ...

    @property
    def reading(self) -> Hashable:
        """Whatever, beside the model, decides an item's outputs."""
        return None

    def match(self, values: Values, texts: np.ndarray) -> np.ndarray:
        """The logits of items for what `encode_text` gave."""
        scale, bias = self.network.logit_terms()
        return float(scale) * values[self.searched] @ unit_rows(texts).T + float(bias)

    def decode(self, item: Any) -> Decoded:
        return Decoded(item.name, list(map(self.look, self.views(item))))

    def _outputs(self, network: Any, batch: Arrays) -> Arrays:
        outputs = self.forward(network, batch)
        return {name: each.astype(jnp.float32) for name, each in outputs.items()} | {"damaged": batch["damaged"]}

    def _text_outputs(self, network: Any, batch: Arrays) -> Arrays:
        return {"text": network.embed_text(batch["tokens"], self.execution).astype(jnp.float32)}

    def batch_sizes(self) -> list[int]:
        return self._sizes_up_to(self.views_per_device)

    def _sizes_up_to(self, most_per_device: int) -> list[int]:
        """Few sizes, so few programs."""
        mesh = self.execution.mesh
        shards = mesh.size // mesh.shape["model"]
        return [shards << power for power in range(max(1, most_per_device).bit_length())]

    def _batches(
        self, run: Any, read: Callable[[np.ndarray], HostBatch], count: int, sizes: Sequence[int]
    ) -> Iterator[Values]:
        size = next((each for each in sizes if each >= count), sizes[-1])
        network = self.network
        for index, batch in enumerate(device_batches(read, count, size, self.execution)):
            compiling = working("Compiling", "the model") if (run, size) not in self._compiled else nullcontext()
            self._compiled.add((run, size))
            with self.execution.precision(), compiling:
                outputs = jax.device_get(run(network, batch))
            yield {name: each[: count - index * size] for name, each in outputs.items()}

    def encode_quietly(self, items: Sequence[Any], sizes: Sequence[int]) -> Encoded:
        """In batches of only these sizes."""
        return self._encode(items, range(len(items)), sizes, lambda _: None)

    def encode(self, items: Sequence[Any], keep: Callable[[Encoded, range], Values] | None = None) -> Encoded:
        """`keep` is given some items at a time, with their rows, and gives what to keep of their outputs."""
        parts = []
        errors = {}
        with progress("Reading", len(items)) as update:

            def report(done: int) -> None:
                update(done, f"{done:,} of {counted(len(items), self.model.medium)}")

            for start in range(0, len(items), _ITEMS_AT_ONCE):
                rows = range(start, min(start + _ITEMS_AT_ONCE, len(items)))
                encoded = self._encode(items, rows, self.batch_sizes(), report)
                parts.append(keep(encoded, rows) if keep else encoded.values)
                errors.update(encoded.errors)
        return Encoded({name: np.concatenate([each[name] for each in parts]) for name in parts[0]}, errors)

    def _encode(
        self, items: Sequence[Any], rows: range, sizes: Sequence[int], report: Callable[[int], None]
    ) -> Encoded:
        views = [(row, view) for row in rows for view in self._views(items[row])]
        reasons = {}

        def look(index: int) -> HostBatch:
            row, view = views[index]
            try:
                return (view if isinstance(view, dict) else self.look(view)) | {"damaged": np.zeros((), np.float32)}
            except Unreadable as error:
                reasons[row] = error.reason
                return self.blank() | {"damaged": np.ones((), np.float32)}

        def read(indices: np.ndarray) -> HostBatch:
            distinct = list(dict.fromkeys(indices.tolist()))
            seen = dict(zip(distinct, each_of(look, distinct, encoded=True), strict=True))
            return {name: np.stack([seen[index][name] for index in indices]) for name in seen[distinct[0]]}

        found = []
        done = 0
        for values in self._batches(self._run, read, len(views), sizes):
            found.append(values)
            done += len(values["damaged"])
            report(views[done - 1][0] + 1)

        _, starts, counts = np.unique([row for row, _ in views], return_index=True, return_counts=True)
        sums = {name: np.add.reduceat(np.concatenate([each[name] for each in found]), starts) for name in found[0]}
        damaged = sums.pop("damaged") > 0
        require_finite(*sums.values())
        means = {name: unit_rows(each) if name in VECTORS else (each.T / counts).T for name, each in sums.items()}
        for each in means.values():
            each[damaged] = 0
        errors = {rows[index]: reasons.get(rows[index], DAMAGED) for index in np.flatnonzero(damaged)}
        return Encoded({name: each.astype(np.float32) for name, each in means.items()}, errors)

    def _views(self, item: Any) -> list[Any]:
        return item.views if isinstance(item, Decoded) else self.views(item)

    def text_batch_sizes(self) -> list[int]:
        length = self.model.tokens([""]).shape[1]
        return self._sizes_up_to(TUNING[self.execution.platform].tokens_per_device // length)

    def encode_text(self, sentences: Sequence[str]) -> np.ndarray:
        """Not yet of unit length."""
        with progress("Reading", len(sentences)) as update:

            def report(done: int) -> None:
                update(done, f"{done:,} of {counted(len(sentences), 'sentence')}")

            return self._encode_text(sentences, self.text_batch_sizes(), report)

    def encode_text_quietly(self, sentences: Sequence[str], sizes: Sequence[int]) -> np.ndarray:
        return self._encode_text(sentences, sizes, lambda _: None)

    def _encode_text(self, sentences: Sequence[str], sizes: Sequence[int], report: Callable[[int], None]) -> np.ndarray:
        def read(indices: np.ndarray) -> HostBatch:
            return {"tokens": self.model.tokens([sentences[index] for index in indices])}

        found = []
        for values in self._batches(self._run_text, read, len(sentences), sizes):
            found += list(values["text"])
            report(len(found))
        require_finite(*found)
        return np.stack(found)

    def text_vectors(self, sentences: Sequence[str]) -> np.ndarray:
        if not sentences:
            return np.zeros((0, self.widths[self.searched]), np.float32)
        return unit_rows(self.encode_text(sentences))

    def queries(self, sentences: Sequence[str]) -> np.ndarray:
        """The unit vectors to search with."""
        return self.text_vectors(sentences)

    def vectors(self, values: Values) -> Values:
        return {name: each for name, each in values.items() if name in VECTORS}

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Of each embedding that it gives."""
        batch = {name: each[None] for name, each in self.blank().items()}
        shapes = jax.eval_shape(self.forward, self.network, batch)
        return {name: each.shape[1] for name, each in shapes.items() if name in VECTORS}

    @functools.cached_property
    def identity(self) -> tuple[Any, ...]:
        """Changes with anything that changes its outputs. A sample of every weight stands for them all."""
        digest = hashlib.sha256()
        for array in jax.tree.leaves(self.network):
            values = np.asarray(array.addressable_data(0)).ravel()
            digest.update(values[:: len(values) // 1024 | 1].tobytes())
        return digest.hexdigest(), self.model.description.model_dump_json(), str(self.execution.dtype), self.reading
