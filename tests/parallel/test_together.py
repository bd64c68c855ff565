"""Several real processes as one run."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

import meshwright
from tests.support import tiny
from tests.support.hosts import MESHWRIGHT, QUICK, campaign, on_hosts, wait_for, workers


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_hosts_follow_one_process_on_every_kind_of_mesh(llama, story, tmp_path, record_property, count):
    tiny.finetune(llama, story, tmp_path / "alone", steps=6)
    axes = ("data", "fsdp", "model")
    lines = [f"finetune {llama} {story} {QUICK} --steps 6 --out {axis} --mesh {axis}={count}" for axis in axes]
    lines[1] += " --set optimizer.average_decay=0.9"  # Which copies weights that lie on several hosts.
    results = on_hosts(*[lines] * count, folder=tmp_path)
    assert [status for status, _, _ in results] == [0] * count, results
    assert ["Trained 6 steps" in output for _, output, _ in results] == [True] + [False] * (count - 1)
    error = np.abs(np.array([tiny.metrics(tmp_path / axis) for axis in axes]) - tiny.metrics(tmp_path / "alone")).max()
    record_property("loss", float(error))
    assert error < 1e-4
    assert len(list(tmp_path.glob("fsdp/tensorboard/*"))) == 1


@pytest.mark.slow
def test_samples_adapters_and_evaluation_on_two_hosts(llama, story, tmp_path):
    tune = f"finetune {llama} {story} --steps 2 --seq-len 32 --lora 2 --out run --mesh model=2 --platform cpu"
    score = f"eval run {story} --window 32 --json --platform cpu"
    (status, output, log), (other, _, _) = on_hosts(*[[tune, score, f"{score} --mesh model=2"]] * 2, folder=tmp_path)
    assert (status, other, "After training" in output) == (0, 0, True), log
    alone = meshwright.evaluate(tmp_path / "run", story, window=32, cpu_devices=1)
    scores = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    assert [(each["tokens"], each["loss"]) for each in scores] == [(alone.tokens, pytest.approx(alone.loss))] * 2


def test_a_host_that_differs_is_named(llama, story, tmp_path):
    (tmp_path / "other.txt").write_text(story.read_text().replace("keeper", "bell"))
    line = f"finetune {llama} {story} {QUICK} --steps 2 --out run"
    changes = [("1e-3", "2e-3"), (str(story), "other.txt"), (str(story), "absent.txt"), ("--out run", "--out mine")]
    results = on_hosts([line] * 4, [line.replace(*each) for each in changes], folder=tmp_path)
    assert [status for status, _, _ in results] == [2, 2]
    errors = [line for line in results[0][2].splitlines() if line.startswith("Error")]
    expected = ["optimizer.lr is 0.002 on host 1", "data's fingerprint", "no file or folder absent", "not the folder"]
    assert all(part in error and "host 1" in error for part, error in zip(expected, errors, strict=True)), errors
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_sigterm_saves_on_all_and_the_run_resumes_on_one_host(llama, story, tmp_path):
    tiny.finetune(llama, story, tmp_path / "alone", steps=300)
    line = f"launch --local 2 -- finetune {llama} {story} {QUICK} --steps 300 --out {tmp_path}/run --mesh fsdp=2"
    launcher = subprocess.Popen([*MESHWRIGHT, *line.split()], stderr=subprocess.PIPE, text=True)
    wait_for(lambda: (tmp_path / "run/metrics.jsonl").exists() and tiny.metrics(tmp_path / "run"), launcher)
    launcher.send_signal(signal.SIGTERM)
    log, step = launcher.communicate()[1], len(tiny.metrics(tmp_path / "run"))
    assert (launcher.returncode, log.count(f"saved at step {step}."), workers(tmp_path / "run")) == (1, 2, []), log
    tiny.finetune(llama, story, tmp_path / "run", steps=300)
    np.testing.assert_allclose(
        tiny.metrics(tmp_path / "run")[: step + 9], tiny.metrics(tmp_path / "alone")[: step + 9], atol=1e-4
    )


@pytest.mark.slow
def test_a_short_fault_campaign(llama, story, tmp_path):
    assert [name for name, _, _ in campaign(llama, story, tmp_path, 2, seed=0)] == ["SIGKILL", "SIGTERM"]


def test_hosts_end_with_a_launcher_that_is_killed(llama, story, tmp_path):
    line = f"launch --local 2 -- finetune {llama} {story} {QUICK} --steps 99999 --out {tmp_path}/run"
    launcher = subprocess.Popen([*MESHWRIGHT, *line.split()])
    wait_for(lambda: len(workers(tmp_path / "run")) == 2, launcher)
    launcher.kill()
    launcher.wait()
    wait_for(lambda: not workers(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["a changed byte", "a lost file"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(llama, story, tmp_path, capsys, damage):
    run, options = tmp_path / "run", {"steps": 4, "checkpoint_every": 2}
    tiny.finetune(llama, story, run, **options)
    losses = tiny.metrics(run)
    (run / "summary.json").write_text((run / "summary.json").read_text().replace('"after"', '"unfinished"'))
    file = max((run / "checkpoints/4").rglob("d/*"), key=lambda each: each.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data) if damage == "a changed byte" else file.unlink()
    shutil.copytree(run, tmp_path / "hopeless", ignore=shutil.ignore_patterns("2"))

    tiny.finetune(llama, story, run, **options)
    assert "DAMAGED CHECKPOINT" in capsys.readouterr().err
    assert tiny.metrics(run) == losses and len(list(run.glob("checkpoints/4.damaged*"))) == 1
    with pytest.raises(meshwright.MeshwrightError, match="no sound one"):
        tiny.finetune(llama, story, tmp_path / "hopeless", **options)
    assert (tmp_path / "hopeless/checkpoints/4").exists()
