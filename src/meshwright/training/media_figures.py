"""What the report of an image or clip model shows of its held-out examples."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshwright.errors import Unreadable
from meshwright.io.terminal import counted, say
from meshwright.models.media.encoder import Examples, MediaEncoder
from meshwright.models.media.judging import Judgement
from meshwright.models.media.retrieval import Retrieval
from meshwright.training.figures import THUMBNAIL_SIDE, Figure, Gallery, Table, confusion, gallery

_MOST_ROWS = 100
_MOST_RETRIEVED = 1000  # `eval` has no limit.
_NUM_SEARCHES = 4
_NUM_FOUND = 8


def _gallery(title: str, encoder: MediaEncoder, shown: Sequence[tuple[Any, str]]) -> Gallery:
    pictures = []
    for item, caption in shown:
        with contextlib.suppress(Unreadable):
            pictures.append((encoder.thumbnail(item, THUMBNAIL_SIDE), caption))
    return gallery(title, [pixels for pixels, _ in pictures], [caption for _, caption in pictures])


def judged_figures(encoder: MediaEncoder, judgement: Judgement) -> list[Figure]:
    """Each class's figures, which classes are confused, and the worst mistakes."""
    figures: list[Figure] = [_by_class(judgement)]
    if not judgement.multi_label:
        figures.append(confusion(judgement.labels, judgement.guesses, judgement.classes))
    worst = []
    for row in judgement.worst_rows():
        mistake = judgement.mistake(row)
        sureness = "" if mistake["probability"] is None else f" ({mistake['probability']:.0%})"
        worst.append(
            (judgement.items[row], f"{mistake['label']}, taken for {mistake['guess']}{sureness}\n{mistake['file']}")
        )
    return [*figures, _gallery("The worst mistakes", encoder, worst)] if worst else figures


def _by_class(judgement: Judgement) -> Table:
    classes = sorted(judgement.by_class().items(), key=lambda each: each[1]["f1"] or 0)
    ratios = {"precision": "Precision", "recall": "Recall", "f1": "F1"}
    ratios |= {"average_precision": "Average precision"} if judgement.multi_label else {}
    rows = [["", "Examples", *ratios.values()]]
    for name, figures in classes[:_MOST_ROWS]:
        shares = ["none" if figures[key] is None else f"{figures[key]:.1%}" for key in ratios]
        rows.append([name[:60], f"{figures['examples']:,}", *shares])
    which = (
        f"The {_MOST_ROWS} weakest of {len(classes):,} classes"
        if len(classes) > _MOST_ROWS
        else "Each class, weakest first"
    )
    return Table(which, rows)


def retrieval_figures(
    encoder: MediaEncoder, items: Sequence[Any], texts: Sequence[str | None], trained: bool
) -> list[Figure]:
    """The recalls, and after training what some sentences find."""
    step = -(-len(items) // _MOST_RETRIEVED)
    retrieval = Retrieval(encoder, Examples(list(items[::step]), "", [], {}, texts[::step]))
    medium = encoder.model.medium
    moment = "" if trained else ", before training"
    rows = [["", "Recall at 1", "at 5", "at 10", "Median rank"]]
    for direction, scores in retrieval.scores().items():
        name = direction.replace("_", " ")
        recalls = [f"{scores[f'recall_at_{count}']:.1%}" for count in (1, 5, 10)]
        rows.append([name.capitalize(), *recalls, f"{scores['median_rank']:g}"])
        say("Held out", f"{name}: {recalls[0]} recall at 1 among {counted(len(retrieval.gallery), medium)}{moment}")
    table = Table(f"Retrieval among {len(retrieval.gallery):,} held-out {medium}s{moment}", rows)
    return [table, *_searches(encoder, retrieval)] if trained else [table]


def _searches(encoder: MediaEncoder, retrieval: Retrieval) -> Iterator[Gallery]:
    for query in np.sort(np.random.default_rng(0).permutation(len(retrieval.sentences))[:_NUM_SEARCHES]):
        scores = retrieval.searched @ retrieval.text[query]
        shown = []
        for index in np.argsort(-scores, kind="stable")[:_NUM_FOUND]:
            item = retrieval.gallery[index]
            mark = "✓ " if index == retrieval.owners[query] else ""
            shown.append((item, f"{mark}{scores[index]:.2f}\n{item.name.rpartition('/')[2]}"))
        yield _gallery(f"Found for “{retrieval.sentences[query][:200]}”", encoder, shown)
