"""What a VATT run's report shows: training clips, and how it does on the held-out ones."""

import jax.numpy as jnp
import numpy as np

from meshwright.models.media.clips import contact_sheet
from meshwright.models.media.judging import Judgement
from meshwright.models.vatt.model import pixels_of
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.contrastive.batches import ClipBatches
from meshwright.tasks.contrastive.task import ClipTask
from meshwright.training.figures import Figure, Gallery, gallery
from meshwright.training.media_figures import judged_figures, retrieval_figures

_NUM_SHOWN = 8


def report_figures(
    task: ClipTask, batches: ClipBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    data = batches.data
    if not trained:
        return [_training_clips(batches)] if "video" in task.tokens else []
    if not data.held_out:
        return []
    encoder = task.model.encoder(execution, task.config.data, fill(task.blueprint, weights))
    if data.classes:
        return judged_figures(encoder, Judgement.of(encoder, data.held_out, data.held_out_labels, data.classes))
    return retrieval_figures(encoder, data.held_out, [next(iter(clip.texts), None) for clip in data.held_out], True)


def _training_clips(batches: ClipBatches) -> Gallery:
    positions = np.arange(_NUM_SHOWN)
    batch = batches.training(positions)
    pixels = np.asarray(pixels_of(jnp.asarray(batch["video"]), jnp.asarray(batch["colours"])))
    sheets = [contact_sheet(np.round((clip + 1) * 127.5).astype(np.uint8)) for clip in pixels]
    captions = [label.partition(" | ")[0][:100] for _, label in batches.listing(positions)]
    return gallery("The first training clips, augmented", sheets, captions)
