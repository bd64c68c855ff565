import pytest

from tests.support import captions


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
