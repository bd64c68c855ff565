"""What a VATT run's report shows: training clips, how well it retrieves, and what it finds for some sentences."""

import contextlib
from collections.abc import Sequence

import numpy as np

from meshwright.config.contrastive import ClipFormat
from meshwright.data.clips.views import Viewer
from meshwright.errors import Unreadable
from meshwright.models.vatt.retrieval import Retrieval
from meshwright.tasks.classify.figures import png
from meshwright.tasks.contrastive.task import pixels_of
from meshwright.training.task import Exhibit, Gallery, HostBatch, Table

NUM_SHOWN, _NUM_SEARCHES, _SIDE = 8, 4, 64


def _sheet(frames: np.ndarray) -> str:
    """Four of the frames, in two rows."""
    four = np.pad(
        frames[(2 * np.arange(4) + 1) * len(frames) // 8], ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=255
    )
    return png(np.vstack([np.hstack(list(row)) for row in (four[:2], four[2:])])[:-1, :-1])


def training_batch(batch: HostBatch, captions: Sequence[str]) -> Gallery:
    pixels = np.asarray(pixels_of(batch["video"], batch["colours"]))  # type: ignore[arg-type]
    frames = [np.round((each + 1) * 127.5).astype(np.uint8) for each in pixels]
    return Gallery("The first training clips, augmented", list(zip(map(_sheet, frames), captions, strict=True)))


def retrieved(retrieval: Retrieval, form: ClipFormat) -> list[Exhibit]:
    rows = []
    for name, each in retrieval.scores().items():
        recalls = [f"{each[f'recall_at_{count}']:.1%}" for count in (1, 5, 10)]
        rows.append([name.replace("_", " ").capitalize(), *recalls, f"{each['median_rank']:g}"])
    header = ["", "Recall at 1", "at 5", "at 10", "Median rank"]
    shown: list[Exhibit] = [Table(f"Retrieval among {len(retrieval.gallery):,} held-out clips", [header, *rows])]
    viewer, count = Viewer(form.model_copy(update={"image_size": _SIDE}), True, False), len(retrieval.sentences)
    for query in np.sort(np.random.default_rng(0).permutation(count)[:_NUM_SEARCHES]):
        scores, pictures = retrieval.values["video_for_text"] @ retrieval.text[query], []
        for row in np.argsort(-scores, kind="stable")[:NUM_SHOWN]:
            clip, mark = retrieval.gallery[row], "✓ " * int(row == retrieval.owners[query])
            with contextlib.suppress(Unreadable):
                frames = viewer.plain(clip).frames
                assert frames is not None
                pictures.append((_sheet(frames), f"{mark}{scores[row]:.2f}\n{clip.name.rpartition('/')[2]}"))
        shown.append(Gallery(f"Found for “{retrieval.sentences[query][:200]}”", pictures))
    return shown
