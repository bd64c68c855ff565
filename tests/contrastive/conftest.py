import pytest

from tests.support import clips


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
