"""Small data sets and runs that tests in several folders share."""

import pytest

from meshwright.text.tokenizer import Tokenizer
from tests.support import captions, clips, images, tiny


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
