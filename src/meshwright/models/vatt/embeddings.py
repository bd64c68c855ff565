"""What `meshwright.embed` gives."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Embeddings:
    """Unit vectors, a row for each clip or sentence. A row of zeros stands for video or sound that a clip lacks.

    A clip is a stretch of a file, in seconds. `video_for_audio` shares a space with `audio`, and `video_for_text`
    with `text`, so `text @ video_for_text.T` scores every sentence against every clip.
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
