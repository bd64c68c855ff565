"""What `meshwright.embed` gives, its file, and searching it."""

import dataclasses
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.errors import InputError, first_line
from meshwright.io.files import replacing

FORMAT_VERSION = 1


def _none() -> np.ndarray:
    return np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class Match:
    """`score` is a cosine similarity. A clip has its start and its end, in seconds."""

    file: str
    start: float | None
    end: float | None
    score: float


@dataclass(frozen=True)
class Embeddings:
    """Unit vectors, a row for each image, clip or sentence. An array that the model does not give has no rows.

    `images` or `video_for_text` shares a space with `text`, so `text @ images.T` scores every sentence against every
    image. A clip is a stretch of a file, in seconds. VATT's `video_for_audio` shares a space with its `audio`, and a
    row of zeros stands for video or sound that a clip lacks.
    """

    files: list[str]
    starts: np.ndarray
    ends: np.ndarray
    video_for_audio: np.ndarray
    video_for_text: np.ndarray
    audio: np.ndarray
    sentences: list[str]
    text: np.ndarray
    unreadable: dict[str, str]  # Why, by name.
    images: np.ndarray = field(default_factory=_none)
    _witness: np.ndarray = field(default_factory=_none, repr=False)  # A fixed sentence's vector, to know the model by.

    def save(self, path: str | Path) -> None:
        """As an .npz file, which `search` and `predict --text` take."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez(file, format_version=FORMAT_VERSION, **arrays_of(self), witness=self._witness)


def build_embeddings(files: Sequence[str], arrays: dict[str, Any], unreadable: dict[str, str]) -> Embeddings:
    """Any array that is not given has no rows."""
    empty: dict[str, Any] = {each.name: _none() for each in dataclasses.fields(Embeddings)}
    empty.update(starts=np.zeros(0), ends=np.zeros(0), sentences=[])
    empty.update(arrays, files=list(files), unreadable=unreadable)
    return Embeddings(**empty)


def arrays_of(embeddings: Embeddings) -> dict[str, Any]:
    names = (each.name for each in dataclasses.fields(embeddings) if each.name not in ("unreadable", "_witness"))
    return {name: getattr(embeddings, name) for name in names}


def is_saved(path: str | Path) -> bool:
    return str(path).lower().endswith(".npz")


def read_embeddings(path: Path) -> Embeddings:
    fix = "Write it with: meshwright predict MODEL DATA --out FILE.npz"
    known = {each.name for each in dataclasses.fields(Embeddings)}
    try:
        with np.load(path, allow_pickle=False) as stored:
            version = int(stored["format_version"])
            if version > FORMAT_VERSION:
                raise InputError(f"{path} is of the format version {version}.", "Upgrade Meshwright.")
            files = stored["files"].tolist()
            arrays = {name: stored[name] for name in stored if name in known - {"files"}}
            arrays.update(sentences=arrays["sentences"].tolist(), _witness=stored.get("witness", _none()))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} holds no saved embeddings ({first_line(error)}).", fix) from error
    embeddings = build_embeddings(files, arrays, {})
    if searched(embeddings).ndim != 2 or len(searched(embeddings)) != len(files):
        raise InputError(f"{path} does not have a vector for each of its {len(files):,} files.", fix)
    return embeddings


def searched(embeddings: Embeddings) -> np.ndarray:
    return embeddings.images if embeddings.images.size else embeddings.video_for_text


def best_matches(embeddings: Embeddings, query: np.ndarray, top: int) -> list[tuple[int, Match]]:
    """With their rows. What has no picture matches nothing."""
    vectors = searched(embeddings)
    scores = vectors @ query
    is_clip = len(embeddings.starts) > 0
    found: list[tuple[int, Match]] = []
    for row in np.argsort(-scores, kind="stable").tolist():
        if len(found) == top:
            break
        if vectors[row].any():
            start, end = (float(embeddings.starts[row]), float(embeddings.ends[row])) if is_clip else (None, None)
            found.append((row, Match(embeddings.files[row], start, end, float(scores[row]))))
    return found
