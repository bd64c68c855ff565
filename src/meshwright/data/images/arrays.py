"""Data sets that hold bare pixels: MNIST's IDX files, and CIFAR's binary batches."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from xopen import xopen

from meshwright.data.images.stored_image import Listing, StoredImage
from meshwright.errors import InputError, first_line
from meshwright.io.files import read_text

IDX_IMAGES = re.compile(r"images?([-._])idx3(?=[-._]ubyte)", re.IGNORECASE)
_MAX_IDX_BYTES = 2**33
_CIFAR_PIXELS = 3 * 32 * 32
_FETCH = "Fetch it again."


def companions(path: Path) -> list[Path]:
    """The files beside an IDX or a CIFAR file that may hold its labels, or their names."""
    if IDX_IMAGES.search(path.name):
        return [path.with_name(IDX_IMAGES.sub(r"labels\1idx1", path.name))]
    return [path.with_name(name) for name in ("fine_label_names.txt", "batches.meta.txt") if path.suffix == ".bin"]


def read_idx(path: Path) -> Listing:
    (labels_file,) = companions(path)
    if not labels_file.exists():
        raise InputError(f"{path} has no {labels_file.name} beside it.", "Fetch that file too.")
    pixels = _idx_array(path, 3)
    labels = _idx_array(labels_file, 1)
    if len(pixels) != len(labels):
        raise InputError(f"{path} has {len(pixels):,} images, and {labels_file} {len(labels):,} labels.", _FETCH)
    return Listing(_numbered(path, pixels, [str(each) for each in labels.tolist()]))


def _idx_array(path: Path, rank: int) -> np.ndarray:
    try:
        with xopen(path, "rb", threads=0) as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * rank + 4))
            if magic != 0x800 + rank or not 0 < math.prod(shape) <= _MAX_IDX_BYTES:
                raise ValueError(f"its header does not describe up to 8 GiB of bytes in {rank} dimensions")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except Exception as error:  # Each decompressor has an error class of its own.
        raise InputError(f"{path} is not a whole IDX file: {first_line(error)}.", _FETCH) from error


def read_cifar(path: Path) -> Listing:
    """A record is a label, or CIFAR-100's coarse and fine ones, and then three planes of colour."""
    size = path.stat().st_size
    fine = path.with_name("fine_label_names.txt")
    fitting = [count for count in ((2, 1) if fine.exists() else (1, 2)) if size and size % (_CIFAR_PIXELS + count) == 0]
    if not fitting:
        raise InputError(f"{path} is not a whole number of CIFAR records.", "Fetch the binary version again.")
    records = np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, _CIFAR_PIXELS + fitting[0])
    numbers = records[:, fitting[0] - 1].tolist()
    names_file = fine if fitting[0] == 2 else path.with_name("batches.meta.txt")
    names = read_text(names_file).split() if names_file.exists() else None
    if names is not None and max(numbers) >= len(names):
        raise InputError(f"{path} has the label {max(numbers)}, and {names_file} only {len(names)} names.", _FETCH)
    pixels = records[:, fitting[0] :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Listing(_numbered(path, pixels, [names[each] if names else str(each) for each in numbers]), names)


def _numbered(path: Path, pixels: np.ndarray, labels: list[str]) -> list[StoredImage]:
    # `predict` gives these names as `file`, so programs may depend on their wording.
    return [
        StoredImage(f"{path}, picture {index + 1}", label, pixels=pixels[index]) for index, label in enumerate(labels)
    ]
