"""The --debug-* switches."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tiny

SHORT = "--steps 1 --batch-size 2 --seq-len 16 --cpu-devices 1 --set samples.max_tokens=0"
SHORT += " --set data.validation_fraction=0"


def test_a_nan_is_traced_to_its_operation(command, llama, tmp_path):
    shutil.copytree(llama, "broken")
    weights = load_file("broken/model.safetensors")
    weights["model.norm.weight"][:] = np.finfo(np.float32).max
    save_file(weights, "broken/model.safetensors")
    assert "--debug-nans" in command(f"finetune broken STORY --out a {SHORT}")[2]
    status, _, err = command(f"finetune broken STORY --out b {SHORT} --debug-nans")
    assert (status, "The first nan came from" in err, "nn/head.py" in err) == (1, True, True), err


@pytest.mark.slow
def test_dumps_and_a_profile_are_written(llama, story, tmp_path):
    line = f"finetune {llama} {story} --out a {SHORT} --debug-hlo hlo --debug-profile trace"
    subprocess.run([sys.executable, "-m", "meshwright", *line.split()], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("hlo/*step*after_optimizations.txt")) and list(tmp_path.glob("trace/**/*.xplane.pb"))


@pytest.mark.slow
def test_without_jit_the_loss_is_the_same(command, tmp_path):
    for name, switch in (("a", ""), ("b", "--debug-no-jit")):
        status, _, err = command(f"finetune MODEL STORY --out {name} {SHORT} {switch}")
        assert status == 0, err
    np.testing.assert_allclose(tiny.metrics(tmp_path / "b"), tiny.metrics(tmp_path / "a"), rtol=1e-5)
