"""A run's clips: what they are for, which are held out, and the batches that they make."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from meshwright.config.contrastive import ClipFormat, ContrastiveConfig
from meshwright.data.classes import classes_of, encoded_labels, is_multi_label, label_text, labels_in, with_labels
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import ClipSource, take_split
from meshwright.data.clips.opening import labelled_clips, open_clip_sources, paired_clips
from meshwright.data.clips.views import View, Viewer
from meshwright.data.images.checking import each_of
from meshwright.data.order import shuffled
from meshwright.errors import Unreadable
from meshwright.io.account import Account
from meshwright.io.terminal import warn
from meshwright.parallel.feed import HostBatch
from meshwright.tasks.contrastive.task import ClipTask
from meshwright.training.batches import ShuffledBatches, hold_out, published_validation


def _implied_task(catalogue: Catalogue, config: ContrastiveConfig) -> str:
    labels = {each.label for each in catalogue.entries} - {None}
    if config.model.path and len(labels) > 1 and (config.model.freeze_backbone or not catalogue.has_text):
        return "action" if catalogue.has_pictures else "sound"
    return "pretrain"


class ClipDataset:
    def __init__(self, config: ContrastiveConfig, form: ClipFormat, task: str | None) -> None:
        data = config.data
        self._config = config
        self._form = form
        self.sources = open_clip_sources(data.path, data)
        self.validation_sources = open_clip_sources(data.validation_path, data)
        self._subtitles: list[Path] = []
        catalogue = self._catalogue(self.sources, "train", "unsplit")
        self.task = task or _implied_task(catalogue, config)
        self.notes = catalogue.notes
        self.training = self._clips(catalogue)
        self.fingerprint = catalogue.fingerprint(self.training)
        self.classes = list[str]()
        self.multi_label = False
        if self.task != "pretrain":
            listed = with_labels(self.training)
            account = Account()
            self.multi_label = data.reading > 1 and is_multi_label(listed, data.multi_label, (), account)
            self.classes, clashes = classes_of(labels_in(listed, self.multi_label), catalogue.name)
            self.notes += clashes + account.notes(catalogue.name)
        self.held_out, self.held_out_from = self._hold_out(catalogue.name)
        for source in (*self.sources, *self.validation_sources):
            self.notes += source.notes(self._subtitles)
        self.training, self.labels = self._labelled(self.training, catalogue.name)
        self.held_out, self.held_out_labels = self._labelled(self.held_out, self.held_out_from)

    def _labelled(self, clips: list[Clip], name: str) -> tuple[list[Clip], np.ndarray]:
        if not self.classes:
            return clips, np.zeros(len(clips))
        rows, labels = encoded_labels(with_labels(clips), self.classes, self.multi_label, name)
        return [clips[row] for row in rows], labels

    def _catalogue(self, sources: Sequence[ClipSource], *splits: str) -> Catalogue:
        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self._config.data.subtitles)
        self._subtitles += catalogue.subtitle_files
        return catalogue

    def _clips(self, catalogue: Catalogue) -> list[Clip]:
        if self.task == "pretrain":
            return paired_clips(catalogue, self._form.seconds, self._config.data.narrations)
        return labelled_clips(catalogue, self.task)

    def _hold_out(self, name: str) -> tuple[list[Clip], str]:
        """Whole files are held out, as neighbouring clips are much alike."""
        apart, splits = published_validation(
            self.sources, self.validation_sources, lambda source, split: source.first_of(split)
        )
        if apart:
            catalogue = self._catalogue(apart, *splits)
            clips = self._clips(catalogue)
            self.notes += catalogue.notes
            return clips, catalogue.name
        files = list(dict.fromkeys(each.file for each in self.training))
        _, indices = hold_out(len(files), self._config.data.validation_fraction, self.notes)
        held = {files[index] for index in indices}
        clips = [clip for clip in self.training if clip.file in held]
        self.training = [clip for clip in self.training if clip.file not in held]
        return clips, name


class ClipBatches(ShuffledBatches):
    """A clip that turns out to be damaged is named once, counted each time, and left blank."""

    def __init__(self, data: ClipDataset, task: ClipTask) -> None:
        super().__init__(len(data.training), len(data.held_out), data.fingerprint, task.config.seed)
        self.data = data
        self._task = task
        form = task.blueprint.clip
        towers = "video" in task.tokens, "audio" in task.tokens
        self._augmenting = Viewer(
            form, *towers, task.config.augment.crop_min, data.training, bool(task.config.data.cache)
        )
        self._plain = Viewer(form, *towers)
        self._damaged: set[str] = set()

    def training(self, positions: np.ndarray) -> HostBatch:
        """Each position has its own random numbers, whichever host holds it."""
        task = self._task
        settings = task.config.augment
        jitter = settings.brightness, settings.saturation, settings.hue, settings.contrast
        indices = self.indices(positions)
        batch = task.blank(len(positions))
        batch["labels"][:] = self.data.labels[indices]

        def fill(row: int) -> None:
            clip = self.data.training[indices[row]]
            random = np.random.default_rng([self._seed, positions[row]])
            batch["seeds"][row] = random.integers(2**32, size=2)
            batch["colours"][row] = random.uniform(-1, 1, 4) * jitter
            for modality, count in task.kept.items():
                batch[f"kept_{modality}"][row] = np.sort(random.permutation(task.tokens[modality])[:count])
            self._fill(batch, row, clip, lambda: self._augmenting.augmented(clip, settings, random))

        each_of(fill, range(len(positions)), encoded=not self._augmenting.holds_all)
        return batch

    def validation(self, positions: np.ndarray) -> HostBatch:
        # Neighbours in a recording share narrations, and would make the loss look worse than training's.
        indices = shuffled(positions, len(self.data.held_out), "validation")
        batch = self._task.blank(len(positions))
        batch["labels"][:] = self.data.held_out_labels[indices]

        def fill(row: int) -> None:
            clip = self.data.held_out[indices[row]]
            self._fill(batch, row, clip, lambda: self._plain.plain(clip))

        each_of(fill, range(len(positions)), encoded=True)
        return batch

    def _fill(self, batch: HostBatch, row: int, clip: Clip, look: Callable[[], View]) -> None:
        try:
            view = look()
        except Unreadable as error:
            batch["unreadable"][row] = 1
            if str(clip.file) not in self._damaged:
                self._damaged.add(str(clip.file))
                warn(f"{clip.name} is left out: {error.reason}. Damaged files so far: {len(self._damaged):,}.")
            return
        batch["mask"][row] = 1
        if view.frames is not None:
            batch["video"][row] = view.frames
        if view.sound is not None:
            batch["audio"][row] = view.sound
            batch["has_audio"][row] = 1
        if clip.texts and "text" in batch:
            batch["text"][row, : len(clip.texts)] = self._task.model.tokens(clip.texts)

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        data = self.data

        def text(index: int) -> str:
            return (
                label_text(data.labels[index], data.classes) if data.classes else " | ".join(data.training[index].texts)
            )

        return [(data.training[index].name, text(index)) for index in self.indices(positions)]
