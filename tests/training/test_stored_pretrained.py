"""Runs from pretrained weights, as a release stored them. Never regenerate the files under `stored/`.

Each was stopped at step 3 of 6. Beside them are their tiny starting model, their data, the files that the release
saved, and the results that it gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshwright
from tests.support import tiny


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/pretrained-v1", tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["pairs", "classifier", pytest.param("head-start", marks=pytest.mark.slow)])
def test_a_run_is_the_same_model_and_resumes_as_it_would_have(expected, run):
    (found,) = meshwright.predict(run, cpu_devices=1, **expected[run]["arguments"])
    assert found.top == pytest.approx(expected[run]["top"], abs=1e-3)
    meshwright.train(f"{run}/config.json", out=run, cpu_devices=1)
    np.testing.assert_allclose(tiny.metrics(Path(run)), expected[run]["losses"], atol=1e-3)


def test_saved_embeddings_are_searched(expected):
    matches = meshwright.load("siglip", cpu_devices=1).search("a red wall", "saved.npz")
    assert {each.file: each.score for each in matches} == pytest.approx(expected["matches"], abs=1e-5)
