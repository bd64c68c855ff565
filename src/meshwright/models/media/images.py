"""Runs any image model over files, Pillow's images and arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from meshwright.config.pairs import PairData
from meshwright.data.images.captioned import has_captions, read_captioned
from meshwright.data.images.checking import check
from meshwright.data.images.decoding import in_rgb
from meshwright.data.images.labels import check_labelled
from meshwright.data.images.opening import has_labelled, notes_of, open_sources, take_split
from meshwright.data.images.stored_image import StoredImage, decode, model_input
from meshwright.errors import InputError, first_line
from meshwright.io.remembered import file_key
from meshwright.io.terminal import counted
from meshwright.kernels.tuning import TUNING
from meshwright.models.media.encoder import Examples, MediaEncoder
from meshwright.models.media.family import ImageFamily, network_inputs
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


def as_image(given: Any, name: str) -> Image.Image:
    """Upright and in RGB, from one of Pillow's images, or an array of bytes or of floats from 0 to 1."""
    if isinstance(given, Image.Image):
        try:
            return in_rgb(ImageOps.exif_transpose(given))
        except OSError as error:  # Pillow decodes a file only when its pixels are wanted.
            fix = "Give its path instead, and the others are still read."
            raise InputError(f"{name} cannot be decoded: {first_line(error)}", fix) from error
    if isinstance(given, bytes):
        raise InputError(f"{name} is bytes.", "Give PIL.Image.open(io.BytesIO(...)) of them, or a path.")
    pixels = np.asarray(given)
    is_number = pixels.dtype.kind in "uif"
    if not (is_number and pixels.size and (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)))):
        found = f"an array of shape {list(pixels.shape)}" if is_number else f"of the type {type(given).__name__}"
        raise InputError(f"{name} is {found}.", "Give a path, a PIL image, or an array of height, width and channels.")
    white = 1 if pixels.dtype.kind == "f" else 255
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise InputError(
            f"The values of {name} run from {pixels.min():g} to {pixels.max():g}.",
            "Give whole numbers from 0 to 255, or floats from 0 to 1. The model normalises them itself.",
        )
    pixels = (np.round(pixels * 255) if white == 1 else pixels).astype(np.uint8)
    return in_rgb(Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels))


class ImageEncoder(MediaEncoder):
    searched = "images"
    template = "This is a photo of {}."
    model: ImageFamily

    def __init__(self, model: ImageFamily, execution: Execution, data: Any, network: Any) -> None:
        super().__init__(model, execution, network)
        self._captioned = data.as_captioned() if isinstance(data, PairData) else None
        self._data = data.as_labelled() if isinstance(data, PairData) else data

    def find(self, paths: Sequence[str], cut: bool) -> Examples:
        sources = open_sources(paths, self._data, needs_labels=False)
        name, listing = take_split(sources, "all")
        return Examples(
            listing.images, name if len(sources) <= 3 else counted(len(sources), "path"), notes_of(sources), {}
        )

    def screen(self, items: Sequence[StoredImage], name: str) -> tuple[dict[str, str], list[str]]:
        checked = check(items, name, may_all_fail=True)
        return checked.unreadable, checked.account.notes(name)

    def find_labelled(self, paths: Sequence[str]) -> Examples:
        sources = open_sources(paths, self._data)
        has_test = any(has_labelled(each, "test") for each in sources)
        preferred = ("test", "validation") if has_test else ("validation", "test")
        name, listing = take_split(sources, *preferred, "all")
        checked, notes = check_labelled(listing, name)
        labels = [each.label for each in checked.images]
        return Examples(checked.images, name, notes + notes_of(sources), checked.unreadable, labels, checked.digest)

    def find_pairs(self, paths: Sequence[str]) -> Examples | None:
        if not (self._captioned and has_captions(paths, self._captioned)):
            return None
        sources = open_sources(paths, self._captioned)
        found = read_captioned(sources, "test", "validation", "all")
        texts = [each.label for each in found.images]
        notes = found.notes + notes_of(sources)
        return Examples(found.images, found.name, notes, found.unreadable, texts, found.fingerprint)

    def item_of(self, given: Any, name: str) -> StoredImage:
        return StoredImage(name, None, pixels=np.asarray(as_image(given, name)))

    def whole_file(self, path: Path, name: str) -> StoredImage:
        return StoredImage(name, None, path)

    def key(self, item: StoredImage) -> str | None:
        return file_key(item.file, item.start, item.size, item.cache_label) if item.file else None

    def look(self, view: StoredImage) -> HostBatch:
        return model_input(decode(view), self.model.preprocessing)

    def thumbnail(self, item: StoredImage, side: int) -> np.ndarray:
        return np.asarray(ImageOps.contain(decode(item), (side, side)))

    def blank(self) -> HostBatch:
        return {name: each[0] for name, each in self.model.blank_inputs(1).items()}

    def forward(self, network: Any, batch: Arrays) -> Arrays:
        return network.outputs(network_inputs(batch, self.model.preprocessing), self.execution)

    @property
    def views_per_device(self) -> int:
        return self.network.images_at_once(TUNING[self.execution.platform])
