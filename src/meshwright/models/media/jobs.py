"""Labels, embeds and searches whatever a user gives: files, folders, saved embeddings, or what is in memory."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.data.images.checking import skipped
from meshwright.errors import InputError
from meshwright.io.bucket_copies import origin_of
from meshwright.io.remembered import Remembered, file_key
from meshwright.io.terminal import counted, say, warn
from meshwright.models.media.embeddings import (
    Embeddings,
    Match,
    best_matches,
    build_embeddings,
    is_saved,
    read_embeddings,
    searched,
)
from meshwright.models.media.encoder import Encoded, Examples, MediaEncoder, Values
from meshwright.models.media.labelling import Labeller, Prediction, read_labels, unlabelled

FORMAT_VERSION = 1  # Of the remembered embeddings.
_LABELLED_AT_ONCE = 1024
_SAME_MODEL = 0.998  # The least cosine between two models' vectors for one sentence. Rounding to bfloat16 stays above.


class Predicted(NamedTuple):
    predictions: list[Prediction]
    items: list[Any]  # Those of the first predictions. The rest are of files that could not be opened.


class Embedded(NamedTuple):
    embeddings: Embeddings
    items: list[Any]


class Searched(NamedTuple):
    matches: dict[str, list[Match]]
    items: dict[Match, Any]  # Of the matches that were not read from saved embeddings.
    embeddings: list[Embeddings]


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _check_top(top: int) -> None:
    if top < 1:
        raise InputError(f"--top is {top}.", "Ask for one or more.")


class Jobs:
    def __init__(
        self, encoder: MediaEncoder, multi_label: bool | None, announce: Callable[[str | None], None] = lambda _: None
    ) -> None:
        """`announce` is told of the data, if there is any, before the model runs."""
        self.encoder = encoder
        self._model = encoder.model
        self.multi_label = multi_label
        self.announce = announce
        self._labeller = functools.lru_cache(8)(Labeller)
        self._saved = functools.lru_cache(2)(lambda path, _: read_embeddings(path))

    def _listed(self, inputs: Any) -> list[Any]:
        if _is_path(inputs) or isinstance(inputs, Embeddings | bytes):
            return [inputs]
        if hasattr(inputs, "ndim"):
            array = np.asarray(inputs)
            if array.dtype.kind in "OU":  # Paths, as in a data frame's column.
                return array.ravel().tolist()
            return list(array) if array.ndim == (4 if self._model.medium == "image" else 5) else [array]
        return list(inputs) if hasattr(inputs, "__iter__") else [inputs]

    def _gather(self, inputs: Sequence[Any], cut: bool) -> Examples:
        medium = self._model.medium
        if not inputs:
            raise InputError(f"There are no {medium}s to look at.", "Name files or folders after the model.")
        parts = []
        for are_paths, group in itertools.groupby(enumerate(inputs), lambda each: _is_path(each[1])):
            if are_paths:
                paths = [str(each) for _, each in group]
                if saved := next(filter(is_saved, paths), None):
                    raise InputError(f"{saved} holds embeddings, which can only be searched.", 'Add --text "SENTENCE"')
                parts.append(self.encoder.find(paths, cut))
            else:
                items = [self.encoder.item_of(each, f"{medium} {index}") for index, each in group]
                parts.append(Examples(items, "memory", [], {}))
        examples = Examples(
            [item for part in parts for item in part.items],
            ", ".join(dict.fromkeys(part.name for part in parts)),
            [note for part in parts for note in part.notes],
            {name: reason for part in parts for name, reason in part.unreadable.items()},
        )
        self.announce(f"{counted(len(examples.items), medium)} from {examples.name}")
        for note in examples.notes:
            warn(note)
        return examples

    def _encode(
        self, examples: Examples, rows: Sequence[int], keep: Callable[[Values, list[int]], None]
    ) -> dict[int, str]:
        """Gives `keep` the outputs of those that can be read, some at a time. Gives why the others cannot, by row."""
        items = examples.items
        in_files = [items[row] for row in rows if getattr(items[row], "file", None)]
        unreadable, notes = self.encoder.screen(in_files, examples.name) if in_files else ({}, [])
        errors = {row: unreadable[items[row].name] for row in rows if items[row].name in unreadable}
        readable = [row for row in rows if row not in errors]

        def keep_whole(encoded: Encoded, places: range) -> Values:
            whole = [place for place in places if place not in encoded.errors]
            offsets = [place - places.start for place in whole]
            keep({name: each[offsets] for name, each in encoded.values.items()}, [readable[place] for place in whole])
            return {}

        if readable:
            damaged = self.encoder.encode([items[row] for row in readable], keep_whole).errors
            errors.update({readable[place]: reason for place, reason in damaged.items()})
        notes = (
            skipped({items[row].name: why for row, why in errors.items()}, self._model.medium, examples.name) + notes
        )
        if len(errors) == len(items):
            raise InputError(
                f"No {self._model.medium} can be read. {notes[0]}", "Check the files, and the paths to them."
            )
        for note in notes:
            warn(note)
        return errors

    def predict(self, inputs: Any, top: int, labels: str | Sequence[str] | None, template: str | None) -> Predicted:
        """For each item, in order, and then for each file that could not be opened."""
        _check_top(top)
        labeller = self._labeller(self.encoder, tuple(read_labels(labels)), template, self.multi_label)
        examples = self._gather(self._listed(inputs), cut=False)
        items = examples.items
        found: dict[int, Prediction] = {}

        def keep(values: Values, rows: list[int]) -> None:
            found.update(zip(rows, labeller.predictions(values, [items[row].name for row in rows], top), strict=True))

        labeller.prepare()
        if labeller.sentences and self._model.medium == "image":  # Its embeddings are enough, and may be remembered.
            vectors, errors = self._vectors(examples)
            readable = [row for row in range(len(items)) if row not in errors]
            for start in range(0, len(readable), _LABELLED_AT_ONCE):
                rows = readable[start : start + _LABELLED_AT_ONCE]
                keep({name: each[rows] for name, each in vectors.items()}, rows)
        else:
            errors = self._encode(examples, range(len(items)), keep)
        predictions = [found.get(row) or unlabelled(item.name, errors[row]) for row, item in enumerate(items)]
        return Predicted(predictions + [unlabelled(*each) for each in examples.unreadable.items()], items)

    def check_embeds(self, sentences: Sequence[str]) -> list[str]:
        """Gives notes on the sentences."""
        model = self._model
        name = model.weights.reference
        if model.has_head and model.medium == "clip":
            raise InputError(f"{name} is a classifier, and gives no embeddings.", "Name its pretraining run.")
        if sentences and not model.reads_text:
            raise InputError(f"{name} reads no text.", "To search by sentence, use SigLIP, CLIP, X-CLIP or VATT.")
        if others := [each for each in sentences if not isinstance(each, str)]:
            raise InputError(f"A {type(others[0]).__name__} is not a sentence.", "Search for one string at a time.")
        if not all(map(str.strip, sentences)):
            raise InputError("A sentence is empty.", "Say what to look for.")
        return model.check_sentences(sentences) if sentences else []

    @functools.cached_property
    def _witness(self) -> np.ndarray:
        return self.encoder.text_vectors([self._model.witness_sentence] if self._model.reads_text else [])

    def embed(self, inputs: Any, sentences: str | Sequence[str]) -> Embedded:
        sentences = [sentences] if isinstance(sentences, str) else list(map(str, sentences))
        for note in self.check_embeds(sentences):
            warn(note)
        inputs = self._listed(inputs)
        if inputs or not sentences:
            examples = self._gather(inputs, cut=True)
        else:
            examples = Examples([], "", [], {})
            self.announce(None)
        arrays, errors = self._vectors(examples)
        items = examples.items
        unreadable = examples.unreadable | {items[row].name: reason for row, reason in errors.items()}
        if self._model.medium == "image":
            rows = [row for row in range(len(items)) if row not in errors]
            items = [items[row] for row in rows]
            arrays = {name: each[rows] for name, each in arrays.items()}
            files = [each.name for each in items]
        else:
            files = [origin_of(getattr(each, "file", each.name)) for each in items]
            arrays["starts"] = np.array([getattr(each, "start", 0.0) for each in items])
            arrays["ends"] = np.array([getattr(each, "end", 0.0) for each in items])
        others = {"sentences": sentences, "text": self.encoder.text_vectors(sentences), "_witness": self._witness}
        return Embedded(build_embeddings(files, arrays | others, unreadable), items)

    def _vectors(self, examples: Examples) -> tuple[Values, dict[int, str]]:
        """A file's are remembered until it or the model changes."""
        widths = self.encoder.widths
        joined = np.zeros((len(examples.items), sum(widths.values())), np.float32)
        keys = list(map(self.encoder.key, examples.items))
        remembered = Remembered("embeddings", FORMAT_VERSION, self.encoder.identity) if any(keys) else None
        known = remembered.get(keys) if remembered else {}
        missing = []
        for row, key in enumerate(keys):
            if len(known.get(key, b"")) == joined[row].nbytes:
                joined[row] = np.frombuffer(known[key], np.float32)
            else:
                missing.append(row)
        if known:
            say("Cache", f"{counted(len(keys) - len(missing), self._model.medium)} embedded before")

        def keep(values: Values, rows: list[int]) -> None:
            joined[rows] = np.concatenate([values[name] for name in widths], 1)
            if remembered:
                remembered.put({keys[row]: joined[row].tobytes() for row in rows})

        errors = self._encode(examples, missing, keep) if missing else {}
        return dict(zip(widths, np.split(joined, np.cumsum(list(widths.values()))[:-1], 1), strict=True)), errors

    def search(self, among: Any, sentences: Sequence[str], top: int) -> Searched:
        _check_top(top)
        for note in self.check_embeds(sentences):
            warn(note)
        fresh = []
        collections = []
        for each in self._listed(among):
            if isinstance(each, Embeddings):
                collections.append(Embedded(self._checked(each, "The embeddings"), []))
            elif _is_path(each) and is_saved(each):
                path = Path(each).expanduser()
                collections.append(Embedded(self._checked(self._saved(path, file_key(path)), f"{each}'s vectors"), []))
            else:
                fresh.append(each)
        if fresh or not collections:
            collections.append(self.embed(fresh, ()))

        matches = {}
        items = {}
        for sentence, query in zip(sentences, self.encoder.queries(sentences), strict=True):
            found = {}  # A file may be both among saved embeddings and in a folder, and the folder's is newer.
            for embeddings, own_items in collections:
                for row, match in best_matches(embeddings, query, top):
                    found[match.file, match.start, match.end] = match
                    if own_items:
                        items[match] = own_items[row]
            matches[sentence] = sorted(found.values(), key=lambda match: -match.score)[:top]
        return Searched(matches, items, [each.embeddings for each in collections])

    def _checked(self, embeddings: Embeddings, name: str) -> Embeddings:
        """Another model's vectors would give matches too, and those would mean nothing."""
        theirs = embeddings._witness
        ours = self._witness
        fits = searched(embeddings).shape[1] == ours.shape[1]
        if theirs.shape != (0, 0):  # Files of the first release have no witness.
            fits &= theirs.shape == ours.shape and float((theirs * ours).sum()) >= _SAME_MODEL
        if not fits:
            raise InputError(
                f"{name} are from another model than {self._model.weights.reference}.",
                "Search with the model that made them, or embed the files again.",
            )
        return embeddings
