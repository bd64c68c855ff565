"""An image to start from, and the mask that says which of its pixels to paint anew."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageFilter, ImageOps, UnidentifiedImageError

from meshwright.data.images.decoding import KEPT_PIXELS, in_rgb, open_image
from meshwright.data.images.stored_image import StoredImage
from meshwright.errors import InputError, first_line
from meshwright.io.buckets import locate
from meshwright.models.imagen.sampling import Canvas
from meshwright.models.media.images import as_image

USUAL_STRENGTH = 0.6
_BICUBIC = Image.Resampling.BICUBIC


class NamedFile(NamedTuple):
    name: str
    content: bytes


def opened(given: Any, role: str) -> Image.Image:
    """Upright and with any transparency: from a path, a `NamedFile`, one of Pillow's images or an array."""
    if isinstance(given, np.ndarray):
        pixels = given.astype(np.uint8) * 255 if given.dtype == bool else given
        is_rgba = pixels.dtype == np.uint8 and pixels.shape[2:] == (4,)
        return Image.fromarray(pixels) if is_rgba else as_image(pixels, f"the {role}")
    if not isinstance(given, str | os.PathLike | NamedFile | Image.Image):
        return as_image(given, f"the {role}")
    name = given.name if isinstance(given, NamedFile) else "" if isinstance(given, Image.Image) else str(given)
    try:
        if isinstance(given, str | os.PathLike):
            given = NamedFile(name, StoredImage(name, None, Path(locate(name))).read())
        image = open_image(given.content) if isinstance(given, NamedFile) else given
        if image.width * image.height > KEPT_PIXELS:
            raise ValueError(f"it is larger than the limit of {KEPT_PIXELS:,} pixels")
        upright = ImageOps.exif_transpose(image)
        return upright.convert("RGBA") if upright.has_transparency_data else in_rgb(upright)
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        reason = "it is not an image of a known format" if isinstance(error, UnidentifiedImageError) else reason
        raise InputError(f"The {role} {name} cannot be read: {reason}.", "Give a PNG or JPEG file.") from error


def _transparent(image: Image.Image) -> np.ndarray | None:
    hidden = np.asarray(image.getchannel("A")) < 128 if image.mode == "RGBA" else None
    return hidden if hidden is not None and hidden.any() else None


def _to_repaint(mask: Image.Image) -> tuple[np.ndarray, str]:
    """The transparent part, as OpenAI has it, or else the white part, as diffusers has it. With the word for that."""
    if (hidden := _transparent(mask)) is not None:
        return hidden, "transparent"
    grey = np.asarray(mask.convert("L"))
    return grey >= (1 if grey.max() == 1 else 128), "white"


@dataclass(frozen=True)
class Edit:
    image: Image.Image  # It is in RGBA only if some of what is kept is transparent.
    strength: float | None
    repainted: np.ndarray | None = None
    marked_by: str = ""

    @classmethod
    def of(cls, image: Any, mask: Any, strength: float | None, masks_itself: bool = False) -> Self | None:
        """With `masks_itself`, an image's own transparency stands in for a missing mask."""
        if image is None:
            if mask is not None or strength is not None:
                raise InputError(
                    "A mask or a strength needs an image to start from.",
                    "Add --init-image FILE, or init_image= in Python.",
                )
            return None
        if strength is not None and not 0 < strength <= 1:
            raise InputError(f"The strength is {strength:g}.", "Give one above 0, and up to 1 for a wholly new image.")
        start = opened(image, "starting image")
        marks = opened(mask, "mask") if mask is not None else None
        if marks is None and masks_itself and _transparent(start) is not None:
            marks = start
        if marks is None:
            return cls(in_rgb(start), strength)
        if marks.size != start.size:
            sizes = [f"{each.width}x{each.height}" for each in (marks, start)]
            raise InputError(
                f"The mask is {sizes[0]} pixels, and the starting image is {sizes[1]}.",
                "Give a mask of the same size as the image.",
            )
        repainted, marked_by = _to_repaint(marks)
        if not repainted.any():
            raise InputError("The mask marks nothing.", "Make the part to paint anew white, or transparent.")
        keeps_alpha = start.mode == "RGBA" and (np.asarray(start.getchannel("A"))[~repainted] < 255).any()
        return cls(start if keeps_alpha else in_rgb(start), strength, repainted, marked_by)

    def describe(self, side: int) -> str:
        size = f"{self.image.width}x{self.image.height}"
        if self.repainted is not None:
            share = f"{100 * self.repainted.mean():.3g}%"
            return f"{size}; the mask's {self.marked_by} {share} is painted anew at {side}x{side}"
        return size if self.image.size == (side, side) else f"{size}, whose central square is resized to {side}x{side}"

    def pixels(self, side: int) -> np.ndarray:
        """With a mask all of the image is needed, so it is stretched. No filter then mixes in what is to go."""
        if self.repainted is None:
            return np.asarray(ImageOps.fit(self.image, (side, side), _BICUBIC))
        return np.asarray(in_rgb(self.image).resize((side, side), Image.Resampling.BOX))

    def canvas(self, side: int) -> Canvas:
        """A pixel is kept only if none of the mask falls in it."""
        if self.repainted is None:
            return Canvas(self.pixels(side), np.zeros((side, side), bool), self.strength or USUAL_STRENGTH)
        covered = Image.fromarray(self.repainted.astype(np.float32)).resize((side, side), Image.Resampling.BOX)
        return Canvas(self.pixels(side), np.asarray(covered) == 0, self.strength or 1.0)

    def finished(self, pixels: np.ndarray) -> np.ndarray:
        """With a mask, the starting image at its own size, in which only the marked pixels have changed."""
        if self.repainted is None:
            return pixels
        painted = np.asarray(Image.fromarray(pixels).resize(self.image.size, _BICUBIC))
        model_pixel = (self.image.width / len(pixels), self.image.height / len(pixels))
        result = np.array(self.image)
        result[self.repainted, :3] = _blended(painted, result[:, :, :3], self.repainted, model_pixel)
        result[self.repainted, 3:] = 255  # Opaque, if there is an alpha channel.
        return result


def _blended(painted: np.ndarray, original: np.ndarray, marked: np.ndarray, reach: tuple[float, float]) -> np.ndarray:
    """The marked pixels of `painted`, shifted near the mask's edge by its difference from the kept pixels there.

    The model repaints whole pixels of its own, which overhang the mask. Cutting them off would leave a seam.
    """

    def mean_nearby(pixels: np.ndarray) -> np.ndarray:
        blurred = Image.fromarray(pixels).filter(ImageFilter.BoxBlur(reach))
        return np.asarray(blurred)[marked].astype(np.float32)

    kept = ~marked
    difference = mean_nearby(original * kept[:, :, None]) - mean_nearby(painted * kept[:, :, None])
    share_kept = mean_nearby(kept * np.uint8(255))[:, None] / 255
    # Half of what is near is kept at a straight edge. Further in, the shift fades.
    shifted = painted[marked] + difference / np.maximum(share_kept, 0.5)
    return shifted.round().clip(0, 255).astype(np.uint8)
