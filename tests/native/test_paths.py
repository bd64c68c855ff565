"""The native and the plain path, and how a machine comes to take one."""

import collections
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.kernels import compiling, native
from meshwright.native import build
from meshwright.registry import deploy
from tests.support import tiny
from tests.support.native import executions
from tests.support.references import TOKENS


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    """As in a process that has not yet looked for the kernels, with an empty cache."""
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(build.SWITCH, raising=False)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "", "there is no C++ compiler"),
        ("CXX", "no-such-compiler", "no-such-compiler does not run"),
        ("MESHWRIGHT_CXXFLAGS", "-march=abacus", "does not work"),
        ("MESHWRIGHT_CXXFLAGS", "-march=native -Wfatal-errors -ffast-math", "could not compile"),
    ],
)
def test_without_a_working_compiler_there_is_a_note_and_doctor_agrees(
    unloaded, variable, value, reason, monkeypatch, capsys
):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert not native.in_use("cpu")
    assert reason in capsys.readouterr().err
    assert build.describe().startswith("plain XLA") and reason in build.describe()


def test_a_damaged_library_is_not_taken_for_a_compiled_one(monkeypatch, tmp_path):
    executions()
    shutil.copytree(build.Build.find().compile().parent, tmp_path / "kernels")
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    found = build.Build.find()
    assert found.is_compiled()
    found.library.write_bytes(found.library.read_bytes()[:100_000])
    assert not found.is_compiled() and build.describe().endswith("at first use")


def test_flags_for_another_processor_or_with_an_open_quote_are_refused(unloaded, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CXXFLAGS", "-D__AVX512VNNI__ -D__aarch64__")
    assert "this processor does not have" in build.describe()
    monkeypatch.setenv("MESHWRIGHT_CXXFLAGS", '"-O2')
    with pytest.raises(InputError, match="MESHWRIGHT_CXXFLAGS"):
        build.describe()


def test_describing_writes_nothing_and_the_switch_is_checked(unloaded, tmp_path, monkeypatch):
    assert build.describe().endswith("at first use") and not (tmp_path / "cache").exists()
    monkeypatch.setenv("CXXFLAGS", "-march=nocona")
    assert build.describe().startswith("native")
    monkeypatch.setenv(build.SWITCH, "Plain")
    assert not native.in_use("cpu") and "asks" in build.describe()
    monkeypatch.setenv(build.SWITCH, "fast")
    with pytest.raises(InputError, match="MESHWRIGHT_KERNELS"):
        native.in_use("cpu")


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 2e-5), ("int8", 1e-3), ("int4", 1e-3)])
def test_both_paths_give_the_same_probabilities(llama, quantize, tolerance, monkeypatch):
    executions()
    assert deploy(llama).placement.execution.native
    fast = meshwright.load(llama, quantize=quantize).logprobs(TOKENS[:40])
    monkeypatch.setenv(build.SWITCH, "plain")
    assert not deploy(llama).placement.execution.native
    np.testing.assert_allclose(meshwright.load(llama, quantize=quantize).logprobs(TOKENS[:40]), fast, atol=tolerance)


def test_a_run_resumes_exactly_on_its_own_path_and_closely_on_the_other(llama, story, tmp_path, monkeypatch):
    executions()

    def train(path):
        monkeypatch.setenv(build.SWITCH, path)
        settings = {"keep_checkpoints": 3, "samples.max_tokens": 0}
        options = {"steps": 6, "checkpoint_every": 2, "seq_len": 64, "batch_size": 4, "lr": 1e-2, "cpu_devices": 1}
        meshwright.finetune(llama, story, out=tmp_path, settings=settings, **options)
        return tiny.metrics(tmp_path)

    def resumed(path, after):
        for step in range(after + 2, 7, 2):
            (tmp_path / "checkpoints" / str(step)).rename(tmp_path / f"dropped-{path}-{after}-{step}")
        return train(path)

    unbroken = train("native")
    assert resumed("native", after=2) == unbroken
    moved = resumed("plain", after=2)
    assert moved != unbroken and moved == pytest.approx(unbroken, abs=1e-4)
    assert resumed("native", after=4) == pytest.approx(unbroken, abs=1e-4)


@pytest.mark.slow
def test_a_second_process_traces_nothing_and_survives_a_damaged_program(llama, tmp_path):
    executions()
    script = f"""
import meshwright
from meshwright.models.decoder.model import Decoder
embed = Decoder.embed
Decoder.embed = lambda *arguments: print("traced") or embed(*arguments)
print(meshwright.load({str(llama)!r}).generate({TOKENS[:40]}, temperature=0, max_tokens=5).logprobs)
"""
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}

    def run():
        command = [sys.executable, "-c", script]
        output = subprocess.check_output(command, env=variables | {"MESHWRIGHT_CACHE": str(tmp_path)}, text=True)
        return "traced" in output, output.splitlines()[-1]

    traced, reply = run()
    assert traced and run() == (False, reply)
    for file in (tmp_path / "programs").iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    assert (run(), run()) == ((True, reply), (False, reply))


def test_programs_that_differ_in_one_setting_are_not_taken_for_each_other(llama, story, tmp_path, monkeypatch):
    executions()
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiling, "_stores", lambda execution: True)
    monkeypatch.setattr(compiling, "_remembered", collections.OrderedDict())
    changes = [{}, {"dropout": 0.5}, {"z_loss": 0.1}, {"optimizer.beta1": 0.1}, {"lora.alpha": 64}]
    results = [
        tiny.finetune(llama, story, tmp_path / str(index), each | {"samples.max_tokens": 0}, lora=2, lr=1e-2).loss
        for index, each in enumerate(changes)
    ]
    assert len(set(results)) == len(list((tmp_path / "programs").iterdir())) == len(changes)


def test_source_that_changes_under_a_process_names_no_program(tmp_path, monkeypatch):
    assert compiling._source_digest.__wrapped__()
    monkeypatch.setattr(compiling, "_PACKAGE", tmp_path)
    assert compiling._source_digest.__wrapped__() is None
    (tmp_path / "new.py").touch()
    assert compiling._source_digest.__wrapped__() is None
