"""A run's pairs: captioned images, or clips with sentences or labels. Some are held out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.config.pairs import PairData
from meshwright.data.classes import classes_of, is_multi_label, with_labels
from meshwright.data.images.captioned import read_captioned
from meshwright.data.images.opening import has_labelled, notes_of, open_sources
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.training.batches import hold_out, published_validation


class Pairs(NamedTuple):
    items: list[Any]
    texts: list[str]

    def where(self, is_kept: Callable[[Any], bool]) -> "Pairs":
        kept = [pair for pair in zip(self.items, self.texts, strict=True) if is_kept(pair[0])]
        return Pairs([item for item, _ in kept], [text for _, text in kept])


class PairDataset:
    sources: Sequence[Any]
    validation_sources: Sequence[Any]

    def __init__(self, data: PairData) -> None:
        self._data = data
        self.notes: list[str] = []
        self.classes: list[str] = []  # Where the texts are labels.

    def _read(self, sources: Sequence[Any], *splits: str) -> tuple[Pairs, str, str]:
        """With a name and a fingerprint."""
        raise NotImplementedError

    def _split(self, has_split: Callable[[Any, str], object], group: Callable[[Any], Any]) -> None:
        """All the pairs of one `group` are held out together."""
        self.training, name, self.fingerprint = self._read(self.sources, "train", "unsplit")
        apart, splits = published_validation(self.sources, self.validation_sources, has_split)
        if apart:
            self.held_out, self.held_out_from, _ = self._read(apart, *splits)
        else:
            groups = list(dict.fromkeys(map(group, self.training.items)))
            _, indices = hold_out(len(groups), self._data.validation_fraction, self.notes)
            held = {groups[index] for index in indices}
            self.held_out = self.training.where(lambda item: group(item) in held)
            self.held_out_from = name
            self.training = self.training.where(lambda item: group(item) not in held)
        if len(set(self.training.texts)) < 2:
            raise InputError(f"{name} has only one text, and training tells pairs apart.", "Give it more.")


class CaptionPairs(PairDataset):
    def __init__(self, data: PairData) -> None:
        super().__init__(data)
        self.sources = open_sources(data.path, data.as_captioned())
        self.validation_sources = open_sources(data.validation_path, data.as_captioned())
        self._split(has_labelled, lambda image: image.name)
        self.notes += notes_of([*self.sources, *self.validation_sources])

    def _read(self, sources: Sequence[Any], *splits: str) -> tuple[Pairs, str, str]:
        found = read_captioned(sources, *splits)
        self.notes += found.notes
        return Pairs(found.images, [str(each.label) for each in found.images]), found.name, found.fingerprint


class ClipPairs(PairDataset):
    """Clips that have no sentences are paired with their labels."""

    def __init__(self, data: PairData) -> None:
        from meshwright.data.clips.opening import open_clip_sources  # Only clips need the video extra.

        super().__init__(data)
        self.sources = open_clip_sources(data.path, data.as_clips())
        self.validation_sources = open_clip_sources(data.validation_path, data.as_clips())
        self._subtitles: list[Path] = []
        self._by_label: bool | None = None
        self._split(lambda source, split: source.first_of(split), lambda clip: clip.file)
        for source in (*self.sources, *self.validation_sources):
            self.notes += source.notes(self._subtitles)

    def _read(self, sources: Sequence[Any], *splits: str) -> tuple[Pairs, str, str]:
        from meshwright.data.clips.catalogue import Catalogue
        from meshwright.data.clips.finding import take_split
        from meshwright.data.clips.opening import labelled_clips

        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self._data.subtitles)
        self._subtitles += catalogue.subtitle_files
        if self._by_label is None:
            self._by_label = not catalogue.has_text
        if self._by_label:
            clips = labelled_clips(catalogue, "action")
            if is_multi_label(with_labels(clips), self._data.multi_label, self.classes, Account()):
                raise InputError(
                    f"Clips of {name} have several labels, and X-CLIP learns one for each.",
                    "Write them as a sentence in a text column, or set data.multi_label=false to keep each whole.",
                )
            pairs = Pairs(clips, [str(each.label) for each in clips])
            if not self.classes:
                self.classes, clashes = classes_of(pairs.texts, name)
                catalogue.notes += clashes
        else:
            found = catalogue.cut(self._data.clip_seconds, 1, "pictures")
            account = Account()
            account.skip("clip", "with no text", *(each.name for each in found if not each.texts))
            catalogue.notes += account.notes(name)
            clips = [each for each in found if each.texts]
            pairs = Pairs(clips, [each.texts[0] for each in clips])
        self.notes += catalogue.notes
        return pairs, name, catalogue.fingerprint(clips)
