"""What holds for every method: any mesh, several hosts, exact resuming, and a run that the other commands open."""

import dataclasses
import signal
import subprocess

import numpy as np
import pytest

import meshwright
from meshwright.config.load import finetune_config
from meshwright.training.planner import Planner
from tests.support import references, steps, tiny
from tests.support.hosts import MESHWRIGHT, on_hosts, wait_for
from tests.support.post_training import PROMPTS, REWARDS, final_weights, long_pairs, save_moved
from tests.support.setups import abstract_task

pytestmark = pytest.mark.slow
QUIET = "--lr 1e-3 --platform cpu --set samples.max_tokens=0 --set data.validation_fraction=0"
GRPO = "--method grpo --reward rewards.py:vowels --batch-size 8 --set grpo.group_size=4 --set reward.max_tokens=12"
METHODS = {
    "dpo": "pairs.jsonl --batch-size 6",
    "kto": "pairs.jsonl --batch-size 6 --lora 4 --set preference.loss=kto",
    "grpo": f"prompts.jsonl {GRPO} --set grpo.kl=0.1 --set grpo.iterations=2",
    "distill": "story.txt --teacher teacher --batch-size 4 --seq-len 32",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    tiny.write_jsonl(folder / "pairs.jsonl", long_pairs(12))
    tiny.write_jsonl(folder / "prompts.jsonl", PROMPTS)
    (folder / "story.txt").write_text(tiny.prose(600))
    (folder / "rewards.py").write_text(REWARDS)
    tiny.save_model(folder / "model", tiny.LLAMA)
    save_moved(folder / "teacher", tiny.LLAMA, distance=0.1)
    return folder


@pytest.fixture
def train(command, folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(method, out, more="--cpu-devices 1"):
        status, _, log = command(line(method, out, more))
        assert status == 0, log
        return folder / out

    return run


def line(method, out, more):
    return f"finetune model {METHODS[method]} --steps 8 --out {out} {QUIET} {more}"


def distance(one, other):
    first, second = final_weights(one), final_weights(other)
    return max(np.abs(first[name] - second[name]).max() for name in first)


@pytest.mark.parametrize(
    ("method", "mesh"),
    [
        ("dpo", "data=2,fsdp=2,context=2"),
        ("kto", "fsdp=4,model=2"),
        ("grpo", "data=2,fsdp=2,model=2"),
        ("distill", "fsdp=2,model=2,context=2"),
    ],
)
def test_eight_devices_follow_one(train, method, mesh, record_property):
    one = train(method, f"{method}-one")
    eight = train(method, f"{method}-eight", f"--mesh {mesh}")
    error = max(
        np.abs(np.subtract(*(tiny.metrics(each, key) for each in (one, eight)))).max() for key in ("loss", "grad_norm")
    )
    record_property("error", float(error))
    assert error < 1e-4 and len(set(tiny.metrics(one, "grad_norm"))) == 8
    assert tiny.metrics(one, "reward") == tiny.metrics(eight, "reward")


@pytest.mark.parametrize("method", ["dpo", "grpo", "distill"])
def test_after_kill_9_a_run_ends_with_an_unbroken_ones_weights(train, folder, method):
    more = "--cpu-devices 1 --checkpoint-every 2"
    unbroken = train(method, f"{method}-one")
    checkpoints = folder / f"{method}-killed" / "checkpoints"
    with subprocess.Popen([*MESHWRIGHT, *line(method, f"{method}-killed", more).split()], cwd=folder) as process:
        wait_for((checkpoints / "2").exists, process)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (checkpoints / "8").exists()
    resumed = train(method, f"{method}-killed", more)
    assert distance(resumed, unbroken) == 0 < distance(unbroken, folder / "model")


def test_two_hosts_follow_one(train, folder):
    lines = [line(method, f"{method}-hosts", "--mesh fsdp=2") for method in ("dpo", "grpo")]
    for status, _, log in on_hosts(lines, lines, folder=folder):
        assert status == 0, log
    for method in ("dpo", "grpo"):
        one = tiny.metrics(train(method, f"{method}-one"), "grad_norm")
        np.testing.assert_allclose(tiny.metrics(folder / f"{method}-hosts", "grad_norm"), one, atol=1e-4)


@pytest.mark.parametrize("family", ["granite-moe", "lfm2"])
def test_experts_and_hybrids_learn_from_rewards(family, tmp_path):
    model = references.small_model(tmp_path / "model", family)
    settings = {"grpo.group_size": 4, "reward.max_tokens": 4, "data.chat": False, "grpo.kl": 0.1}
    options = {"method": "grpo", "reward": "pattern:[aeiou]{2}|e", "batch_size": 8, "lora": 2, "steps": 3}
    run = tiny.finetune(model, PROMPTS, tmp_path / "run", settings, **options).run
    first, *later = tiny.metrics(run, "kl")
    assert first == pytest.approx(0, abs=1e-9) and later[-1] > 1e-9
    assert len(meshwright.load(run, cpu_devices=1).generate("the", max_tokens=2, temperature=0).tokens) <= 2


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({"method": "dpo", "lora.rank": 4, "lora.dropout": 0.1}, "tpu"),
        ({"method": "dpo", "preference.loss": "kto"}, "cuda"),
        ({"method": "grpo", "grpo.kl": 0.1, "grpo.iterations": 2, "reward.max_tokens": 8}, "tpu"),
        ({"method": "distill", "distill.teacher": "model"}, "cuda"),
    ],
)
def test_each_step_lowers_for_accelerators(folder, monkeypatch, settings, target):
    monkeypatch.chdir(folder)
    fixed = {"mesh": "fsdp=2", "compute.dtype": "bfloat16", "compute.micro_batch_size": 2, "compute.scan": True}
    planner = Planner(abstract_task(finetune_config("model", ["unread"], {}, fixed | settings)), steps.cpus(2))
    program = planner.program(planner.candidates[0])
    execution = dataclasses.replace(program.execution, platform=target.replace("cuda", "gpu"), native=False)
    text = dataclasses.replace(program, execution=execution).lower(target).as_text()
    assert "stablehlo.while" in text and "meshwright_" not in text
