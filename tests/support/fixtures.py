"""Small data sets and runs that tests in several folders share."""

import numpy as np
import pytest
from PIL import Image

from meshwright.text.tokenizer import Tokenizer
from tests.support import captions, clips, images, pipelines, tiny, vits


@pytest.fixture(scope="session")
def vit_folder(tmp_path_factory):
    """Gives the folder of any of `vits.MODELS`."""
    return vits.saver(tmp_path_factory.mktemp("vits"))


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    """Gives the folder of any of `pipelines.UNETS`."""
    return pipelines.saver(tmp_path_factory.mktemp("pipelines"))


@pytest.fixture(scope="session")
def mixed_media(tmp_path_factory):
    """Images and clips of odd sizes, in which every part differs from every other."""
    root = tmp_path_factory.mktemp("mixed")
    random = np.random.default_rng(0)

    def blotches(size):
        return Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)

    for index, size in enumerate([(71, 50), (33, 90), (128, 128)]):
        blotches(size).save(root / f"{index}.jpg")
    for index, size in enumerate([(64, 48), (50, 70)]):
        clips.write(root / f"{index}.mp4", np.stack([blotches(size) for _ in range(11 + index)]))
    return {"image": sorted(root.glob("*.jpg")), "clip": sorted(root.glob("*.mp4"))}


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    images.class_folders(root / "train", 11)
    images.class_folders(root / "val", 5, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(colours, tmp_path_factory):
    return images.train(
        colours, tmp_path_factory.mktemp("runs") / "colours", {"checkpoint_every": 10, "keep_every": 10}
    )


@pytest.fixture(scope="session")
def walls(tmp_path_factory):
    """Of each colour's training clips, one has no sound and one no text."""
    root = tmp_path_factory.mktemp("walls")
    for name in clips.COLOURS:
        for index in range(5):
            clips.coloured(root / "train" / name / f"{index}.mp4", name, index, sound=index != 1, text=index != 2)
        clips.coloured(root / "test" / name / f"{name}.mp4", name, 9)
    return root


@pytest.fixture(scope="session")
def pretrained(walls, tmp_path_factory):
    return clips.train(walls, tmp_path_factory.mktemp("runs") / "walls", {"checkpoint_every": 30})


@pytest.fixture(scope="session")
def tokenizer(llama):
    return Tokenizer(llama)


@pytest.fixture(scope="session")
def base_tokenizer(tmp_path_factory):
    """Has no chat template."""
    return Tokenizer(tiny.save_tokenizer(tmp_path_factory.mktemp("base"), template=None))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return captions.save_t5(tmp_path_factory.mktemp("encoders") / "t5")


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    root = tmp_path_factory.mktemp("painted")
    captions.walls(root / "train", 8)
    captions.walls(root / "val", 4, seed=1)
    return root


@pytest.fixture(scope="session")
def base(painted, t5, tmp_path_factory):
    return captions.train(painted, t5, tmp_path_factory.mktemp("runs") / "walls", {"checkpoint_every": 100})
