"""Captioned pictures, and the batches that they make. Stored runs resume through the draws here: keep their order."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from meshwright.config import DiffusionConfig
from meshwright.data.images.checking import check, each_of
from meshwright.data.images.finding import Source
from meshwright.data.images.opening import take_split
from meshwright.data.images.stored_image import Picture, decode
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.text import Captions
from meshwright.tasks.denoise.task import Denoising
from meshwright.training.task import HostBatch

_GOLDEN = (5**0.5 - 1) / 2


class Captioned(NamedTuple):
    """A picture's `label` is its caption."""

    name: str
    pictures: list[Picture]
    fingerprint: str
    unreadable: int
    notes: list[str]


def read_captioned(sources: Sequence[Source], *splits: str) -> Captioned:
    name, listing = take_split(sources, *splits)
    without = [each.name for each in listing.pictures if not each.label]
    if len(without) == len(listing.pictures):
        raise InputError(
            f"The pictures of {name} have no captions, such as {without[0]}.",
            "Put a .txt file of the same name beside each, or list them in a metadata.jsonl or a CSV with the columns "
            "file_name and text. To name another column: data.columns.caption=NAME",
        )
    checked = check([each for each in listing.pictures if each.label], name)
    account = Account()
    account.skip("picture", "with no caption", *without)
    notes = account.notes(name)
    digest = hashlib.sha256(checked.digest.encode())
    for each in checked.pictures:
        digest.update(ascii(each.label).encode())
    return Captioned(name, checked.pictures, digest.hexdigest(), len(checked.unreadable), notes + checked.notes(name))


def square(picture: Picture, side: int) -> Image.Image:
    return ImageOps.fit(decode(picture), (side, side), Image.Resampling.BICUBIC)


def shrunk(image: Image.Image, shape: UNetConfig) -> np.ndarray:
    """With the filter that made the stage before's pictures, so that it looks like what that stage draws."""
    return np.asarray(image.resize((image.width // shape.factor,) * 2, Image.Resampling.BICUBIC))


def batch_of(
    pictures: Sequence[Picture],
    positions: np.ndarray,
    objective: Denoising,
    captions: Captions,
    config: DiffusionConfig | None,
) -> HostBatch:
    """Each position has its own random numbers. Without a `config` they are fixed, for validation."""
    shape, batch, texts = objective.blueprint.config, objective.blank(len(pictures)), [each.label for each in pictures]

    def fill(index: int) -> None:
        random = np.random.default_rng([config.seed if config else 2**31, positions[index]])
        time, small_time, dropped, mirror, across, down = random.random(6).tolist()
        image = square(pictures[index], shape.image_size)
        if config is None:
            time = (positions[index] + 1) * _GOLDEN % 1  # Evenly spread, however few there are.
        else:
            texts[index] = None if dropped < config.text_dropout else texts[index]
            image = ImageOps.mirror(image) if mirror < config.data.flip else image
        steps = (shape.image_size - shape.trained_size) // shape.factor + 1
        top, left, side = int(down * steps), int(across * steps), shape.trained_size // shape.factor
        for name, factor in (("pixels", shape.factor), ("small", 1)):
            if name in batch:
                pixels = np.asarray(image) if name == "pixels" else shrunk(image, shape)
                batch[name][index] = pixels[
                    top * factor : (top + side) * factor, left * factor : (left + side) * factor
                ]
        batch["times"][index], batch["seeds"][index] = (time, small_time), random.integers(2**32, size=2)

    each_of(fill, range(len(pictures)), encoded=shape.image_size > 32)
    batch["weights"][:] = 1
    return batch | captions.batch(texts, objective.num_words)
