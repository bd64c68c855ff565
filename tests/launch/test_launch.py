"""The supervisor on scripted hosts, and Slurm's script."""

import shlex

import pytest

from meshwright import InputError, MeshwrightError
from meshwright.launch import supervisor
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
    assert supervisor.supervise(start, ["train", "--overwrite"], 2, {}) == ["result"]
    assert commands == [["train", "--overwrite", "--job-id", commands[0][-1]]] * 3
    assert "[host 1] hello" in capsys.readouterr().err


def test_restarts_are_bounded_and_the_root_cause_is_told():
    hosts = ["echo 'RuntimeError: UNAVAILABLE: Socket closed' >&2; exit 1", "echo 'CUDA out of memory' >&2; exit 3"]
    with pytest.raises(MeshwrightError, match=r"after 1 restart\. The device ran out of memory(.|\n)*\[host 1\]"):
        supervisor.supervise(scripted(hosts, hosts)[0], [], 1, {})


def test_restarts_are_counted_anew_while_the_job_gets_further():
    def resuming(step):
        return [f"echo 'Resuming   from step {step:,}' >&2; exit 1"]

    start, commands = scripted(["exit 1"], *map(resuming, (500, 1000, 1500, 1500, 1500)))
    with pytest.raises(MeshwrightError, match="after 1 restart"):
        supervisor.supervise(start, [], 1, {})
    assert len(commands) == 5


def test_bad_input_is_not_tried_again():
    with pytest.raises(InputError, match=r"\[host 0\] No file.\nFix: Check it."):
        supervisor.supervise(scripted(["printf 'Error: No file.\\nFix: Check it.\\n' >&2; exit 2"])[0], [], 3, {})


def test_the_batch_script_keeps_words_as_words(command):
    words = ["finetune", "M", "my $data; rm.txt", "--out", "it's"]
    status, script, _ = command(f"launch --slurm --num-hosts 4 --sbatch=--gres=gpu:8 --dry-run -- {shlex.join(words)}")
    assert status == 0 and {"#SBATCH --nodes=4", "#SBATCH --gres=gpu:8"} <= set(script.splitlines())
    assert shlex.split(script.splitlines()[-1])[-5:] == words


@pytest.mark.parametrize(
    ("options", "expected"),
    [("--sbatch=--gres=gpu:8", ["--cpus-per-gpu=4"]), ("", ["--exclusive"]), ("--sbatch=-c16", [])],
)
def test_the_batch_script_asks_for_cpus(command, options, expected):
    script = command(f"launch --slurm {options} --dry-run -- train x")[1]
    assert [word for word in script.split() if word.startswith(("--cpus", "--exclusive"))] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-- train x", "needs one of"),
        ("--local 2 -- serve x", "runs train"),
        ("--slurm --sbatch '--a\nrm x' --dry-run -- train x", "one of sbatch's options"),
        ("--tpu t -- train x", "zone"),
        ("--tpu t --zone z -- train x --out runs/a", "would be lost"),
        ("--tpu=--all --zone z -- train x", "not a TPU's"),
        ("--tpu t --zone z --type tpu7x-16 -- train x", "GKE"),
        ("--tpu t --zone z --queued --preemptible -- train x", "Use --spot"),
        ("--local 2 --spot -- train x", "are for --tpu"),
        ("--local 2 --secret NO_SUCH_VARIABLE -- train x", "is not set"),
    ],
)
def test_bad_input(command, line, message):
    status, _, err = command(f"launch {line}")
    assert (status, message in err) == (2, True), err
