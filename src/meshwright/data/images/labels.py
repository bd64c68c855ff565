"""Images with the numbers of their classes, or with rows of classes present."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.data.classes import encoded_labels, lost_labels, with_labels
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
            "To name another column: data.columns.label=NAME. For a column of 0 and 1 for each class: "
            "data.multi_label=true",
        )
    checked = check([each for each in listing.images if each.label is not None], name)
    account = Account()
    account.skip("image", "with no label", *(each.name for each in without))
    before, after = ({each.label for each in images if each.label} for images in (listing.images, checked.images))
    lost = lost_labels(before, after)
    account.tally("lost every image of", "label", "", lost, len(lost))
    return checked, account.notes(name) + checked.notes(name)


def numbered(images: Sequence[StoredImage], classes: Sequence[str], multi_label: bool, name: str) -> Labelled:
    rows, labels = encoded_labels(with_labels(images), classes, multi_label, name)
    return Labelled([images[row] for row in rows], labels)
