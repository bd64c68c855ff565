"""Validation in proportion to the run."""

import json

import pytest

from meshwright import api
from tests.support import tiny
from tests.support.setups import prepared

HALF = {"data.validation_fraction": 0.5}


def scored(llama, story, settings, steps=4, out=None):
    config = api.config_for(llama, [str(story)], {"steps": steps, "batch_size": 4, "seq_len": 32}, HALF | settings)
    setup = prepared(config, out)
    return len(setup.batches.validation_sets["validation_loss"]), any("held-out loss" in each for each in setup.notes)


def test_a_short_run_scores_a_few_and_says_so(llama, story):
    everything, noted = scored(llama, story, {"data.validation_limit": 0})
    assert everything > 10 and not noted
    assert [scored(llama, story, {}, steps) for steps in (4, 20, 4000)] == [(4, True), (10, True), (everything, False)]


def test_the_users_own_set_is_scored_whole_unless_they_say(llama, story):
    own = {"data.validation_path": str(story)}
    assert scored(llama, story, own)[0] > 20
    assert scored(llama, story, own | {"data.validation_limit": 7}) == (7, True)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_keeps_its_first_choice_and_an_older_one_has_no_limit(llama, story, tmp_path, is_older):
    tiny.finetune(llama, story, tmp_path, HALF)
    if is_older:
        text = (tmp_path / "config.json").read_text()
        record = json.loads(text, object_hook=lambda each: {k: v for k, v in each.items() if k != "validation_limit"})
        (tmp_path / "config.json").write_text(json.dumps(record))
    count, noted = scored(llama, story, {}, steps=20, out=tmp_path)
    assert (count > 10, noted) == (True, False) if is_older else (count, noted) == (4, True)
