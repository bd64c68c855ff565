"""Runs whose files are damaged or lost, or whose disk is full."""

import errno
import shutil
import subprocess
import sys

import numpy as np
import pytest

import meshwright
from meshwright import InputError, MeshwrightError
from meshwright.store.run_folder import RunFolder
from meshwright.training.metrics import MetricsLog
from tests.support import images, tiny
from tests.support.folders import contents

OPTIONS = "--steps 4 --batch-size 4 --seq-len 32 --lr 1e-3 --checkpoint-every 2 --cpu-devices 1"
AGAIN = f"finetune MODEL STORY --out run {OPTIONS} --set samples.max_tokens=0 --set data.validation_fraction=0"


@pytest.fixture(scope="module")
def whole(llama, story, tmp_path_factory):
    return tiny.finetune(llama, story, tmp_path_factory.mktemp("runs") / "run", checkpoint_every=2).run


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def change_a_byte(checkpoint):
    """Of an array, where the store has no checksum of its own."""
    largest = max(checkpoint.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 0x40
    largest.write_bytes(content)


@pytest.mark.parametrize(
    "line",
    [
        "export run out",
        "export run/checkpoints/4 out",
        "generate run the",
        "eval run STORY",
        "serve run --port 0",
        "finetune run STORY --out out --steps 1 --batch-size 4 --seq-len 32 --cpu-devices 1",
    ],
)
def test_no_command_uses_a_checkpoint_with_a_changed_byte(command, run, line):
    change_a_byte(run / "checkpoints/4")
    status, _, errors = command(line)
    assert (status, "checkpoints/4 " in errors, "checkpoints/2" in errors) == (2, True, True), errors
    assert not (run.parent / "out").exists()


def test_nor_is_a_damaged_classifier_used(tmp_path):
    images.class_folders(tmp_path / "set", 5)
    run = images.train(tmp_path / "set", tmp_path / "run", {"steps": 1, "model.architecture.widths": [8, 64]}).run
    change_a_byte(run / "checkpoints/1")
    with pytest.raises(InputError, match="checkpoints/1 "):
        meshwright.predict(run, tmp_path / "set")


def test_a_run_whose_last_checkpoint_is_damaged_takes_those_steps_again(command, run, whole):
    change_a_byte(run / "checkpoints/4")
    status, _, errors = command(AGAIN)
    assert (status, "DAMAGED CHECKPOINT" in errors, "taken all its steps" in errors) == (0, True, False), errors
    assert tiny.metrics(run) == tiny.metrics(whole)
    np.testing.assert_array_equal(*(meshwright.load(each).logprobs("a lamp") for each in (run, whole)))


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "report.html"])
@pytest.mark.parametrize("content", [None, b"", b'{"step": 1, "lo', b"{}\n"], ids=["gone", "empty", "cut", "bare"])
def test_a_lost_log_costs_nothing_else(command, run, name, content):
    (run / name).unlink()
    if content is not None:
        (run / name).write_bytes(content)
    checkpoint = contents(run / "checkpoints/4")
    status, _, errors = command(AGAIN)
    assert status == 0, errors
    assert "Finished: 4 of 4 steps" in (run / "report.html").read_text()
    assert contents(run / "checkpoints/4") == checkpoint


def test_a_disk_with_no_room_for_a_checkpoint_is_refused_before_training(command, tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    status, _, errors = command(AGAIN)
    assert (status, "too full" in errors, (tmp_path / "run").exists()) == (1, True, False), errors


def test_a_disk_that_fills_gives_a_few_lines_and_the_run_resumes(command, tmp_path, whole, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "write", full)
        status, _, errors = command(AGAIN)
    assert (status, "Traceback" in errors) == (1, False), errors
    assert "No space left on device\nFix: Free some space" in errors
    assert command(AGAIN)[0] == 0
    assert tiny.metrics(tmp_path / "run") == tiny.metrics(whole)


def test_a_checkpoint_that_cannot_be_written_leaves_the_earlier_ones(run, monkeypatch):
    import orbax.checkpoint as ocp

    def full(*_, **__):
        raise ValueError("RESOURCE_EXHAUSTED: Error writing local file [OS error 28: No space left on device]" * 99)

    monkeypatch.setattr(ocp.AsyncCheckpointer, "save", full)
    checkpoints = RunFolder(run).checkpoints
    with pytest.raises(MeshwrightError, match="the disk is full"):
        checkpoints.save(6, {"step": np.int32(6)}, keep=1)
    assert checkpoints.steps() == [2, 4]


@pytest.mark.parametrize("name", ["6", "6.damaged-abcd"])
def test_a_linked_checkpoint_is_not_the_runs_to_delete(run, tmp_path, name):
    mine = shutil.copytree(run / "checkpoints/4", tmp_path / "mine")
    before = contents(mine)
    (run / "checkpoints" / name).symlink_to(mine)
    RunFolder(run).clear()
    assert contents(mine) == before


def test_a_file_with_a_checkpoints_name_is_kept_and_named(run, caplog):
    (run / "checkpoints/6").write_text("mine")
    checkpoints = RunFolder(run).checkpoints
    checkpoints.save(6, {"step": np.int32(6)}, keep=1)
    checkpoints.wait()
    (kept,) = (run / "checkpoints").glob("6.kept-*")
    assert kept.read_text() == "mine" and kept.name in caplog.text


FAILING_WRITE = """
import resource, signal, sys
import jax.numpy as jnp
from meshwright import MeshwrightError
from meshwright.store.run_folder import RunFolder
checkpoints = RunFolder(sys.argv[1]).checkpoints
state = {f"w{number}": jnp.ones(2**20) for number in range(40)}
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
try:
    checkpoints.save(6, state, keep=1)
    checkpoints.wait()
except MeshwrightError as error:
    print(error.problem)
"""


def test_a_write_that_fails_in_the_stores_threads_prints_no_traceback(run):
    done = subprocess.run([sys.executable, "-c", FAILING_WRITE, run], capture_output=True, text=True)
    assert "could not be written" in done.stdout and "Traceback" not in done.stderr


def test_a_checkpoint_that_was_copied_under_another_number_is_left_alone(run):
    mine = contents(shutil.copytree(run / "checkpoints/4", run / "checkpoints/1"))
    shutil.copytree(run / "checkpoints/4", run / "checkpoints/6")
    checkpoints = RunFolder(run).checkpoints
    assert checkpoints.steps() == [2, 4]
    checkpoints.save(6, {"step": np.int32(6)}, keep=1)
    checkpoints.wait()
    RunFolder(run).clear()
    assert [contents(each) for each in (run / "checkpoints").iterdir()] == [mine, mine]
