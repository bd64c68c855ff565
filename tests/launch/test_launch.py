"""The supervisor on scripted hosts, Slurm's script, and Cloud TPU against a mock of gcloud."""

import json
import os
import shlex
import sys
import tarfile
from pathlib import Path

import pytest

from meshwright import InputError, MeshwrightError
from meshwright.launch import cloud_tpu, supervisor
from meshwright.launch.process import Process


def scripted(*attempts):
    """Each attempt is a shell script for each host."""
    commands, left = [], list(attempts)

    def start(command):
        commands.append(command)
        for index, script in enumerate(left.pop(0)):
            yield index, Process(["sh", "-c", script], {})

    return start, commands


def test_each_restart_has_the_same_job_id(capsys):
    start, commands = scripted(
        ["kill -9 $$", "sleep 200"], ["echo 'Training   1/9' >&2", "exit 1"], ["echo result", "echo hello >&2"]
    )
    assert supervisor.supervise(start, ["train", "--overwrite"], 2) == ["result"]
    assert commands == [["train", "--overwrite", "--job-id", commands[0][-1]]] * 3
    assert "[host 1] hello" in capsys.readouterr().err


def test_restarts_are_bounded_and_the_root_cause_is_told():
    hosts = ["echo 'RuntimeError: UNAVAILABLE: Socket closed' >&2; exit 1", "echo 'CUDA out of memory' >&2; exit 3"]
    with pytest.raises(MeshwrightError, match=r"after 1 restart\. The device ran out of memory(.|\n)*\[host 1\]"):
        supervisor.supervise(scripted(hosts, hosts)[0], [], 1)


def test_bad_input_is_not_tried_again():
    with pytest.raises(InputError, match=r"\[host 0\] No file.\nFix: Check it."):
        supervisor.supervise(scripted(["printf 'Error: No file.\\nFix: Check it.\\n' >&2; exit 2"])[0], [], 3)


def test_the_batch_script_keeps_words_as_words(command):
    words = ["finetune", "M", "my $data; rm.txt", "--out", "it's"]
    status, script, _ = command(f"launch --slurm --num-hosts 4 --sbatch=--gres=gpu:8 --dry-run -- {shlex.join(words)}")
    assert status == 0 and {"#SBATCH --nodes=4", "#SBATCH --gres=gpu:8"} <= set(script.splitlines())
    assert shlex.split(script.splitlines()[-1])[-5:] == words


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-- train x", "needs one of"),
        ("--local 2 -- serve x", "runs train"),
        ("--slurm --sbatch '--a\nrm x' --dry-run -- train x", "one of sbatch's options"),
        ("--tpu t -- train x", "zone"),
        ("--tpu t --zone z -- train x --out runs/a", "would be lost"),
        ("--tpu=--all --zone z -- train x", "not a TPU's"),
    ],
)
def test_bad_input(command, line, message):
    status, _, err = command(f"launch {line}")
    assert (status, message in err) == (2, True), err


GCLOUD = """
import json, pathlib, shutil, sys
verb, state = sys.argv[4], pathlib.Path("state")
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[4:]), file=calls)
if verb == "describe":
    if not state.exists():
        sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.describe) NOT_FOUND: Resource was not found")
    ends = [{"ipAddress": "192.0.2.1"}, {"ipAddress": "192.0.2.2"}]
    print(json.dumps({"state": state.read_text(), "networkEndpoints": ends, "acceleratorType": "v3-16", "runtimeVersion": "r"}))
    state.write_text(state.read_text().replace("CREATING", "READY"))
elif verb == "create":
    state.write_text("CREATING")
elif verb == "delete":
    state.unlink()
elif verb == "scp":
    shutil.copy(sys.argv[5], "sent.tar.gz")
elif "--host-id 1" in sys.argv[7] and not pathlib.Path("preempted").exists():
    pathlib.Path("preempted").touch()
    state.write_text("PREEMPTED")
    sys.exit(255)
elif "--host-id 0" in sys.argv[7]:
    print("finished")
"""  # noqa: E501


@pytest.fixture
def gcloud(command, tmp_path, monkeypatch):
    Path("gcloud").write_text(f"#!{sys.executable}{GCLOUD}")
    Path("gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(cloud_tpu, "_POLL_S", 0.01)
    return lambda: [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_a_preemptible_tpu_is_created_and_created_again(command, gcloud):
    Path("my.toml").write_text("steps = 1")
    line = "launch --tpu pod --tpu_region us-east1-d --type v3-16 --preemptible {} -- train my.toml --out gs://b/run"
    status, out, _ = command(line.format("--dry-run"))
    assert (status, Path("calls").exists()) == (0, False)
    assert [shlex.split(each)[4] for each in out.splitlines()] == ["create", "describe", "scp", "ssh", "ssh"]

    status, out, err = command(line.format(""))
    assert (status, out) == (0, "finished\n"), err
    changes = [call for call in gcloud() if call[0] in ("create", "delete")]
    assert [call[0] for call in changes] == ["create", "delete", "create"]
    assert {"--accelerator-type=v3-16", "--version=tpu-ubuntu2204-base", "--preemptible"} <= set(changes[0])
    assert sum("--coordinator 192.0.2.1:8482 --num-hosts 2" in " ".join(call) for call in gcloud()) == 4
    with tarfile.open("sent.tar.gz") as sent:
        assert {"files/my.toml", "code/meshwright/__main__.py"} <= set(sent.getnames())
        installed = {line.partition(b"==")[0] for line in sent.extractfile("requirements.txt") if b"==" in line}
    assert {b"jax[tpu]", b"pillow", b"av"} <= installed
    assert not [name for name in installed if name.startswith(b"meshwright")]  # It is sent, never fetched.


def test_no_tpu_is_deleted_unasked(command, gcloud):
    Path("state").write_text("READY")
    status, _, err = command("launch --tpu pod --zone z -- train x --out gs://b/run")
    assert (status, "is PREEMPTED" in err) == (1, True)
    assert not [call for call in gcloud() if call[0] in ("create", "delete")]
