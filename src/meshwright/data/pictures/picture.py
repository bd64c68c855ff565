"""One picture, wherever it is stored, and how it is decoded."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from meshwright.config.classify import Preprocessing
from meshwright.errors import Unreadable, first_line

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
MAX_PIXELS, MAX_BYTES = 2**27, 2**29
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # Not EPS, for which Pillow runs a program.
_LONGEST = 8  # Times the short side. The centre of a thinner strip is cut out before it is enlarged.


class Picture(NamedTuple):
    """A whole file, `size` bytes of one, or `pixels`."""

    name: str
    label: str | None
    file: Path | None = None
    start: int = 0
    size: int | None = None
    pixels: np.ndarray | None = None

    def read(self) -> bytes:
        if self.file is None:
            return b"" if self.pixels is None else self.pixels.tobytes()
        size = self.file.stat().st_size if self.size is None else self.size
        if size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(size)


class Listing(NamedTuple):
    pictures: list[Picture]
    class_names: list[str] | None = None  # In order, where the data set gives them.


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def decode(picture: Picture, roughly: bool = False) -> Image.Image:
    """Upright, in RGB, on white where it is transparent. `roughly` lets a JPEG come out smaller, which is quicker."""
    if picture.pixels is not None:
        return Image.fromarray(picture.pixels).convert("RGB")
    try:
        image = Image.open(io.BytesIO(picture.read()), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"larger than the limit of {MAX_PIXELS:,} pixels")
        if roughly:
            image.draft(None, (1, 1))
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except UnidentifiedImageError as error:
        raise Unreadable(picture.name, "not a picture of a known format") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise Unreadable(picture.name, getattr(error, "strerror", None) or first_line(error).rstrip(".")) from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}")
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resampling(preprocessing: Preprocessing) -> Image.Resampling:
    return Image.Resampling[preprocessing.interpolation.upper()]


def centred(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The view for validation and use. Its rounding is timm's, as the weights' accuracy depends on it."""
    short, size = min(image.size), preprocessing.image_size
    if max(image.size) > _LONGEST * short:
        image = _middle(image, *(min(side, _LONGEST * short) for side in image.size))
    scaled = int(size / preprocessing.crop)
    width, height = (int(scaled * side / short) for side in image.size)
    return _middle(image.resize((width, height), resampling(preprocessing)), size, size)


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
