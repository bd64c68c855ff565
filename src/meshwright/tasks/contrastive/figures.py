"""What a VATT run's report shows: training clips, how well it retrieves, and what it finds for some sentences."""

import contextlib
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from meshwright.config.contrastive import ClipFormat
from meshwright.data.clips.views import Viewer
from meshwright.errors import Unreadable
from meshwright.io.terminal import counted, say
from meshwright.models.vatt.encoding import encode_clips
from meshwright.models.vatt.model import pixels_of
from meshwright.models.vatt.retrieval import Retrieval
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.contrastive.batches import ClipBatches
from meshwright.tasks.contrastive.task import ClipTask
from meshwright.training.figures import Figure, Gallery, Table, confusion, gallery

_NUM_SHOWN = 8
_NUM_SEARCHES = 4
_FRAME_SIDE = 64
_MOST_RETRIEVED = 1000  # `eval` has no limit.


def report_figures(
    task: ClipTask, batches: ClipBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    data = batches.data
    if not trained:
        return [_training_clips(batches)] if "video" in task.tokens else []
    if not data.held_out:
        return []
    model = fill(task.blueprint, weights)
    views = task.config.data.views
    if data.classes:
        values, damaged = encode_clips(model, data.held_out, views, execution)
        return [confusion(data.held_out_labels[~damaged], values["logits"].argmax(1)[~damaged], data.classes)]
    clips = data.held_out[:: -(-len(data.held_out) // _MOST_RETRIEVED)]
    retrieval = Retrieval(model, task.model.description.words, clips, views, execution)
    return [_recalls(retrieval), *_searches(retrieval, model.clip)]


def _contact_sheet(frames: np.ndarray) -> np.ndarray:
    """Four of the frames, in two rows, with white lines between."""
    chosen = frames[(2 * np.arange(4) + 1) * len(frames) // 8]
    four = np.pad(chosen, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in (four[:2], four[2:])])[:-1, :-1]


def _training_clips(batches: ClipBatches) -> Gallery:
    positions = np.arange(_NUM_SHOWN)
    batch = batches.training(positions)
    pixels = np.asarray(pixels_of(jnp.asarray(batch["video"]), jnp.asarray(batch["colours"])))
    sheets = [_contact_sheet(np.round((clip + 1) * 127.5).astype(np.uint8)) for clip in pixels]
    captions = [label.partition(" | ")[0][:100] for _, label in batches.listing(positions)]
    return gallery("The first training clips, augmented", sheets, captions)


def _recalls(retrieval: Retrieval) -> Table:
    rows = [["", "Recall at 1", "at 5", "at 10", "Median rank"]]
    for direction, scores in retrieval.scores().items():
        name = direction.replace("_", " ")
        recalls = [f"{scores[f'recall_at_{count}']:.1%}" for count in (1, 5, 10)]
        rows.append([name.capitalize(), *recalls, f"{scores['median_rank']:g}"])
        say("Held out", f"{name}: {recalls[0]} recall at 1 among {counted(len(retrieval.gallery), 'clip')}")
    return Table(f"Retrieval among {len(retrieval.gallery):,} held-out clips", rows)


def _searches(retrieval: Retrieval, form: ClipFormat) -> Iterator[Gallery]:
    viewer = Viewer(form.model_copy(update={"image_size": _FRAME_SIDE}), True, False)
    for query in np.sort(np.random.default_rng(0).permutation(len(retrieval.sentences))[:_NUM_SEARCHES]):
        scores = retrieval.values["video_for_text"] @ retrieval.text[query]
        sheets = []
        captions = []
        for index in np.argsort(-scores, kind="stable")[:_NUM_SHOWN]:
            clip = retrieval.gallery[index]
            with contextlib.suppress(Unreadable):
                frames = viewer.plain(clip).frames
                assert frames is not None
                sheets.append(_contact_sheet(frames))
                mark = "✓ " if index == retrieval.owners[query] else ""
                captions.append(f"{mark}{scores[index]:.2f}\n{clip.name.rpartition('/')[2]}")
        yield gallery(f"Found for “{retrieval.sentences[query][:200]}”", sheets, captions)
