"""The names of ImageNet's thousand classes, for weights that come without them."""

from meshwright.data.classes import distinct_names
from meshwright.errors import InputError
from meshwright.io.files import read_json
from meshwright.io.hub import download
from meshwright.io.terminal import warn

_SOURCE = "google/vit-base-patch16-224"  # Its config has them, in the order that every ImageNet model uses.


def imagenet_names() -> list[str] | None:
    try:
        labels = read_json(download(_SOURCE, None, ["config.json"], "model") / "config.json")["id2label"]
    except InputError:
        warn(f"ImageNet's class names could not be fetched from {_SOURCE} on the hub, so the classes are numbered.")
        return None
    return distinct_names([labels[str(index)] for index in range(1000)])
