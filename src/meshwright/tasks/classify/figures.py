"""What a classifier's report shows: a training batch, which classes it confuses, and its worst mistakes."""

from collections.abc import Mapping

import numpy as np

from meshwright.config.classify import Preprocessing
from meshwright.data.images.augment import centre_crops
from meshwright.models.coatnet.scoring import score
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.classify.batches import ImageBatches, ImageDataset
from meshwright.tasks.classify.task import Classification
from meshwright.training.figures import Figure, Gallery, confusion, gallery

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
    scores = score(fill(task.blueprint, weights), task.preprocessing, data.held_out, execution, 1)
    matrix = confusion(data.held_out.labels, scores["guesses"][:, 0], data.classes)
    worst = _worst_mistakes(data, scores, task.preprocessing)
    return [matrix, worst] if worst.pictures else [matrix]


def _worst_mistakes(data: ImageDataset, scores: Mapping[str, np.ndarray], preprocessing: Preprocessing) -> Gallery:
    indices = np.argsort(-scores["loss"], kind="stable")
    indices = indices[scores["top1"][indices] == 0][:_NUM_SHOWN]
    worst = data.held_out.subset(indices)
    captions = [
        f"{data.classes[label]}, taken for {data.classes[scores['guesses'][index, 0]]} "
        f"({scores['probabilities'][index, 0]:.0%})\n{image.name.rpartition('/')[2]}"
        for index, image, label in zip(indices, worst.images, worst.labels, strict=True)
    ]
    return gallery("The worst mistakes", centre_crops(worst.images, preprocessing), captions)
