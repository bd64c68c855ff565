"""Images with the numbers of their classes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.data.classes import class_numbers
from meshwright.data.images.checking import Checked, check
from meshwright.data.images.stored_image import Listing, StoredImage
from meshwright.errors import InputError
from meshwright.io.account import Account


class Labelled(NamedTuple):
    images: list[StoredImage]
    labels: np.ndarray

    def subset(self, rows: np.ndarray) -> "Labelled":
        return Labelled([self.images[each] for each in rows], self.labels[rows])

    def fingerprint(self, checked: Checked) -> str:
        return hashlib.sha256(checked.digest.encode() + self.labels.astype("<i4").tobytes()).hexdigest()


def check_labelled(listing: Listing, name: str) -> tuple[Checked, list[str]]:
    """The readable images that have a label, and what to say of the others."""
    without = [each for each in listing.images if each.label is None]
    if len(without) == len(listing.images):
        raise InputError(
            f"The images of {name} have no labels.",
            "Put each class in a folder of its own, or list them in a CSV with the header path,label. "
            "To name another column: data.columns.label=NAME",
        )
    checked = check([each for each in listing.images if each.label is not None], name)
    account = Account()
    account.skip("image", "with no label", *(each.name for each in without))
    lost = {each.label for each in listing.images} - {None, *(each.label for each in checked.images)}
    account.tally("lost every image of", "label", "", sorted(map(str, lost)), len(lost))
    return checked, account.notes(name) + checked.notes(name)


def numbered(images: Sequence[StoredImage], classes: Sequence[str], name: str, nameless: bool = False) -> Labelled:
    return Labelled(list(images), class_numbers([each.label for each in images], classes, name, nameless))
