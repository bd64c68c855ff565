"""What a release stored must open in every later one. Never regenerate the files under `stored/`.

Each folder there holds a run of one format version, stopped at step 3 of 6, with its text, its token
cache, and the results that the release which wrote it gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshwright
from meshwright.data.text import cache
from meshwright.store.run_folder import FORMAT_VERSION
from tests.support import tiny


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / f"v{request.param}", tmp_path / "stored"))
    shutil.copytree("run/model", "tokenizer")
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_is_the_same_model(expected):
    np.testing.assert_allclose(meshwright.load("run").logprobs("the keeper")[-1, :8], expected["logprobs"], atol=1e-4)


@pytest.mark.parametrize("cached", [True, False])
def test_a_stored_run_resumes_as_it_would_have(expected, monkeypatch, cached):
    monkeypatch.setenv("MESHWRIGHT_CACHE", "cache" if cached else "empty")
    if cached:
        monkeypatch.setattr(cache, "_write", lambda *arguments: pytest.fail("the stored token cache was not used"))
    meshwright.train("run/config.json", out="run", cpu_devices=1)
    np.testing.assert_allclose(tiny.metrics(Path("run")), expected["losses"], atol=1e-4)
