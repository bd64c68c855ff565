"""What a classifier's report shows: a training batch, which classes it confuses, and its worst mistakes."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from meshwright.config.classify import Preprocessing
from meshwright.data.images.labels import Labelled
from meshwright.models.coatnet.scoring import Scores
from meshwright.tasks.classify.batches import viewed
from meshwright.training.task import Confusion, Gallery, HostBatch

NUM_SHOWN = 16
_MOST_CLASSES, _LARGEST = 20, 128


def png(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def captions(batch: HostBatch, classes: Sequence[str]) -> list[str]:
    def caption(first: int, second: int, share: float) -> str:
        if first == second or share > 0.995:
            return classes[first]
        return f"{share:.0%} {classes[first]}, {1 - share:.0%} {classes[second]}"

    return [caption(*labels, share) for labels, share in zip(batch["labels"].tolist(), batch["shares"], strict=True)]  # type: ignore[call-arg]


def training_batch(batch: HostBatch, classes: Sequence[str]) -> Gallery:
    pictures = zip(map(png, batch["pixels"]), captions(batch, classes), strict=True)
    return Gallery("The first training pictures, augmented", list(pictures))


def confusion(labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> Confusion:
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    counts = [[int((guesses[labels == truth] == guess).sum()) for guess in shown] for truth in shown]
    among = f", among the {len(shown)} most confused classes" if len(shown) < len(classes) else ""
    return Confusion(f"Held-out guesses{among}", [classes[each] for each in shown], counts)


def worst_mistakes(examples: Labelled, scores: Scores, classes: Sequence[str], preprocessing: Preprocessing) -> Gallery:
    rows = np.argsort(-scores.loss, kind="stable")
    rows = rows[scores.top1[rows] == 0][:NUM_SHOWN]
    worst = examples.subset(rows)
    texts = [
        f"{classes[label]}, taken for {classes[scores.guesses[row, 0]]} ({scores.probabilities[row, 0]:.0%})\n"
        + picture.name.rpartition("/")[2]
        for row, picture, label in zip(rows, *worst, strict=True)
    ]
    return Gallery("The worst mistakes", list(zip(map(png, viewed(worst.pictures, preprocessing)), texts, strict=True)))
