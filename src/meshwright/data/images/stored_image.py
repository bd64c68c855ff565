"""One image, wherever it is stored, and the view of it that a model gets."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from meshwright.config.classify import Preprocessing
from meshwright.data.images.decoding import decode_image
from meshwright.errors import Unreadable, first_line

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
SUFFIXES += HEIF_SUFFIXES
MAX_BYTES = 2**29
_LONGEST = 8  # Times the short side. The centre of a thinner strip is cut out before it is enlarged.


class StoredImage(NamedTuple):
    """A whole file, `size` bytes of one, or `pixels`."""

    name: str
    label: str | None
    file: Path | None = None
    start: int = 0
    size: int | None = None
    pixels: np.ndarray | None = None
    split: str | None = None

    @property
    def cache_label(self) -> str:
        """Tells the ways of decoding apart in the keys of cached checks, so it must not change."""
        return "Picture"

    def read(self) -> bytes:
        if self.file is None:
            return b"" if self.pixels is None else self.pixels.tobytes()
        size = self.file.stat().st_size if self.size is None else self.size
        if size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(size)

    def decode_file(self, roughly: bool, remarks: list[str]) -> Image.Image:
        return decode_image(self.read(), roughly, remarks)


class Listing(NamedTuple):
    images: list[StoredImage]
    class_names: list[str] | None = None  # In order, where the data set gives them.


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def decode(image: StoredImage, roughly: bool = False, remarks: list[str] | None = None) -> Image.Image:
    """Upright, in RGB, on white where it is transparent. `roughly` lets a JPEG come out smaller, which is quicker."""
    if image.pixels is not None:
        return Image.fromarray(image.pixels).convert("RGB")
    try:
        return image.decode_file(roughly, [] if remarks is None else remarks)
    except UnidentifiedImageError as error:
        raise Unreadable(image.name, "not an image of a known format") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise Unreadable(image.name, getattr(error, "strerror", None) or first_line(error).rstrip(".")) from error


def resampling(preprocessing: Preprocessing) -> Image.Resampling:
    return Image.Resampling[preprocessing.interpolation.upper()]


def centred(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The square for validation and use. It is rounded as the model's own library does, as accuracy depends on that."""
    size = preprocessing.image_size
    if preprocessing.framing in ("whole", "aspect"):
        return image.resize((size, size), resampling(preprocessing))
    short = min(image.size)
    rounding = round if preprocessing.framing is None else math.floor
    if max(image.size) > _LONGEST * short:
        width, height = (min(side, _LONGEST * short) for side in image.size)
        image = _middle(image, width, height, rounding)
    width, height = (int(preprocessing.short_side * side / short) for side in image.size)
    return _middle(image.resize((width, height), resampling(preprocessing)), size, size, rounding)


def _middle(image: Image.Image, width: int, height: int, rounding: Callable[[float], int]) -> Image.Image:
    left = rounding((image.width - width) / 2)
    top = rounding((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def model_input(image: Image.Image, preprocessing: Preprocessing) -> dict[str, np.ndarray]:
    """`pixels` is a square. Where the image keeps its shape, that holds its patches in order, and `grids` the shape."""
    patch = preprocessing.patch_size
    if not patch:
        return {"pixels": np.asarray(centred(image, preprocessing))}
    side = preprocessing.image_size // patch
    rows, columns = _largest_grid(image.height / patch, image.width / patch, side**2)
    pixels = np.asarray(image.resize((columns * patch, rows * patch), resampling(preprocessing)))
    patches = np.zeros((side**2, patch, patch, 3), np.uint8)
    patches[: rows * columns] = (
        pixels.reshape(rows, patch, columns, patch, 3).swapaxes(1, 2).reshape(-1, patch, patch, 3)
    )
    square = patches.reshape(side, side, patch, patch, 3).swapaxes(1, 2).reshape(side * patch, side * patch, 3)
    return {"pixels": square, "grids": np.array([rows, columns], np.int32)}


def _largest_grid(height: float, width: float, most: int) -> tuple[int, int]:
    """The rows and columns of patches that cover an image, at the largest scale where `most` are enough."""
    grid = (1, 1)
    while True:
        rows, columns = grid
        # As the scale grows, the side that is full first gains a patch. Both do if they are full together.
        larger = (rows + (rows * width <= columns * height), columns + (columns * height <= rows * width))
        if math.prod(larger) > most:
            return grid
        grid = larger
