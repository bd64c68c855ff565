"""Runs X-CLIP over clips."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meshwright.config.pairs import PairData
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.spread import spread_frames
from meshwright.data.images.stored_image import centred
from meshwright.kernels.tuning import TUNING
from meshwright.models.media.clips import ClipEncoder, Footage, sentence_pairs
from meshwright.models.media.encoder import Examples, Values, unit_rows
from meshwright.models.media.family import network_inputs
from meshwright.models.vit.family import DualEncoderModel
from meshwright.models.vit.model import Vit
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution

_LABELS_AT_ONCE = 16
_ANYTHING = ("a video", "a person", "an animal", "an object", "a place", "food", "a vehicle", "a sport")


class XClipEncoder(ClipEncoder):
    model: DualEncoderModel

    def __init__(self, model: DualEncoderModel, execution: Execution, data: PairData, network: Any) -> None:
        super().__init__(model, execution, data.as_clips(), network)
        self._seconds = data.clip_seconds
        self._always_cuts = "clip_seconds" in data.model_fields_set
        self._match = jax.jit(
            functools.partial(Vit.match, execution=self.execution), out_shardings=execution.sharding()
        )

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def num_frames(self) -> int:
        assert self.model.architecture.video is not None
        return self.model.architecture.video.frames

    def find(self, paths: Sequence[str], cut: bool) -> Examples:
        return super().find(paths, cut or self._always_cuts)

    def find_pairs(self, paths: Sequence[str]) -> Examples | None:
        catalogue = self.catalogue(paths, "test", "validation", "all", with_subtitles=True)
        return sentence_pairs(catalogue, catalogue.cut(self.seconds, 1, "pictures")) if catalogue.has_text else None

    def look(self, view: Clip | Footage) -> HostBatch:
        frames = spread_frames(view, self.num_frames) if isinstance(view, Clip) else view.frames or []
        return {"pixels": np.stack([np.asarray(centred(each, self.model.preprocessing)) for each in frames])}

    def blank(self) -> HostBatch:
        return self.model.blank_inputs(self.num_frames)

    def forward(self, network: Vit, batch: Arrays) -> Arrays:
        return network.outputs(network_inputs(batch, self.model.preprocessing), self.execution)

    @property
    def views_per_device(self) -> int:
        return self.network.images_at_once(TUNING[self.execution.platform])

    @functools.cached_property
    def _usual_text(self) -> np.ndarray:
        return self.text_vectors(_ANYTHING).mean(0)

    def queries(self, sentences: Sequence[str]) -> np.ndarray:
        """X-CLIP learnt to compare labels for one clip, so some clips score high with every sentence.

        Taking away what all sentences share makes the scores of different clips comparable.
        """
        return unit_rows(self.text_vectors(sentences) - self._usual_text)

    def match(self, values: Values, texts: np.ndarray) -> np.ndarray:
        """Each clip changes the labels' vectors. They go in groups of one size, so that one program serves all."""
        groups = np.resize(texts, (-(-len(texts) // _LABELS_AT_ONCE), _LABELS_AT_ONCE, texts.shape[1]))
        logits = np.zeros((len(values["context"]), len(texts)), np.float32)
        with self.execution.precision():
            for row, own in enumerate(logits):
                clip = {name: each[row : row + 1] for name, each in values.items()}
                padded = np.concatenate([np.asarray(self._match(self.network, clip, each))[0] for each in groups])
                own[:] = padded[: len(texts)]
        return logits
