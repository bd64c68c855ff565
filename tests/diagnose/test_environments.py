"""`doctor` on environments that are really broken, and its commands run to repair them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

pytestmark = pytest.mark.installs
# These releases have wheels for Python 3.9 to 3.12.
SOUND = ["jax==0.4.30", "jaxlib==0.4.30", "numpy==1.26.4", "scipy==1.12.0", "ml_dtypes==0.4.1"]
PYTHON = sys.executable if sys.version_info < (3, 13) else "3.12"


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(uv.find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # The suite's are for another jaxlib.

    def make(*changes):
        subprocess.run(["uv", "venv", "--quiet", "--python", PYTHON, tmp_path / "env"], check=True)
        install = ["uv", "pip", "install", "--quiet", "--python", tmp_path / "env/bin/python"]
        subprocess.run([*install, *SOUND], check=True)
        if changes:
            subprocess.run([*install, "--no-deps", *changes], check=True)
        return next((tmp_path / "env").glob("lib/*/site-packages"))

    yield make
    shutil.rmtree(tmp_path / "env")


def replace(path, content):
    path.unlink()  # It is a link into uv's cache.
    path.write_bytes(content)


def examine(command, options=""):
    status, out, _ = command(f"doctor --python env --json {options}")
    return status, json.loads(out)


def names_and_repairs(command, cause, *evidence, options=""):
    status, checkup = examine(command, options)
    first = checkup["findings"][0]
    assert (status, first["id"]) == (1, cause), checkup
    assert all(part in " ".join([first["title"], *first["evidence"]]) for part in evidence), first
    subprocess.run(first["command"], shell=True, check=True)
    status, checkup = examine(command)
    assert (status, checkup["findings"], checkup["computed"]) == (0, [], "4 x cpu (simulated)")


def test_jax_and_jaxlib_from_different_releases(build, command):
    build("jaxlib==0.4.25")
    names_and_repairs(command, "jax-jaxlib-mismatch", "jax 0.4.30 needs jaxlib", "jaxlib 0.4.25 is installed")


def test_a_chex_from_before_this_jax(build, command):
    build("chex==0.1.7", "absl-py", "toolz", "dm-tree", "typing_extensions")
    names_and_repairs(command, "removed-jax-api", "chex and JAX", "chex 0.1.7", "jax 0.4.30")


def test_the_pins_of_explain_repair_a_program(build, command):
    build("chex==0.1.7", "absl-py", "toolz", "dm-tree", "typing_extensions")
    program = ["env/bin/python", "-c", "import chex; chex.assert_equal(1, 1)"]
    Path("log").write_text(subprocess.run(program, capture_output=True, text=True).stderr)
    finding = json.loads(command("explain log --python env --json")[1])["findings"][0]
    assert finding["cause"].startswith("chex 0.1.7 uses jax.") and "JAX 0.4.30 is newer" in finding["cause"]
    subprocess.run(finding["command"], shell=True, check=True)
    subprocess.run(program, check=True)


def test_numpy_2_under_an_old_jaxlib(build, command):
    build("jax==0.4.25", "jaxlib==0.4.25", "numpy==2.0.2")
    names_and_repairs(command, "numpy-abi-mismatch", "numpy 2.0.2", "jaxlib 0.4.25", "fails: ")


def test_a_library_that_crashes_on_import(build, command):
    library = build() / "jaxlib/xla_extension.so"
    with library.open("rb") as file:
        replace(library, file.read(2**20))  # As a full disk leaves it.
    names_and_repairs(command, "crash", "import jax crashes", "xla_client.py")


def test_an_import_that_hangs(build, command):
    replace(build() / "jaxlib/version.py", b"import threading\nthreading.Event().wait()\n")
    names_and_repairs(command, "hang", "import jax hangs", "jaxlib/version.py", options="--timeout 4")


def test_an_illegal_instruction_and_a_file_that_hides_jax(build, command):
    start = build() / "jaxlib/__init__.py"
    Path("jax.py").write_text("answer = 42\n")
    names_and_repairs(command, "shadowed", "hides jax")
    replace(start, b"import signal\nsignal.raise_signal(signal.SIGILL)\n")
    (finding,) = examine(command)[1]["findings"]
    assert (finding["id"], "AVX" in finding["cause"]) == ("cpu-lacks-instructions", True)
