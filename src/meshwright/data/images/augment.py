"""Random changes to training images. Stored runs resume through these draws, so their order must never change."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from meshwright.config.classify import Augment, Preprocessing
from meshwright.data.images.checking import each_of
from meshwright.data.images.stored_image import StoredImage, centred, decode, model_input, resampling

_GREY = (128, 128, 128)


def _moved(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_GREY)


def _enhancing(kind: Callable[[Image.Image], ImageEnhance._Enhance]) -> Callable[[Image.Image, float], Image.Image]:
    return lambda image, level: kind(image).enhance(max(0.1, 1 + 0.9 * level))


def _lifted(image: Image.Image, level: float) -> Image.Image:
    return image.point(3 * [min(255, each + int(110 * abs(level))) if each < 128 else each for each in range(256)])


# RandAugment (Cubuk et al. 2020). A level is a tenth of the magnitude, with a random sign; all grow with its size.
OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, level: ImageOps.autocontrast(image),
    lambda image, level: ImageOps.equalize(image),
    lambda image, level: ImageOps.invert(image),
    lambda image, level: ImageOps.posterize(image, max(1, 4 - int(4 * abs(level)))),
    lambda image, level: ImageOps.solarize(image, max(0, 256 - int(256 * abs(level)))),
    _lifted,
    *map(_enhancing, (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness)),
    lambda image, level: image.rotate(30 * level, Image.Resampling.BILINEAR, fillcolor=_GREY),
    lambda image, level: _moved(image, 1, 0.3 * level, 0, 0, 1, 0),
    lambda image, level: _moved(image, 1, 0, 0, 0.3 * level, 1, 0),
    lambda image, level: _moved(image, 1, 0, 0.45 * level * image.width, 0, 1, 0),
    lambda image, level: _moved(image, 1, 0, 0, 0, 1, 0.45 * level * image.height),
)


def random_box(
    width: int, height: int, areas: tuple[float, float], ratio: float, random: np.random.Generator
) -> tuple[float, float, float, float] | None:
    """Of a share of the area within `areas`, and of a shape up to `ratio` from square. None if ten tries do not fit."""
    for share, shape, across, down in random.random((10, 4)).tolist():
        area = width * height * (areas[0] + share * (areas[1] - areas[0]))
        stretch = ratio ** (2 * shape - 1)
        wide = math.sqrt(area * stretch)
        high = math.sqrt(area / stretch)
        if wide <= width and high <= height:
            left = across * (width - wide)
            top = down * (height - high)
            return left, top, min(width, left + wide), min(height, top + high)
    return None


def augmented(
    image: Image.Image, preprocessing: Preprocessing, settings: Augment, random: np.random.Generator
) -> np.ndarray:
    size = preprocessing.image_size
    box = random_box(*image.size, (settings.crop_min, 1), 4 / 3, random) if settings.crop_min < 1 else None
    image = image.resize((size, size), resampling(preprocessing), box) if box else centred(image, preprocessing)
    if random.random() < settings.flip:
        image = ImageOps.mirror(image)
    for _ in range(settings.operations):
        which, applies, sign = random.random(3).tolist()
        magnitude = min(max(random.normal(settings.magnitude, 0.5), 0), max(10, settings.magnitude))
        if applies < 0.5:
            image = OPERATIONS[int(which * len(OPERATIONS))](image, math.copysign(magnitude / 10, sign - 0.5))
    pixels = np.array(image)
    if random.random() < settings.erase and (box := random_box(size, size, (0.02, 1 / 3), 1 / 0.3, random)):
        left, top, right, bottom = map(round, box)
        pixels[top:bottom, left:right] = random.integers(0, 256, (bottom - top, right - left, 3), np.uint8)
    return pixels


def mixed(
    own: np.ndarray, other: np.ndarray, settings: Augment, random: np.random.Generator
) -> tuple[np.ndarray, float]:
    """By mixup or CutMix, at even odds if both are on. With the share of the result that is `own`."""
    if not settings.cutmix or (settings.mixup and random.random() < 0.5):
        share = random.beta(settings.mixup, settings.mixup)
        return (np.float32(share) * own + np.float32(1 - share) * other + 0.5).astype(np.uint8), share
    size = len(own)
    result = own.copy()
    reach = size * math.sqrt(1 - random.beta(settings.cutmix, settings.cutmix)) / 2
    patch = tuple(slice(max(0, round(centre - reach)), round(centre + reach)) for centre in size * random.random(2))
    result[patch] = other[patch]
    return result, 1 - own[patch].size / own.size


def fill_with_images(batch: dict[str, np.ndarray], images: Sequence[StoredImage], preprocessing: Preprocessing) -> None:
    """As a model sees them outside training."""
    inputs = each_of(lambda each: model_input(decode(each), preprocessing), images, any(each.file for each in images))
    for row, fields in enumerate(inputs):
        for name, values in fields.items():
            batch[name][row] = values
