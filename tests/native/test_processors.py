"""The kernels as other compilers and processors build them, and under the sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright.native.build import FLAGS, SOURCES

pytestmark = pytest.mark.slow
CHECK = Path(__file__).with_name("check.cc")


def require(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {missing[0]}")


def checked(tmp_path, compiler, flags, launcher=()):
    require(compiler, *launcher[:1])
    program = tmp_path / "check"
    subprocess.run([compiler, *FLAGS, *flags.split(), "-I", SOURCES, CHECK, "-o", program], check=True)
    ran = subprocess.run([*launcher, program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize(
    ("compiler", "flags", "launcher"),
    [
        ("g++", "-march=native -O1 -fsanitize=address,undefined -fno-sanitize-recover=all", ()),
        (
            "g++",
            "-march=native -O1 -fsanitize=thread",
            ("setarch", "-R"),
        ),  # It cannot run in every randomised address space.
        ("clang++", "-march=native", ()),
    ],
)
def test_here(tmp_path, compiler, flags, launcher):
    assert "lanes" in checked(tmp_path, compiler, flags, launcher)


def test_neon_emulated(tmp_path):
    assert checked(tmp_path, "aarch64-linux-gnu-g++", "-static", ["qemu-aarch64"]) == "4 lanes\n"


@pytest.mark.parametrize("processor", ["cascadelake", "alderlake"])
def test_vnni_compiles(processor):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86 processor")
    require("g++")
    assembly = subprocess.run(
        ["g++", *FLAGS, f"-march={processor}", "-S", "-I", SOURCES, CHECK, "-o", "-"], capture_output=True, check=True
    )
    assert b"vpdpwssd" in assembly.stdout


def test_the_property_tests_run_clean_under_address_sanitizer():
    require("g++")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "CXX": "g++",
        "MESHWRIGHT_CXXFLAGS": "-march=native -O1 -fsanitize=address",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",  # Python frees little at its exit.
    }
    tests = [Path(__file__).parents[1] / f"kernels/test_{name}.py" for name in ("native", "delta", "experts")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "-p",
        "no:cacheprovider",
        "--strict-skips",
        "-k",
        "native",
        *tests,
    ]
    ran = subprocess.run(command, env=os.environ | sanitized, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-2000:] + ran.stderr[-4000:]
