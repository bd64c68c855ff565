"""`doctor --selftest`, and what a run does when a fused kernel does not compile."""

import dataclasses
import json

import jax
import pytest

from meshwright.kernels import native
from meshwright.kernels.attention import trial
from meshwright.kernels.tuning import speed_options
from meshwright.parallel.devices import Hardware, find_hardware
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from meshwright.selftest import checks, kernels, speeds, steps
from meshwright.training import planner
from tests.support import tiny
from tests.support.native import executions
from tests.support.steps import cpus
from tests.support.steps import planner as planner_for


@pytest.mark.slow
def test_it_passes_on_the_cpu(command):
    status, out, _ = command("doctor --selftest --json --cpu-devices 4")
    results = {each["name"]: each for each in json.loads(out)["selftest"]}
    assert (status, [each for each in results.values() if not each["passed"]]) == (0, [])
    assert sum(each["difference"] is not None for each in results.values()) == len(kernels.KERNELS) + 5
    assert "fsdp=2,model=2" in results["VATT step, float32"]["result"]
    assert "over 4 devices" in results["all-reduce speed"]["result"]


@pytest.mark.gpu
def test_it_passes_on_a_gpu():
    assert [each for each in checks.run_checks(find_hardware("gpu")) if not each.passed] == []


@pytest.mark.parametrize("wrong", ["attention", "attention_gradients"])
def test_it_fails_on_a_kernel_that_is_a_hundredth_out(command, monkeypatch, wrong):
    def planted(name, *arguments, **settings):
        results = call(name, *arguments, **settings)
        return jax.tree.map(lambda each: each * 1.01, results) if name == wrong else results

    executions()
    call = native.call
    monkeypatch.setattr(native, "call", planted)
    monkeypatch.setattr(kernels, "KERNELS", {name: kernels.KERNELS[name] for name in ("matmul", "encoder attention")})
    monkeypatch.setattr(steps, "FAMILIES", {})
    monkeypatch.setattr(speeds, "SPEEDS", {"crashing": lambda _: 1 / 0})
    status, out, _ = command("doctor --selftest --cpu-devices 1")
    verdicts = [line.split()[:2] for line in out.partition("## Self-test")[2].splitlines()[3:7]]
    assert verdicts == [["ok", "devices"], ["ok", "matmul,"], ["FAILED", "encoder"], ["FAILED", "crashing"]], out
    assert (status, out.endswith("2 of 4 passed.\n```\n")) == (1, True)


def test_a_kernel_and_options_that_do_not_compile_give_way(monkeypatch, capsys):
    """A CPU has no cuDNN, and knows none of a TPU's options."""
    monkeypatch.setattr(planner, "speed_options", lambda _: {"xla_tpu_overlap_compute_collective_tc": True})
    monkeypatch.setattr("meshwright.tasks.next_token.task.choose_kernel", lambda *_, **__: "cudnn")
    chosen = planner_for(tiny.LLAMA, 2, 32, {}, cpus(1))
    assert chosen.compile().program.execution.attention == chosen.attention == "blockwise"
    log = capsys.readouterr().err
    assert "cudnn attention did not compile" in log and "refused our speed options" in log

    with pytest.raises(Exception, match=r"(?i)cudnn"):
        planner_for(tiny.LLAMA, 2, 32, {"compute.attention": "cudnn"}, cpus(1)).compile()


def test_an_encoder_tries_its_kernel_first(capsys):
    plain = Execution(build_mesh(MeshShape(), jax.devices()[:1]), attention="plain")
    assert trial.compiles(dataclasses.replace(plain, attention="splash"), [64])  # In JAX's interpreter.
    assert not trial.compiles(dataclasses.replace(plain, attention="cudnn"), [64])
    assert "cudnn attention did not compile" in capsys.readouterr().err


def test_speed_options_suit_the_hardware_and_yield_to_the_users_flags(monkeypatch):
    def options(platform, kind, count):
        return speed_options(Hardware((None,) * count, platform, kind, 0))

    assert options("tpu", "TPU v6 lite", 1) == {"xla_tpu_scoped_vmem_limit_kib": 98304}
    assert options("tpu", "TPU v4", 4)["xla_enable_async_all_gather"] and not options("cpu", "cpu", 8)
    assert options("gpu", "NVIDIA H100", 8) == {"xla_gpu_enable_latency_hiding_scheduler": True}
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
    assert "xla_enable_async_all_gather" not in options("tpu", "TPU v4", 4)
