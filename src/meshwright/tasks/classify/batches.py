"""A run's images: which are trained on, which are held out, and the batches that they make."""

import numpy as np

from meshwright.config.classify import ImageData
from meshwright.data.classes import classes_of, is_multi_label, label_text, labels_in, with_labels
from meshwright.data.images.augment import augmented, fill_with_images, mixed
from meshwright.data.images.checking import each_of
from meshwright.data.images.labels import Labelled, check_labelled, numbered
from meshwright.data.images.opening import has_labelled, notes_of, open_sources, take_split
from meshwright.data.images.stored_image import decode
from meshwright.errors import InputError, explained_by
from meshwright.io.account import Account
from meshwright.parallel.feed import HostBatch
from meshwright.tasks.classify.task import Classification
from meshwright.training.batches import ShuffledBatches, hold_out, published_validation


class ImageDataset:
    def __init__(self, data: ImageData) -> None:
        self.sources = open_sources(data.path, data)
        self.validation_sources = open_sources(data.validation_path, data)
        name, listing = take_split(self.sources, "train", "unsplit")
        with explained_by(lambda: notes_of(self.sources)):
            checked, self.notes = check_labelled(listing, name)
            listed = with_labels(checked.images)
            known = data.class_names or listing.class_names or []
            account = Account()
            self.multi_label = data.reading > 1 and is_multi_label(listed, data.multi_label, known, account)
            found, clashes = classes_of(labels_in(listed, self.multi_label), name)
        self.notes += account.notes(name)
        self.classes = known or found
        if len(set(self.classes)) < len(self.classes):
            raise InputError("Two classes have the same name.", "Give each its own in data.class_names.")
        self.training = numbered(checked.images, self.classes, self.multi_label, name)
        self.fingerprint = self.training.fingerprint(checked)
        self.notes += clashes
        self.held_out, self.held_out_from = self._hold_out(name, data.validation_fraction)
        self.notes += notes_of([*self.sources, *self.validation_sources])

    def _hold_out(self, name: str, fraction: float) -> tuple[Labelled, str]:
        preferred = [("validation",), ("test",)]
        apart, splits = published_validation(self.sources, self.validation_sources, has_labelled, preferred)
        if apart:
            name, listing = take_split(apart, *splits)
            checked, notes = check_labelled(listing, name)
            self.notes += notes
            return numbered(checked.images, self.classes, self.multi_label, name), name
        kept, held = hold_out(len(self.training.images), fraction, self.notes)
        held_out = self.training.subset(held)
        self.training = self.training.subset(kept)
        return held_out, name


class ImageBatches(ShuffledBatches):
    def __init__(self, data: ImageDataset, task: Classification) -> None:
        super().__init__(len(data.training.images), len(data.held_out.images), data.fingerprint, task.config.seed)
        self.data = data
        self._task = task

    def training(self, positions: np.ndarray) -> HostBatch:
        """Each position has its own random numbers, and is mixed with its neighbour, whichever host holds that."""
        settings = self._task.config.augment
        images, labels = self.data.training
        partners = positions ^ 1 if settings.mixup or settings.cutmix else positions
        needed = np.union1d(positions, partners)
        indices = dict(zip(needed.tolist(), self.indices(needed).tolist(), strict=True))
        randoms = {position: np.random.default_rng([self._seed, position]) for position in indices}

        def view(position: int) -> np.ndarray:
            return augmented(decode(images[indices[position]]), self._task.preprocessing, settings, randoms[position])

        views = dict(zip(indices, each_of(view, indices, images[0].file is not None), strict=True))
        batch = self._task.blank(len(positions))
        for row, (own, other) in enumerate(zip(positions.tolist(), partners.tolist(), strict=True)):
            result = (views[own], 1.0) if own == other else mixed(views[own], views[other], settings, randoms[own])
            batch["pixels"][row], batch["shares"][row] = result
            batch["labels"][row] = labels[[indices[own], indices[other]]]
            batch["draws"][row] = randoms[own].random(batch["draws"].shape[1:])
        batch["mask"][:] = 1
        return batch

    def validation(self, positions: np.ndarray) -> HostBatch:
        images, labels = self.data.held_out.subset(positions)
        batch = self._task.blank(len(positions))
        fill_with_images(batch, images, self._task.preprocessing)
        batch["labels"][:, 0] = labels
        batch["mask"][:] = 1
        return batch

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        names = [self.data.training.images[index].name for index in self.indices(positions)]
        return list(zip(names, self.labels_text(self.training(positions)), strict=True))

    def labels_text(self, batch: HostBatch) -> list[str]:
        pairs = [[label_text(each, self.data.classes) for each in labels] for labels in batch["labels"]]
        return [
            first if first == second or share > 0.995 else f"{share:.0%} {first}, {1 - share:.0%} {second}"
            for (first, second), share in zip(pairs, batch["shares"], strict=True)
        ]
