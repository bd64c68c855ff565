"""The batches that a run's pairs make."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from meshwright.config.classify import Augment
from meshwright.data.images.augment import augmented
from meshwright.data.images.checking import each_of
from meshwright.data.images.stored_image import centred, decode, model_input
from meshwright.data.order import shuffled
from meshwright.errors import Unreadable
from meshwright.io.terminal import warn
from meshwright.models.media.labelling import label_sentence
from meshwright.parallel.feed import HostBatch
from meshwright.tasks.pairs.datasets import PairDataset, Pairs
from meshwright.tasks.pairs.task import PairMatching
from meshwright.training.batches import ShuffledBatches


def _numbered(values: list[str]) -> np.ndarray:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in values], np.int32)


class PairBatches(ShuffledBatches):
    """A clip that turns out to be damaged is named once, and left blank."""

    def __init__(self, data: PairDataset, task: PairMatching) -> None:
        super().__init__(len(data.training.items), len(data.held_out.items), data.fingerprint, task.config.seed)
        self.data = data
        self._task = task
        self._preprocessing = task.model.preprocessing
        self._video = task.model.architecture.video
        self._augment = Augment(**task.config.augment.model_dump())
        self._numbers = [
            (_numbered([item.name for item in pairs.items]), _numbered(pairs.texts))
            for pairs in (data.training, data.held_out)
        ]
        self._damaged: set[str] = set()

    def training(self, positions: np.ndarray) -> HostBatch:
        """Each position has its own random numbers, whichever host holds it. A clip's frames share theirs."""

        def look(row: int, item: Any) -> HostBatch:
            def change(image: Image.Image) -> np.ndarray:
                random = np.random.default_rng([self._seed, positions[row]])
                return augmented(image, self._preprocessing, self._augment, random)

            return {"pixels": np.stack(list(map(change, self._frames(item)))) if self._video else change(decode(item))}

        return self._batch(self.data.training, self._numbers[0], self.indices(positions), look)

    def validation(self, positions: np.ndarray) -> HostBatch:
        def look(_: int, item: Any) -> HostBatch:
            if not self._video:
                return model_input(decode(item), self._preprocessing)
            return {"pixels": np.stack([np.asarray(centred(each, self._preprocessing)) for each in self._frames(item)])}

        # Neighbours are often alike, and would make the loss look unlike training's.
        indices = shuffled(positions, len(self.data.held_out.items), "validation")
        return self._batch(self.data.held_out, self._numbers[1], indices, look)

    def _frames(self, clip: Any) -> list[Image.Image]:
        from meshwright.data.clips.spread import cached_spread_frames  # Only clips need the video extra.

        assert self._video is not None
        return cached_spread_frames(clip, self._video.frames, self._preprocessing.short_side * 8 // 7)

    def _batch(
        self,
        pairs: Pairs,
        numbers: tuple[np.ndarray, np.ndarray],
        indices: np.ndarray,
        look: Callable[[int, Any], HostBatch],
    ) -> HostBatch:
        batch = self._task.blank(len(indices))
        texts = [pairs.texts[index] for index in indices]
        batch["tokens"] = self._task.model.tokens(
            [label_sentence(each) for each in texts] if self.data.classes else texts
        )
        batch["items"], batch["texts"] = (each[indices] for each in numbers)

        def fill(row: int) -> None:
            item = pairs.items[indices[row]]
            try:
                for name, values in look(row, item).items():
                    batch[name][row] = values
                batch["mask"][row] = 1
            except Unreadable as error:
                if item.name not in self._damaged:
                    self._damaged.add(item.name)
                    warn(f"{item.name} is left out: {error.reason}. Damaged so far: {len(self._damaged):,}.")

        each_of(fill, range(len(indices)), encoded=True)
        return batch

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        items, texts = self.data.training
        return [(items[index].name, texts[index]) for index in self.indices(positions)]
