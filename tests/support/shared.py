"""Outside references that the project does not hold: checkpoints that the original wrote, and public error logs."""

import os
from pathlib import Path

import pytest


def shared(name):
    folder = os.environ.get("MESHWRIGHT_TEST_SHARED")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in the folder MESHWRIGHT_TEST_SHARED")
    return Path(folder) / name
