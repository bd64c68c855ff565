"""Runs a trained VATT over clips and sentences."""

import functools
from collections.abc import Sequence

import numpy as np

from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.views import View, Viewer, evenly
from meshwright.data.clips.words import Vocabulary
from meshwright.data.images.checking import each_of
from meshwright.errors import Unreadable
from meshwright.kernels.tuning import TUNING
from meshwright.models.batched import apply, require_finite
from meshwright.models.vatt.model import Vatt, pixels_of, token_grid
from meshwright.nn.losses import unit
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


def _of_windows(model: Vatt, batch: Arrays, execution: Execution) -> Arrays:
    features = {
        each: model.encode(each, pixels_of(batch[each]) if each == "video" else batch[each], execution)
        for each in ("video", "audio")
        if each in model.towers
    }
    if model.spaces is None:
        assert model.head is not None
        values = {"logits": model.head(next(iter(features.values())), execution)[:, 0]}
    else:
        wide, narrow, _ = model.spaces.video(features["video"], None, execution)
        values = {
            "video_for_audio": wide[:, 0] * batch["has_video"],
            "video_for_text": narrow[:, 0] * batch["has_video"],
            "audio": model.spaces.audio(features["audio"], execution)[:, 0] * batch["has_audio"],
        }
    return values | {"damaged": batch["damaged"]}


def encode_clips(
    model: Vatt, clips: Sequence[Clip], num_views: int, execution: Execution
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each clip's mean over up to `num_views` evenly spaced windows, and whether it is damaged.

    The means are `logits`, or the unit vectors `video_for_audio`, `video_for_text` and `audio`. A row of zeros stands
    for what a clip lacks.
    """
    form = model.clip
    viewer = Viewer(model.clip, "video" in model.towers, "audio" in model.towers)
    windows = [(row, place) for row, clip in enumerate(clips) for place in evenly(clip, form.seconds, num_views)]
    blanks: HostBatch = {
        "video": np.zeros((form.frames, form.image_size, form.image_size, 3), np.uint8),
        "audio": np.zeros(form.samples, np.float32),
    }

    def look(index: int) -> View | None:
        try:
            return viewer.plain(clips[windows[index][0]], windows[index][1])
        except Unreadable:
            return None

    def read(indices: np.ndarray) -> HostBatch:
        views = each_of(look, indices.tolist(), encoded=True)
        batch = {"damaged": np.array([each is None for each in views], np.float32)}
        for modality, found in zip(blanks, zip(*(each or (None, None) for each in views), strict=True), strict=True):
            if modality in model.towers:
                batch[modality] = np.stack([blanks[modality] if each is None else each for each in found])
                batch[f"has_{modality}"] = np.array([[each is not None] for each in found], np.float32)
        return batch

    tokens = int(np.prod(token_grid("video" if "video" in model.towers else "audio", model.config, form)))
    run = functools.partial(_of_windows, execution=execution)
    most = TUNING[execution.platform].tokens_per_device // tokens
    found = apply(run, model, read, len(windows), most, execution, "window")
    _, starts, counts = np.unique([row for row, _ in windows], return_index=True, return_counts=True)
    sums = {name: np.add.reduceat(each, starts) for name, each in found.items()}
    damaged = sums.pop("damaged") > 0
    require_finite(*sums.values())
    lengths = {
        name: counts.astype(np.float32) if name == "logits" else np.maximum(np.linalg.norm(each, axis=1), 1e-12)
        for name, each in sums.items()
    }
    return {name: each * ~damaged[:, None] / lengths[name][:, None] for name, each in sums.items()}, damaged


def encode_sentences(model: Vatt, words: Sequence[str], sentences: Sequence[str], execution: Execution) -> np.ndarray:
    if not sentences:
        return np.zeros((0, model.config.video_text_width), np.float32)
    vocabulary = Vocabulary(words, model.clip.words)

    def run(model: Vatt, batch: Arrays) -> Arrays:
        assert model.spaces is not None
        return {"text": unit(model.spaces.text(model.encode("text", batch["text"], execution), execution)[:, 0])}

    def read(rows: np.ndarray) -> HostBatch:
        return {"text": np.stack([vocabulary.encode(sentences[each]) for each in rows])}

    most = TUNING[execution.platform].tokens_per_device // model.clip.words
    found = apply(run, model, read, len(sentences), most, execution, "sentence")["text"]
    require_finite(found)
    return found
