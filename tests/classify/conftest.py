import pytest

from tests.support import pictures


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    pictures.class_folders(root / "train", 11)
    pictures.class_folders(root / "val", 5, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(colours, tmp_path_factory):
    return pictures.train(
        colours, tmp_path_factory.mktemp("runs") / "colours", {"checkpoint_every": 10, "keep_every": 10}
    )
