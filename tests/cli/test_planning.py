"""`plan`'s arithmetic. tests/tpu compares it with the compiler."""

import json
import math

import pytest

from meshwright.parallel.topology import find_target
from tests.support import tiny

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


@pytest.mark.parametrize(
    ("settings", "named", "unnamed"),
    [
        ("", ["--lora", "adafactor"], ["--quantize", "mesh", "compute."]),
        ("optimizer.name=adafactor --mesh fsdp=1", ["--lora", "leave mesh"], ["adafactor", "compute."]),
        ("--lora 8 compute.remat=none", ["--quantize int8", "compute.remat"], ["--lora", "adafactor", "mesh"]),
        ("--lora 8 --quantize int8", ["--quantize int4"], ["--lora", "int8"]),
    ],
)
def test_advice_names_no_setting_that_is_in_use(command, settings, named, unnamed):
    (advice,) = [note for note in plan(command, f"gptj-6b --on 4gb {settings}")["notes"] if "needs least" in note]
    assert [word for word in named + unnamed if word in advice] == named


def test_any_gpu_goes_by_its_memory(command):
    result, l4 = (plan(command, f"llama-1b --on {name}") for name in ("'RTX 3090 24GB x2'", "l4x2"))
    assert (result["target"], result["min_step_seconds"], result["mesh"]) == ("gpu-24gbx2", None, l4["mesh"])
    assert result["limit_bytes"] == pytest.approx(l4["limit_bytes"], rel=0.01)
    assert "Step" not in command("plan llama-1b --on gpu-24gbx2")[1]


def test_by_default_it_is_for_this_machine(command):
    result = plan(command, "MODEL --seq-len 32 --cpu-devices 2 --compile")
    assert (result["fits"], result["method"], result["dtype"]) == (True, "compiler", "float32")
    assert "2 CPU devices" in result["target"] and result["min_step_seconds"] > 0


def test_a_float32_step_is_bound_by_the_float32_peak(command):
    t4, a100 = (plan(command, f"gpt2-124m --on {name}") for name in ("t4", "a100"))
    assert t4["min_step_seconds"] / a100["min_step_seconds"] == pytest.approx(312 / 8.1)


def test_a_model_folder_on_gpus(command):
    result = plan(command, "MODEL --on h100x2 --batch-size 4 --seq-len 64 --mesh data=2")
    assert (result["fits"], result["batch_size"], result["seq_len"], result["mesh"]["data"]) == (True, 4, 64, 2)


def test_a_runs_mesh_gives_way_on_other_hardware(command, llama, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.prose(400))
    tiny.finetune(llama, tmp_path / "text.txt", tmp_path / "run", steps=1, lora=2, mesh="data=1")
    result = plan(command, f"{tmp_path / 'run'} --on h100x8")
    assert math.prod(result["mesh"].values()) == 8
    assert result["trained_parameters"] == 2 * 2 * (2 * 96 + 2 * 72 + 3 * 112)  # Layers, rank, and matrices' sides.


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
        ("gptj-6b --on v3-8 --mesh data=3", "3 devices, and v3-8 has 8"),
        ("gptj-6b --on v3-8 batch_sise=2", "batch_size"),
        ("--on v3-8", "needs a config"),
    ],
)
def test_bad_input(command, line, message):
    status, _, err = command(f"plan {line}")
    assert (status, message in err) == (2, True), err
