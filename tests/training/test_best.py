"""The best checkpoint, patience, longer runs, callbacks, and comparing runs."""

import json
import shutil

import numpy as np
import pytest

import meshwright
from meshwright.errors import InputError
from tests.support import tiny
from tests.support.interrupting import Crash, after_step, crash
from tests.support.post_training import final_weights


def overfit(llama, folder, out="run", settings=None, **options):
    """The held-out text has the same words in another order, so its loss falls and then rises."""
    for name, seed in (("train.txt", 0), ("held.txt", 1)):
        (folder / name).write_text(tiny.prose(100, seed))
    fixed = {"data.validation_path": str(folder / "held.txt"), "validate_every": 5, "optimizer.schedule": "constant"}
    options = {"steps": 80, "lr": 1e-2, **options}
    return tiny.finetune(llama, folder / "train.txt", folder / out, fixed | (settings or {}), **options)


def kept(run):
    return sorted(int(each.name) for each in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def overfitted(llama, tmp_path_factory):
    return overfit(llama, tmp_path_factory.mktemp("best"), settings={"keep_checkpoints": 1})


def same_weights(one, other):
    first, second = final_weights(one), final_weights(other)
    return all(np.array_equal(first[name], second[name]) for name in first)


def test_the_best_checkpoint_is_kept_and_named(overfitted):
    run = overfitted.run
    losses = {step: loss for step, loss in enumerate(tiny.metrics(run, "validation_loss"), 1) if loss}
    best = min(losses, key=losses.get)
    assert 5 < best < 60 and (overfitted.best_step, overfitted.best_value) == (best, losses[best])
    assert kept(run) == [best, 80] and (run / "best").resolve() == run / "checkpoints" / str(best)
    assert same_weights(overfitted.best, run / "checkpoints" / str(best)) and not same_weights(overfitted.best, run)
    assert f"of step {best}, is kept as run/best" in (run / "report.html").read_text()


def test_best_survives_a_copy_and_never_takes_a_users_folder(overfitted, llama, tmp_path):
    copy = shutil.copytree(overfitted.run, tmp_path / "copy")
    assert same_weights(copy / "best", overfitted.best)
    shutil.rmtree(copy / "best")
    assert same_weights(copy / "best", overfitted.best)
    shutil.copytree(llama, copy / "best")
    overfit(llama, tmp_path, "copy", steps=5, overwrite=True)
    assert same_weights(copy / "best", llama)


def test_an_export_may_take_the_name_best_and_a_users_link_stays(overfitted, llama, tmp_path):
    run = shutil.copytree(overfitted.run, tmp_path / "run", symlinks=True)
    before = sorted((run / "checkpoints").rglob("*"))
    assert (
        same_weights(meshwright.export(run, run / "best"), run) and sorted((run / "checkpoints").rglob("*")) == before
    )
    shutil.rmtree(run / "best")
    (run / "best").symlink_to("checkpoints/80")
    overfit(llama, tmp_path, settings={"keep_checkpoints": 1}, steps=81)
    assert (run / "best").resolve().name == "80"


def test_a_best_that_was_not_kept_is_not_replaced_by_another(llama, tmp_path):
    result = overfit(llama, tmp_path, settings={"keep_best": False})
    assert result.best is None and not (result.run / "best").is_symlink()
    with pytest.raises(InputError, match=f"that of step {result.best_step} was not kept"):
        meshwright.load(result.run / "best")


def test_patience_ends_the_run_even_across_a_crash(overfitted, llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_step(patch, overfitted.best_step + 12, crash)
        overfit(llama, tmp_path, patience=3, checkpoint_every=2)
    result = overfit(llama, tmp_path, patience=3)
    assert result.steps == overfitted.best_step + 15 and f"since step {overfitted.best_step}" in result.stopped
    assert same_weights(result.best, overfitted.best)
    assert overfit(llama, tmp_path, patience=3) == result
    assert overfit(llama, tmp_path, patience=4).steps == result.steps + 5


def test_raising_the_steps_extends_a_run_and_spares_what_was_built_on_it(llama, story, tmp_path):
    settings = {"keep_checkpoints": 1, "keep_best": False}
    short = overfit(llama, tmp_path, "short", settings, steps=4)
    adapted = tiny.finetune(short.run, story, tmp_path / "adapted", lora=2).run
    before = final_weights(adapted)
    extended = overfit(llama, tmp_path, "short", settings, steps=45)
    whole = overfit(llama, tmp_path, "whole", settings | {"optimizer.warmup_steps": 0}, steps=45)
    assert extended.steps == 45 and kept(extended.run) == [4, 45] and same_weights(extended.run, whole.run)
    np.testing.assert_equal(final_weights(adapted), before)
    with pytest.raises(InputError, match="steps was 45 and is now 44"):
        overfit(llama, tmp_path, "short", settings, steps=44)


def test_extending_a_run_spares_its_old_best(llama, story, tmp_path):
    settings = {"keep_checkpoints": 1}
    first = overfit(llama, tmp_path, settings=settings, patience=1)
    adapted = tiny.finetune(first.best, story, tmp_path / "adapted", lora=2).run
    before = final_weights(adapted)
    overfit(llama, tmp_path, settings=settings | {"keep_best": False}, steps=81)
    np.testing.assert_equal(final_weights(adapted), before)


def test_a_callback_sees_each_step_and_can_end_the_run(llama, tmp_path):
    seen = []
    result = overfit(llama, tmp_path, steps=9, callbacks=[seen.append, lambda record: record["step"] == 6 or "no"])
    assert [each["loss"] for each in seen] == tiny.metrics(result.run) and "validation_loss" in seen[4]
    assert result.validation_loss == tiny.metrics(result.run, "validation_loss")[5] < seen[4]["validation_loss"]
    assert (result.steps, result.stopped) == (6, "A callback ended the run at step 6.")
    with pytest.raises(KeyError, match="step 7 is kept"):
        overfit(llama, tmp_path, steps=9, callbacks=lambda record: record["absent"])
    assert kept(result.run)[-1] == 7 and overfit(llama, tmp_path, steps=9).steps == 9


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--patience 2 --set data.validation_fraction=0", "--patience needs held-out data"),
        ("--set best_by=top1", "which this run does not measure"),
        ("--gradient_accumulation_steps 4", "Set batch_size"),
        ("--learning-rate=1e-4", "optimizer.lr (--lr)"),
        ("--set num_generations=4", "grpo.group_size"),
        ("--set beta=0.1", "preference.beta for DPO, grpo.kl for GRPO"),
        ("--set lora.r=4", "lora.rank"),
    ],
)
def test_refusals(command, more, message):
    status, _, log = command(f"finetune MODEL STORY --out run {more}")
    assert status == 2 and message in log


def test_compare_shows_results_and_the_settings_that_differ(overfitted, llama, command, tmp_path):
    other = overfit(llama, tmp_path, "<b>slow", {"keep_checkpoints": 1}, steps=10, lr=1e-3)
    status, out, _ = command(f"compare {overfitted.run} '{other.run}'")
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert status == 0 and {"optimizer.lr 0.01 0.001", "Steps 80 10"} <= lines and "keep_checkpoints" not in out
    page = (tmp_path / "comparison.html").read_text()
    assert "<b>slow" not in page and "&lt;b&gt;slow" in page and "Loss, held out" in page
    found = json.loads(command(f"compare {overfitted.run} '{other.run}' --json")[1])
    assert [each["held_out"] for each in found["runs"]] == [overfitted.held_out, other.held_out] and not found["notes"]

    (tmp_path / "mine.html").write_text("mine")
    for runs, out, message in (
        ([other.run], "mine.html", "not an earlier comparison"),
        ([llama], None, "is not a run"),
    ):
        with pytest.raises(InputError, match=message):
            meshwright.compare(runs, out=out)
