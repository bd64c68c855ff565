"""Runs that are killed, stopped or go wrong, and what is left of them."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshwright
from meshwright import InputError, MeshwrightError
from meshwright.data.text.packing import unpack
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.batches import TokenBatches
from tests.support import tiny
from tests.support.interrupting import Crash, after_step, crash


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "the run ended or hung first"
        time.sleep(0.001)


@pytest.mark.slow
def test_kill_9_at_any_moment_loses_nothing(llama, story, tmp_path):
    def start(name):
        options = "--steps 24 --batch-size 4 --seq-len 32 --lr 1e-3 --checkpoint-every 3"
        options += " --set dropout=0.1 --set samples.max_tokens=0"
        command = [
            sys.executable,
            "-m",
            "meshwright",
            "finetune",
            llama,
            story,
            "--out",
            tmp_path / name,
            *options.split(),
        ]
        return subprocess.Popen(
            command, env=os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_PLATFORMS": "cpu"}
        )

    assert start("unbroken").wait() == 0
    run, chance = RunFolder(tmp_path / "broken"), random.Random(0)

    def mid_save(after):
        saving = [each for each in (run.path / "checkpoints").glob("*tmp*") if int(each.name.partition(".")[0]) > after]
        return bool(saving)

    moments = [
        run.config_file.exists,
        lambda: mid_save(6),
        lambda: (run.checkpoints.latest() or 0) > 11,
        lambda: mid_save(21),
    ]
    left_half_written = 0
    for index, moment in enumerate(moments):
        process = start("broken")
        wait_for(moment, process)
        if index == 2:
            time.sleep(chance.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        left_half_written += mid_save(0)
    assert start("broken").wait() == 0

    assert left_half_written
    assert tiny.metrics(run.path, "step") == list(range(1, 25))
    for key in ("loss", "grad_norm", "validation_loss"):
        assert tiny.metrics(run.path, key) == tiny.metrics(tmp_path / "unbroken", key)
    assert sorted(each.name for each in (run.path / "checkpoints").iterdir()) == ["21", "24"]
    exports = [
        meshwright.export(tmp_path / name, tmp_path / f"{name}-hf") / "model.safetensors"
        for name in ("broken", "unbroken")
    ]
    assert exports[0].read_bytes() == exports[1].read_bytes()


@pytest.mark.slow
def test_crashes_in_and_between_epochs_keep_the_order(llama, tmp_path, monkeypatch):
    """Twelve rows make an epoch of three steps. Each has its own number of targets, which the log shows."""
    records = [{"prompt": "~" * 17, "completion": "#" * size} for size in range(1, 13)]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
    tiny.finetune(llama, data, tmp_path / "unbroken", steps=12, checkpoint_every=1)
    for step in (5, 7, 8, 10):
        with monkeypatch.context() as patch, pytest.raises(Crash):
            after_step(patch, step, crash)
            tiny.finetune(llama, data, tmp_path / "broken", steps=12, checkpoint_every=1)
    tiny.finetune(llama, data, tmp_path / "broken", steps=12, checkpoint_every=1)
    for key in ("loss", "trained_tokens"):
        assert tiny.metrics(tmp_path / "broken", key) == tiny.metrics(tmp_path / "unbroken", key)
    epochs = np.reshape(tiny.metrics(tmp_path / "broken", "trained_tokens"), (4, 3))
    assert set(epochs.sum(1)) == {sum(range(2, 14))}
    assert len({tuple(each) for each in epochs}) == 4


@pytest.mark.slow
def test_a_run_stops_on_sigterm_and_resumes_on_other_meshes(llama, story, tmp_path, monkeypatch):
    options = {"steps": 20, "batch_size": 8}
    tiny.finetune(llama, story, tmp_path / "unbroken", **options)
    for step, placement in (
        (4, {"cpu_devices": 8, "mesh": "fsdp=8"}),
        (11, {"cpu_devices": 8, "mesh": "data=2,fsdp=2,model=2"}),
    ):
        with monkeypatch.context() as patch, pytest.raises(MeshwrightError, match=f"saved at step {step + 1}"):
            after_step(patch, step, lambda: signal.raise_signal(signal.SIGTERM))
            tiny.finetune(llama, story, tmp_path / "moved", **options, **placement)
    tiny.finetune(llama, story, tmp_path / "moved", **options)
    np.testing.assert_allclose(tiny.metrics(tmp_path / "moved"), tiny.metrics(tmp_path / "unbroken"), atol=1e-4)


def test_tensorboard_shows_each_step_once_after_a_resume(llama, story, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_step(patch, 6, crash)
        tiny.finetune(llama, story, tmp_path, steps=12, checkpoint_every=3)
    tiny.finetune(llama, story, tmp_path, steps=12, checkpoint_every=3)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in events] == list(enumerate(tiny.metrics(tmp_path), 1))


def test_a_non_finite_loss_names_its_step_and_batch_and_keeps_the_checkpoint(llama, story, tmp_path, monkeypatch):
    def poisoned(self, positions):
        batch = unpack(self.corpus.training_sequences(positions))
        return batch | {"mask": batch["mask"] * np.float32("nan" if positions[0] == 20 else 1)}

    monkeypatch.setattr(TokenBatches, "training", poisoned)
    with pytest.raises(
        MeshwrightError,
        match=r"loss is nan at step 6, whose batch is packed sequences \d+, .*story.txt.* step 4 is kept",
    ):
        tiny.finetune(llama, story, tmp_path, steps=12, checkpoint_every=2)
    assert RunFolder(tmp_path).checkpoints.steps() == [2, 4]
    assert np.isfinite(meshwright.load(tmp_path).logprobs("a lamp")).all()
    assert "Not finished: 5 of 12" in (tmp_path / "report.html").read_text()


@pytest.fixture
def finished(llama, story, tmp_path):
    tiny.finetune(llama, story, tmp_path / "run")
    return tmp_path / "run"


def test_the_same_command_again_changes_nothing_even_if_the_data_moved(llama, story, finished, tmp_path):
    before = (finished / "metrics.jsonl").read_bytes()
    assert tiny.finetune(llama, shutil.copy(story, tmp_path / "moved.txt"), finished).steps == 4
    assert meshwright.train(finished / "config.json", out=finished, cpu_devices=1).steps == 4
    assert (finished / "metrics.jsonl").read_bytes() == before


def test_no_run_is_overwritten_unasked(llama, gpt2, story, finished, tmp_path):
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    (tmp_path / "other.txt").write_text(tiny.prose(600, seed=1))
    for arguments, options, message in [
        ((llama, story), {"lr": 0.002}, "optimizer.lr was 0.001 and is now 0.002"),
        ((llama, tmp_path / "other.txt"), {}, "the data has changed"),
        ((gpt2, story), {}, "the model has changed"),
        ((finished, story), {"overwrite": True}, "both read and written"),
        ((llama, tmp_path / "absent.txt"), {"overwrite": True}, "no file"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny.finetune(*arguments, finished, **options)
    assert before == {path: path.read_bytes() for path in before}
    (finished / "notes.txt").write_text("mine")
    assert tiny.finetune(llama, story, finished, steps=2, overwrite=True).steps == 2
    assert RunFolder(finished).checkpoints.steps() == [2]
    assert (finished / "notes.txt").exists()


def test_a_resume_refuses_a_validation_path_that_changes_what_is_trained(llama, story, tmp_path, monkeypatch):
    (other := tmp_path / "other.txt").write_text(tiny.prose(100, seed=1))
    held_out = {"data.validation_fraction": 0.2}
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_step(patch, 3, crash)
        tiny.finetune(llama, story, tmp_path / "run", held_out, checkpoint_every=2)
    with pytest.raises(InputError, match="number of training examples has changed"):
        tiny.finetune(llama, story, tmp_path / "run", held_out | {"data.validation_path": str(other)})


def test_overwrite_spares_the_work_of_the_same_launch(command, tmp_path):
    line = "finetune MODEL STORY --out run --steps 2 --seq-len 32 --cpu-devices 1 --set samples.max_tokens=0"
    reports = [command(f"{line} --overwrite --job-id {job}")[2] for job in ("a", "a", "b")]
    assert ["taken all its steps already" in each for each in reports] == [False, True, False]


def test_a_folder_of_other_files_or_in_use_is_refused(llama, story, tmp_path):
    with pytest.raises(InputError, match="is not a run"):
        tiny.finetune(llama, story, story.parent, overwrite=True)
    with RunFolder(tmp_path).claimed(), pytest.raises(InputError, match="Another process"):
        tiny.finetune(llama, story, tmp_path)


def test_a_damaged_checkpoint_or_a_newer_format_is_named(finished):
    for path in (finished / "checkpoints").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(MeshwrightError, match=r"checkpoints/4 cannot be read"):
        meshwright.load(finished).logprobs("a lamp")
    tiny.edit_json(finished / "config.json", format_version=2)
    with pytest.raises(InputError, match="format version 2"):
        meshwright.load(finished)


def test_a_lora_run_is_a_model_and_notices_a_changed_base(story, tmp_path):
    base = tiny.save_model(tmp_path / "base", tiny.LLAMA)
    held_out = {"data.validation_fraction": 0.1}
    first = tiny.finetune(base, story, tmp_path / "first", held_out, lora=2, lr=1e-2)
    second = tiny.finetune(tmp_path / "first", story, tmp_path / "second", held_out | {"compute.scan": True})
    assert second.validation_loss_before == pytest.approx(first.validation_loss, abs=1e-4)
    assert first.validation_loss < first.validation_loss_before - 0.05
    tiny.save_model(base, tiny.LLAMA, edit=lambda weights: weights["final_norm.weight"].fill(2))
    with pytest.raises(InputError, match="whose weights have changed"):
        meshwright.load(tmp_path / "first").logprobs("a lamp")


def test_weights_and_biases_gets_every_step(llama, story, tmp_path):
    pytest.importorskip("wandb")
    tiny.finetune(llama, story, tmp_path, {"wandb_project": "tests"})
    (log,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode() in log.read_bytes() for loss in tiny.metrics(tmp_path))


def test_naming_the_usual_method_resumes_the_same_run(llama, story, tmp_path):
    first = tiny.finetune(llama, story, tmp_path, steps=1)
    assert tiny.finetune(llama, story, tmp_path, {"method": "sft"}, steps=1) == first
    assert json.loads((tmp_path / "config.json").read_text())["method"] is None
