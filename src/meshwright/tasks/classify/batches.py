"""A run's pictures: which are trained on, which are held out, and the batches that they make."""

from collections.abc import Callable, Sequence

import numpy as np

from meshwright.config import ClassifyConfig
from meshwright.config.classify import Preprocessing
from meshwright.data.classes import check_single_labels, classes_of
from meshwright.data.images.augment import augmented, mixed
from meshwright.data.images.checking import each_of
from meshwright.data.images.labels import Labelled, check_labelled, numbered
from meshwright.data.images.opening import has_labelled, notes_of, open_sources, take_split
from meshwright.data.images.stored_image import Listing, Picture, centred, decode
from meshwright.data.order import shuffled
from meshwright.errors import InputError, explained_by
from meshwright.io.account import Account
from meshwright.training.setup import hold_out
from meshwright.training.task import HostBatch


def viewed(pictures: Sequence[Picture], preprocessing: Preprocessing) -> np.ndarray:
    size = preprocessing.image_size
    views = each_of(lambda each: centred(decode(each), preprocessing), pictures, any(each.file for each in pictures))
    return np.array([np.asarray(each) for each in views], np.uint8).reshape(-1, size, size, 3)


class Dataset:
    def __init__(self, config: ClassifyConfig) -> None:
        data, self._config = config.data, config
        self.sources = open_sources(data.path, data)
        self.validation_sources = open_sources(data.validation_path, data)
        name, listing = take_split(self.sources, "train", "unsplit")
        with explained_by(lambda: notes_of(self.sources)):
            checked, self.notes = check_labelled(listing, name)
            found, clashes = classes_of([each.label for each in checked.pictures], name)
        if data.reading > 1 and not (data.class_names or listing.class_names):
            account = Account()
            check_single_labels([(each.name, str(each.label)) for each in checked.pictures], name, account)
            self.notes += account.notes(name)
        self.classes = data.class_names or listing.class_names or found
        if len(set(self.classes)) < len(self.classes):
            raise InputError("Two classes have the same name.", "Give each its own in data.class_names.")
        self.training = numbered(checked.pictures, self.classes, name)
        self.fingerprint = self.training.fingerprint(checked)
        self.notes += clashes
        self.held_out, self.held_out_from = self._hold_out(name)
        self.notes += notes_of([*self.sources, *self.validation_sources])

    def _hold_out(self, name: str) -> tuple[Labelled, str]:
        if self.validation_sources:
            return self._read_held_out(*take_split(self.validation_sources, "validation", "test", "unsplit"))
        for split in ("validation", "test"):
            if having := [each for each in self.sources if has_labelled(each, split)]:
                return self._read_held_out(*take_split(having, split))
        rows = hold_out(len(self.training.pictures), self._config.data.validation_fraction, self.notes)
        self.training, held_out = map(self.training.subset, rows)
        return held_out, name

    def _read_held_out(self, name: str, listing: Listing) -> tuple[Labelled, str]:
        checked, notes = check_labelled(listing, name)
        self.notes += notes
        return numbered(checked.pictures, self.classes, name), name

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        return shuffled(positions, len(self.training.pictures), self._config.seed, "all")

    def training_batch(
        self, positions: np.ndarray, preprocessing: Preprocessing, blank: Callable[[int], HostBatch]
    ) -> HostBatch:
        """Each position has its own random numbers, and is mixed with its neighbour, whichever host holds that."""
        settings, batch = self._config.augment, blank(len(positions))
        partners = positions ^ 1 if settings.mixup or settings.cutmix else positions
        needed = np.union1d(positions, partners)
        rows = dict(zip(needed.tolist(), self.rows_at(needed).tolist(), strict=True))
        randoms = {each: np.random.default_rng([self._config.seed, each]) for each in rows}

        def view(position: int) -> np.ndarray:
            return augmented(decode(self.training.pictures[rows[position]]), preprocessing, settings, randoms[position])

        views = dict(zip(rows, each_of(view, rows, self.training.pictures[0].file is not None), strict=True))
        for index, (own, other) in enumerate(zip(positions.tolist(), partners.tolist(), strict=True)):
            result = (views[own], 1.0) if own == other else mixed(views[own], views[other], settings, randoms[own])
            batch["pixels"][index], batch["shares"][index] = result
            batch["labels"][index] = self.training.labels[[rows[own], rows[other]]]
            batch["draws"][index] = randoms[own].random(batch["draws"].shape[1:])
        batch["weights"][:] = 1
        return batch
