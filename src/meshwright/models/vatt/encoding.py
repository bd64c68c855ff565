"""Runs a trained VATT over clips."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from meshwright.config.contrastive import ClipData
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.opening import paired_clips
from meshwright.data.clips.views import View, Viewer, evenly, levelled
from meshwright.errors import Unreadable
from meshwright.kernels.tuning import TUNING
from meshwright.models.media.clips import ClipEncoder, Footage, sentence_pairs
from meshwright.models.media.encoder import DAMAGED, Examples
from meshwright.models.vatt.family import VattModel
from meshwright.models.vatt.model import Modality, Vatt, pixels_of, token_grid
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


class VattEncoder(ClipEncoder):
    """A clip's outputs are the mean over up to `data.views` evenly spaced windows."""

    def __init__(self, model: VattModel, execution: Execution, data: ClipData, network: Any) -> None:
        super().__init__(model, execution, data, network)
        self._form = model.description.clip
        self._config = model.description.architecture
        self._towers: list[Modality] = model.clip_towers
        self._viewer = Viewer(self._form, "video" in self._towers, "audio" in self._towers)

    @property
    def seconds(self) -> float:
        return self._form.seconds

    @property
    def num_frames(self) -> int:
        return self._form.frames

    @property
    def takes(self) -> tuple[str, ...]:
        return tuple("pictures" if each == "video" else "sound" for each in self._towers)

    @property
    def reading(self) -> Hashable:
        return self.data.views

    def find_pairs(self, paths: Sequence[str]) -> Examples:
        catalogue = self.catalogue(paths, "test", "validation", "all", with_subtitles=True)
        return sentence_pairs(catalogue, paired_clips(catalogue, self.seconds, 1))

    def views(self, item: Clip | Footage) -> list[Any]:
        places = evenly(item, self.seconds, self.data.views) if isinstance(item, Clip) else [0.5]
        return [(item, place) for place in places]

    def look(self, view: tuple[Clip | Footage, float]) -> HostBatch:
        item, place = view
        try:
            seen = self._viewer.plain(item, place) if isinstance(item, Clip) else self._of_footage(item)
        except Unreadable as error:
            raise Unreadable(item.name, DAMAGED) from error
        batch = self.blank()
        for modality, values in zip(("video", "audio"), seen, strict=True):
            if modality in self._towers and values is not None:
                batch.update({modality: values, f"has_{modality}": np.ones(1, np.float32)})
        return batch

    def _of_footage(self, footage: Footage) -> View:
        """Of sound that is too long, the middle."""
        if footage.sound is None:
            return View(self._viewer.cropped(footage.frames or []), None)
        count = self._form.samples
        sound = np.pad(footage.sound, (max(0, count - len(footage.sound)) + 1) // 2)
        return View(None, levelled(sound[(len(sound) - count) // 2 :][:count]))

    def blank(self) -> HostBatch:
        form = self._form
        blanks: HostBatch = {
            "video": np.zeros((form.frames, form.image_size, form.image_size, 3), np.uint8),
            "audio": np.zeros(form.samples, np.float32),
        }
        flags = {f"has_{each}": np.zeros(1, np.float32) for each in self._towers}
        return {each: blanks[each] for each in self._towers} | flags

    def forward(self, network: Vatt, batch: Arrays) -> Arrays:
        outputs = {}
        for modality in self._towers:
            x = pixels_of(batch[modality]) if modality == "video" else batch[modality]
            for name, values in network.outputs(modality, x, self.execution).items():
                outputs[name] = values if name == "logits" else values * batch[f"has_{modality}"]
        return outputs

    @property
    def views_per_device(self) -> int:
        num_tokens = math.prod(token_grid(self._towers[0], self._config, self._form))
        return TUNING[self.execution.platform].tokens_per_device // num_tokens
