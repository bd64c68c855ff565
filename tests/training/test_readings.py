"""A run keeps the reading of its data that it began with. Never regenerate the files under `stored/`.

`stored/messy-v1` holds a run of each recipe, which the first release stopped at step 3 of 6, on data that is now read
differently, with the losses that it went on to give.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.config.load import load_config
from meshwright.store.run_folder import TRAINING_SET
from tests.support import tiny
from tests.support.setups import prepared

TOLERANCES = {"language": 1e-4, "classify": 1e-4, "contrastive": 2e-2, "diffusion": 1e-3}  # Video decoders differ.
# What reading 2 makes of the same files. If one of these changes, runs that exist would no longer resume.
SECOND_READING = {
    "language": (
        {
            "data.roles.asistant": "assistant",
            "data.columns.input": "input",
            "data.splits": False,
        },
        ("6", "b292fb76daa0042f"),
    ),
    "classify": ({"data.path": "data"}, ("10", "dcc9ec3b57ae3297")),
    "contrastive": ({}, ("3", "f4af1ef2615d48e2")),
    "diffusion": ({}, ("3", "7a2927a00ec047e4")),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def copy(recipe):
        monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/messy-v1" / recipe, tmp_path / "stored"))
        if recipe == "language":
            shutil.copytree("run/model", "tokenizer")

    return copy


@pytest.mark.parametrize("recipe", TOLERANCES)
def test_it_resumes_with_its_old_losses_and_says_why(enter, recipe, record_property):
    enter(recipe)
    result = meshwright.train("run/config.json", out="run", cpu_devices=1)
    error = np.abs(
        np.subtract(tiny.metrics(Path("run")), json.loads(Path("expected.json").read_text())["losses"])
    ).max()
    record_property("largest_error", float(error))
    assert error < TOLERANCES[recipe]
    assert any("keeps the reading of its data that it began with" in note for note in result.notes)
    assert json.loads(Path("run/config.json").read_text())["data"]["reading"] == 1


@pytest.mark.parametrize("recipe", TOLERANCES)
def test_from_its_first_step_it_gives_the_same_losses_again(enter, recipe):
    """Unlike resuming, this also holds the fresh weights to those of the first release."""
    enter(recipe)
    meshwright.train("run/config.json", out="again", settings={"data.reading": 1}, cpu_devices=1)
    expected = json.loads(Path("expected.json").read_text())["losses"]
    np.testing.assert_allclose(tiny.metrics(Path("again")), expected, atol=TOLERANCES[recipe])


@pytest.mark.parametrize("recipe", SECOND_READING)
def test_a_new_run_reads_the_same_files_in_the_second_way(enter, recipe):
    enter(recipe)
    settings, expected = SECOND_READING[recipe]
    origin = prepared(load_config("run/config.json", settings | {"data.reading": 2})).origin()
    assert origin["data"] != json.loads(Path("run/config.json").read_text())["origin"]["data"]
    assert (origin[TRAINING_SET], origin["data"][:16]) == expected


def test_an_old_run_refuses_a_validation_path_that_would_add_to_its_training_set(enter):
    enter("classify")
    with pytest.raises(InputError, match="number of training examples has changed"):
        meshwright.train("run/config.json", out="run", settings={"data.validation_path": "table"}, cpu_devices=1)


def test_an_old_run_still_takes_text_that_is_listed_as_a_token_past_its_vocabulary(enter):
    enter("language")
    model = meshwright.load("run")
    assert model.decode(model.encode("a <fog> b")).endswith("a <fog> b")


def test_a_setting_that_the_first_reading_would_ignore_is_refused(enter):
    enter("language")
    with pytest.raises(InputError, match=r"system, which needs a new run with data\.reading=2"):
        meshwright.train("run/config.json", out="run", settings={"data.system": "Brief."}, cpu_devices=1)


def test_an_old_classifier_can_be_scored_on_labels_as_it_read_them(enter):
    enter("classify")
    with pytest.raises(InputError, match="'1,000', which is none of the"):
        meshwright.evaluate("run", "table/labels.csv", cpu_devices=1)
    assert meshwright.evaluate("run", "table/labels.csv", settings={"data.reading": 1}, cpu_devices=1).examples == 4
