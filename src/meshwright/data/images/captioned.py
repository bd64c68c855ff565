"""Images with captions or, for a diffusion model, with classes or with nothing."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageOps

from meshwright.config.diffusion import CaptionedData, ConditionedOn
from meshwright.data.columns import NoColumn
from meshwright.data.images.checking import Checked, check
from meshwright.data.images.finding import ImageSource
from meshwright.data.images.labels import check_labelled
from meshwright.data.images.opening import open_sources, take_split
from meshwright.data.images.stored_image import StoredImage, decode
from meshwright.errors import InputError
from meshwright.io.account import Account


class Captioned(NamedTuple):
    """An image's `label` is its caption or its class, or is empty."""

    name: str
    images: list[StoredImage]
    fingerprint: str
    unreadable: dict[str, str]  # Why, by name.
    notes: list[str]


def read_captioned(sources: Sequence[ImageSource], *splits: str, other_way: str = "") -> Captioned:
    """`other_way` says what else may be done about images without captions."""
    name, listing = take_split(sources, *splits)
    without = [each.name for each in listing.images if not each.label]
    if len(without) == len(listing.images):
        raise InputError(
            f"The images of {name} have no captions, such as {without[0]}.",
            "Put a .txt file of the same name beside each, or list them in a metadata.jsonl or a CSV with the columns "
            f"file_name and text. To name another column: data.columns.caption=NAME{other_way}",
        )
    checked = check([each for each in listing.images if each.label], name)
    account = Account()
    account.skip("image", "with no caption", *without)
    return _as_read(name, checked, account.notes(name) + checked.notes(name))


def _as_read(name: str, checked: Checked, notes: list[str]) -> Captioned:
    fingerprint = hashlib.sha256(checked.digest.encode())
    for each in checked.images:
        fingerprint.update(ascii(each.label).encode())
    return Captioned(name, checked.images, fingerprint.hexdigest(), checked.unreadable, notes)


def open_conditioned(paths: Sequence[str], data: CaptionedData, conditioning: ConditionedOn) -> list[ImageSource]:
    return open_sources(paths, data.as_labelled() if conditioning == "classes" else data)


def read_conditioned(sources: Sequence[ImageSource], conditioning: ConditionedOn, *splits: str) -> Captioned:
    if conditioning == "captions":
        return read_captioned(sources, *splits, other_way=". To train without, set model.conditioning=classes or none")
    name, listing = take_split(sources, *splits)
    if conditioning == "classes":
        if all(each.label is None for each in listing.images):
            raise InputError(
                f"The images of {name} have no labels.",
                "Put each class in a folder of its own, or list them in a CSV with the header path,label. "
                "To name another column: data.columns.caption=NAME",
            )
        return _as_read(name, *check_labelled(listing, name))
    account = Account()
    unused = [each.name for each in listing.images if each.label]
    account.tally("does not use the captions or labels of", "image", "", unused, len(unused))
    checked = check([each._replace(label="") for each in listing.images], name)
    return _as_read(name, checked, account.notes(name) + checked.notes(name))


def count_labels(paths: Sequence[str], data: CaptionedData, *splits: str) -> int:
    """How many different ones the images have."""
    try:
        sources = open_sources(paths, data.as_labelled())
    except NoColumn:
        if data.columns.caption:
            raise
        return 0
    found = [source.first_of(*splits) for source in sources]
    return len({image.label for each in found if each for image in each[1].images} - {None})


def has_captions(paths: Sequence[str], data: CaptionedData) -> bool:
    """Whether most of the images have one. A caption column that was named is taken to be there."""
    if data.columns.caption:
        return True
    try:
        sources = open_sources(paths, data)
    except NoColumn:
        return False
    found = [source.first_of("train", "test", "validation", "all") for source in sources]
    images = [image for each in found if each for image in each[1].images]
    captioned = [each for each in images if each.label and each.file]  # MNIST's and CIFAR's arrays have only classes.
    return 2 * len(captioned) > len(images)


def square(image: StoredImage, side: int) -> Image.Image:
    return ImageOps.fit(decode(image), (side, side), Image.Resampling.BICUBIC)
