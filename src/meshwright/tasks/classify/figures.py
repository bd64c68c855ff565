"""What a classifier's report shows: a training batch, and how it does on the held-out images."""

import numpy as np

from meshwright.models.media.judging import Judgement
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.classify.batches import ImageBatches
from meshwright.tasks.classify.task import Classification
from meshwright.training.figures import Figure, gallery
from meshwright.training.media_figures import judged_figures

_NUM_SHOWN = 16


def report_figures(
    task: Classification, batches: ImageBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    data = batches.data
    if not trained:
        batch = batches.training(np.arange(_NUM_SHOWN))
        return [gallery("The first training images, augmented", batch["pixels"], batches.labels_text(batch))]
    if not data.held_out.images:
        return []
    encoder = task.model.encoder(execution, task.config.data, fill(task.blueprint, weights))
    return judged_figures(encoder, Judgement.of(encoder, *data.held_out, data.classes))
