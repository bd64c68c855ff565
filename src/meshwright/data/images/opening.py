"""Opens the images that a command names, by the reading that it is to use, and takes a split from them."""

from collections.abc import Sequence

from meshwright.config.classify import ImageData
from meshwright.config.diffusion import CaptionedData
from meshwright.data.columns import TableRules
from meshwright.data.images.finding import ImageFinder, ImageSource, merged
from meshwright.data.images.stored_image import Listing
from meshwright.data.media_folders import take_from_each
from meshwright.data.v1 import images as v1


def open_sources(names: Sequence[str], data: ImageData | CaptionedData, needs_labels: bool = True) -> list[ImageSource]:
    if data.reading == 1:
        return [v1.V1ImageFinder(name, data.columns) for name in names]
    labels, multi_label = (data.labels, data.multi_label) if isinstance(data, ImageData) else (None, None)
    rules = TableRules(data.splits, data.quoted, multi_label)
    return [ImageFinder(name, data.columns, rules, labels, needs_labels) for name in names]


def take_split(sources: Sequence[ImageSource], *splits: str) -> tuple[str, Listing]:
    """Of each source, the first of these splits that it has. With a name for them all."""
    names, listings = take_from_each(sources, splits)
    return ", ".join(names), merged(listings, ", ".join(names))


def has_labelled(source: ImageSource, split: str) -> bool:
    """Competitions publish a test split without its labels."""
    found = source.first_of(split)
    return found is not None and any(each.label for each in found[1].images)


def notes_of(sources: Sequence[ImageSource]) -> list[str]:
    """Once every split that is wanted has been taken."""
    return [note for source in sources for note in source.notes()]
