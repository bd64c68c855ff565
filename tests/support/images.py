"""Small sets of images, and timm's models with random weights."""

import functools
import importlib.util
import io
import os
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

import meshwright
from meshwright.config.load import build_config
from meshwright.data.images.stored_image import decode
from meshwright.tasks.classify.batches import ImageDataset
from tests.support.references import require

COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 30)}
SMALL = {"stem": [8, 8], "widths": [8, 16], "depths": [1, 1], "kinds": "CT", "strides": [2, 2], "head_width": 8}
EVERY_AUGMENTATION = {"operations": 2, "erase": 0.3, "mixup": 0.4, "cutmix": 1.0, "crop_min": 0.5}


def noisy(colour, seed, size=(20, 24)):
    noise = np.random.default_rng(seed).normal(0, 30, (size[1], size[0], 3))
    return Image.fromarray(np.clip(noise + np.array(colour)[None, None], 0, 255).astype(np.uint8))


def class_folders(root, each, seed=0):
    """Gives every file with its label."""
    files = {}
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for index in range(each):
            files[root / name / f"{name}{index:02}.png"] = name
            noisy(colour, [seed, index]).save(root / name / f"{name}{index:02}.png")
    return files


def dataset(path, **data):
    return ImageDataset(
        build_config({"model": {"name": "coatnet-tiny"}, "data": {"path": str(path), **data}}, {}, "config").data
    )


def contents(path, **data):
    found = dataset(path, **data)
    return [
        (np.asarray(decode(each)).tobytes(), found.classes[label]) for each, label in zip(*found.training, strict=True)
    ]


def expected(files):
    return [(np.asarray(Image.open(file)).tobytes(), label) for file, label in files.items()]


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def config(data):
    return {
        "model": {"name": "coatnet-0", "architecture": SMALL, "stochastic_depth": 0.2},
        "data": {"path": str(data), "image_size": 16},
        "augment": EVERY_AUGMENTATION,
        "optimizer": {"lr": 1e-2, "average_decay": 0.999, "epsilon": 1e-4},
        "batch_size": 12,
        "steps": 100,
        "validate_every": 50,
    }


def train(data, out, settings=None, **options):
    return meshwright.train(config(data), out=out, settings=settings, **{"cpu_devices": 1} | options)


def import_torchvision():
    torch = require("torch")
    if torch.__version__.endswith("+cpu"):  # PyPI's torchvision is compiled for another build, and looks for these.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    importlib.import_module("torchvision")


@functools.cache
def timm():
    """It may be kept apart, since transformers fails to import beside a torchvision for another build of torch."""
    require("torch")
    sys.path.extend(filter(None, [os.environ.get("MESHWRIGHT_TEST_TIMM")]))
    if importlib.util.find_spec("timm") is None:
        pytest.skip("needs MESHWRIGHT_TEST_TIMM, a folder from: pip install --no-deps --target FOLDER timm torchvision")
    import_torchvision()
    importlib.import_module("timm.loss")
    return importlib.import_module("timm")


def save_timm(name, folder):
    """With noise in every weight and statistic, so that none can be mistaken for another."""
    torch, library = require("torch"), timm()
    torch.manual_seed(0)
    model = library.create_model(name, num_classes=10)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or "bias_table" in key):
                tensor += (0.5 if "bias_table" in key else 0.1) * torch.randn_like(tensor)
        model(torch.randn(2, 3, 224, 224))
    folder.mkdir()
    library.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return model.eval()
