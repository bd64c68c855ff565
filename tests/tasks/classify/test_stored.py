"""What a release stored must open in every later one. Never regenerate the files under `stored/`.

Each folder there holds a run with every augmentation, stopped at step 3 of 6, with its images and the results that
the release which wrote it gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshwright
from meshwright.store.run_folder import FORMAT_VERSION
from tests.support import tiny


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_is_the_same_classifier_and_resumes_as_it_would_have(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / f"v{version}", tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    (found,) = meshwright.predict("run", "pictures/red/red00.png", cpu_devices=1)
    assert found.top == pytest.approx(expected["top"], abs=1e-4)
    meshwright.train("run/config.json", out="run", cpu_devices=1)
    np.testing.assert_allclose(tiny.metrics(Path("run")), expected["losses"], atol=1e-4)
