"""What `meshwright.draw` gives, and how it is saved."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np


@dataclass(frozen=True)
class Drawing:
    """`pixels` are `[height, width, 3]` bytes; they have a fourth channel if a masked edit has kept transparency.

    With the `prompt`, the `settings` give the same image again.
    """

    prompt: str
    pixels: np.ndarray
    settings: dict[str, Any]
    file: Path | None = None


def write_png(drawing: Drawing, file: IO[bytes]) -> None:
    """Its text holds the prompt and the settings."""
    from PIL import Image
    from PIL.PngImagePlugin import PngInfo

    text = PngInfo()
    text.add_itxt("prompt", drawing.prompt.encode(errors="replace").decode())
    text.add_itxt("settings", json.dumps({"format_version": 1, **drawing.settings}))
    Image.fromarray(drawing.pixels).save(file, "PNG", pnginfo=text)


def save(drawing: Drawing, folder: Path) -> Drawing:
    """No file is ever replaced."""
    stem = "-".join([*re.findall(r"[^\W_]+", drawing.prompt.lower()[:48]), str(drawing.settings["seed"])])
    names = (folder / f"{stem}{f'-{copy}' * (copy > 1)}.png" for copy in itertools.count(1))
    path = next(each for each in names if not each.exists())
    with path.open("xb") as file:
        write_png(drawing, file)
    return Drawing(drawing.prompt, drawing.pixels, drawing.settings, path)
