"""`plan`'s arithmetic. tests/tpu compares it with the compiler."""

import json

import pytest

from meshwright.parallel.topology import find_target

GPTJ_WEIGHTS = 6_050_882_784  # As transformers counts them.


def plan(command, line):
    status, out, err = command(f"plan {line} --json")
    assert status == 0, err
    return json.loads(out)


def test_gptj_on_a_v3_8(command):
    result = plan(command, "gptj-6b --on v3-8")
    assert (result["fits"], result["method"]) == (True, "estimate")
    assert result["mesh"] == {"data": 1, "fsdp": 8, "model": 1}
    assert result["parameters"] == pytest.approx(GPTJ_WEIGHTS, rel=1e-4)
    assert result["parts"]["optimizer"] == pytest.approx(8 * GPTJ_WEIGHTS / 8, rel=0.01)
    assert sum(result["parts"].values()) == result["bytes_per_device"] < result["limit_bytes"]
    # Two gathers and a scatter of bfloat16 weights, and six operations a weight and token on 4 chips of 123 TFLOP/s.
    assert result["traffic_bytes"]["fsdp"] == pytest.approx(3 * 2 * GPTJ_WEIGHTS * 7 / 8, rel=0.01)
    assert result["min_step_seconds"] == pytest.approx(6 * GPTJ_WEIGHTS * 16 * 2048 / 492e12, rel=0.05)
    again = plan(command, f"gptj-6b {' '.join(result['settings'])} --on v3-8")
    assert again == result


def test_what_does_not_fit_says_what_would(command):
    status, out, _ = command("plan gptj-6b --on v2-8")
    assert (status, "does not fit" in out, "--lora" in out) == (0, True, True)
    assert plan(command, "gptj-6b --on v2-8 --lora 16")["fits"]


def test_a_model_folder_on_gpus(command):
    result = plan(command, "MODEL --on h100x2 --batch-size 4 --seq-len 64 --mesh data=2")
    assert (result["fits"], result["batch_size"], result["seq_len"], result["mesh"]["data"]) == (True, 4, 64, 2)


@pytest.mark.parametrize(
    ("name", "devices"),
    [("v3-8", 8), ("V4-8", 4), ("v5litepod-16", 16), ("v5p-128", 64), ("tpu7x-8", 8), ("8 x H100", 8), ("rtx4090", 1)],
)
def test_how_many_devices_a_name_means(name, devices):
    assert find_target(name).num_devices == devices


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gptj-6b --on v3-9", "8, 16"),
        ("gptj-6b --on h10x8", "h100x8"),
        ("gptj-6b --on h100x8 --compile", "Leave out --compile"),
        ("gptj-6b --on v3-8 --mesh data=3", "3 devices"),
        ("gptj-6b --on v3-8 batch_sise=2", "batch_size"),
        ("--on v3-8", "needs a config"),
    ],
)
def test_bad_input(command, line, message):
    status, _, err = command(f"plan {line}")
    assert (status, message in err) == (2, True), err
