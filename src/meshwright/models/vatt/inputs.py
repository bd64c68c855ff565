"""Turns a run's clips into batches."""

from collections.abc import Callable, Sequence

import numpy as np

from meshwright.config import ContrastiveConfig
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.views import View, Viewer
from meshwright.data.clips.words import Vocabulary
from meshwright.data.images.checking import each_of
from meshwright.data.order import shuffled
from meshwright.errors import Unreadable
from meshwright.io.terminal import warn
from meshwright.tasks.contrastive.batches import Dataset
from meshwright.tasks.contrastive.task import OnClips
from meshwright.training.task import HostBatch


class Batches:
    """A clip that turns out to be damaged is named once, counted each time, and left blank."""

    def __init__(self, data: Dataset, objective: OnClips, config: ContrastiveConfig, words: Sequence[str]) -> None:
        form, towers = objective.blueprint.clip, objective.tokens
        self._data, self._objective, self._config = data, objective, config
        self._vocabulary, self._damaged = Vocabulary(words, form.words), set[str]()
        self._training = Viewer(form, "video" in towers, "audio" in towers, config.augment.crop_min, data.training)
        self._plain = Viewer(form, "video" in towers, "audio" in towers)

    def training(self, positions: np.ndarray) -> HostBatch:
        """Each position has its own random numbers, whichever host holds it."""
        objective, settings, rows = self._objective, self._config.augment, self._data.rows_at(positions)
        batch, reach = (
            objective.blank(len(rows)),
            (settings.brightness, settings.saturation, settings.hue, settings.contrast),
        )
        batch["labels"][:] = self._data.labels[rows]

        def fill(index: int) -> None:
            clip, random = (
                self._data.training[rows[index]],
                np.random.default_rng([self._config.seed, positions[index]]),
            )
            batch["seeds"][index], batch["colours"][index] = (
                random.integers(2**32, size=2),
                random.uniform(-1, 1, 4) * reach,
            )
            for modality, count in objective.kept.items():
                batch[f"kept_{modality}"][index] = np.sort(random.permutation(objective.tokens[modality])[:count])
            self._fill(batch, index, clip, lambda: self._training.augmented(clip, settings, random))

        each_of(fill, range(len(rows)), encoded=not self._training.holds_all)
        return batch

    def validation(self, positions: np.ndarray) -> HostBatch:
        # Neighbours in a recording share narrations, and would make the loss look worse than training's.
        rows, batch = shuffled(positions, len(self._data.held_out), "validation"), self._objective.blank(len(positions))
        batch["labels"][:] = self._data.held_out_labels[rows]

        def fill(index: int) -> None:
            clip = self._data.held_out[rows[index]]
            self._fill(batch, index, clip, lambda: self._plain.plain(clip))

        each_of(fill, range(len(rows)), encoded=True)
        return batch

    def _fill(self, batch: HostBatch, index: int, clip: Clip, look: Callable[[], View]) -> None:
        try:
            view = look()
        except Unreadable as error:
            batch["unreadable"][index] = 1
            if str(clip.file) not in self._damaged:
                self._damaged.add(str(clip.file))
                warn(f"{clip.name} is left out: {error.reason}. Damaged files so far: {len(self._damaged):,}.")
            return
        batch["weights"][index] = 1
        if view.frames is not None:
            batch["video"][index] = view.frames
        if view.sound is not None:
            batch["audio"][index], batch["has_audio"][index] = view.sound, 1
        for place, text in enumerate(clip.texts if "text" in batch else ()):
            batch["text"][index, place] = self._vocabulary.encode(text)
