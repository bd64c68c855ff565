"""`doctor` on this environment, on made-up package lists, and on a mock tree of /dev, /proc and /sys."""

import json
import os
import subprocess
import sys

import pytest

from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.doctor import examine
from meshwright.diagnose.machine import Machine
from meshwright.diagnose.machine_checks import check_machine
from meshwright.diagnose.package_checks import check_packages


def environment(listed, requires=()):
    """The first package has the requirements."""
    distributions = [
        {"name": name, "version": version, "folder": f"/site{index}", "python": "", "requires": requires * (not index)}
        for index, (name, version) in enumerate(each.split("==") for each in listed.split())
    ]
    facts = {"executable": "/my env/python", "python": "3.10.4", "system": "Linux", "machine": "x86_64"}
    return Environment(facts | {"distributions": distributions, "origins": {"pip": "/site/pip"}})


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Machine(root, user=os.geteuid())


def found(machine, packages="jax==0.6.2", **variables):
    faults = check_machine(machine, environment(packages), variables)
    return {each.id: each for each in faults if each.id != "disk-full"}


def test_this_environment_is_well_and_its_report_keeps_no_secret(command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "sesame-open-123")
    monkeypatch.setenv("TPU_NOTE", "sesame-open-123 https://me:hunter22@example.org/x --api-key=abcdef")
    monkeypatch.setenv("NCCL_SECRET", "swordfish")
    status, out, _ = command("doctor --report")
    assert (status, "All is well" in out, "all-reduce on" in out, "example.org/x" in out) == (0, True, True, True), out
    assert not [secret for secret in ("sesame", "hunter22", "abcdef", "swordfish") if secret in out]


def test_a_python_that_is_absent_or_does_not_start(command):
    assert command("doctor --python absent")[0] == 2
    status, out, _ = command("doctor --python /bin/false --json")
    assert (status, json.loads(out)["findings"][0]["id"]) == (1, "python-broken")


@pytest.mark.parametrize(
    ("listed", "requires", "cause", "pins"),
    [
        ("jax==0.2.12 jaxlib==0.1.57", (), "jax-jaxlib-mismatch", "jax==0.2.12 jaxlib==0.1."),
        ("jax==0.4.13", (), "jaxlib-missing", "jaxlib==0.4.13 -f"),
        ("jax==0.6.2 jaxlib==0.6.2 jax-cuda12-plugin==0.5.3", (), "cuda-plugin-mismatch", "jax[cuda12]==0.6.2"),
        ("jax==0.6.2 jaxlib==0.6.2 libtpu==0.0.10", (), "libtpu-mismatch", "jax[tpu]==0.6.2"),
        ("jax==0.6.2 jaxlib==0.6.2 jax==0.4.30", (), "shadowed", "uninstall --yes jax"),
        ("tensorflow==2.6.0 keras==2.7.0", (), "keras-tensorflow-mismatch", "keras==2.6.*"),
        ("tensorflow==2.19.0 keras==2.15.0", ("keras>=3.5",), "keras-tensorflow-mismatch", "keras>=3.5"),
        ("torch-xla==2.8.0 torch==2.9.1+cpu", (), "torch-xla-torch-mismatch", "torch==2.8.*"),
        ("flax==0.12.0 jax==0.6.2 jaxlib==0.6.2", ("jax>=0.7.1",), "version-conflict", "flax jax==0.6.2"),
    ],
)
def test_packages_that_do_not_fit(listed, requires, cause, pins):
    (fault,) = check_packages(environment(listed, requires))
    assert (fault.id, pins in fault.command) == (cause, True), fault
    assert fault.command.startswith("'/my env/python' -m pip")


def test_a_requirement_for_another_python_or_an_extra_is_none():
    requires = ("jax>=9; python_version >= '3.12'", "jaxlib>=9; extra == 'all'")
    assert check_packages(environment("flax==0.10.0 jax==0.6.2 jaxlib==0.6.2", requires)) == []


def test_a_held_tpu_names_its_holder_which_is_left_alone(tmp_path):
    machine = tree(tmp_path, {"dev/accel0": "", "tmp/libtpu_lockfile": ""})
    (tmp_path / "proc").symlink_to("/proc")
    with (tmp_path / "dev/accel0").open() as device:
        holder = subprocess.Popen(["sleep", "120"], stdin=device)
    try:
        (fault,) = examine(sys.executable, 60, machine, {"PATH": os.environ["PATH"]}).findings
        assert (fault.id, fault.command, holder.poll()) == ("tpu-in-use", f"kill {holder.pid}", None)
        assert "sleep 120" in fault.evidence[0] and "libtpu_lockfile" in fault.evidence[1]
    finally:
        holder.kill()
        holder.wait()
    assert list(found(machine)) == ["tpu-lock-file"]


def test_a_closed_tpu_is_told_from_a_held_one(tmp_path):
    tree(tmp_path, {"dev/accel0": ""})
    (tmp_path / "dev/accel0").chmod(0o600)
    assert found(Machine(tmp_path, user=os.geteuid())) == {}
    (fault,) = found(Machine(tmp_path, user=os.geteuid() + 1, groups=())).values()
    assert (fault.id, "mode 600" in fault.evidence[0]) == ("tpu-device-denied", True)


DRIVER = {"dev/nvidia0": "", "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15"}


def test_the_driver_against_cuda_and_the_cpus_features(tmp_path):
    machine = tree(tmp_path, DRIVER)
    assert found(machine, "jax==0.7.2 jax-cuda12-plugin==0.7.2") == {}
    assert "jax[cuda12]==0.7.2" in found(machine, "jax==0.7.2 jax-cuda13-plugin==0.7.2")["driver-too-old"].command
    assert list(found(tree(tmp_path, {"proc/cpuinfo": "flags\t: sse2 sse4_2\n"}))) == ["cpu-lacks-instructions"]


@pytest.mark.parametrize(("product", "is_too_old"), [("0x1db4", True), ("0x1eb8", False)], ids=["V100", "T4"])
def test_cuda_13_has_no_code_for_a_gpu_from_before_turing(tmp_path, product, is_too_old):
    card = {"vendor": "0x10de", "device": product, "class": "0x030200"}
    files = {name: text.replace("550", "580") for name, text in DRIVER.items()}
    machine = tree(tmp_path, files | {f"sys/bus/pci/devices/0/{name}": text for name, text in card.items()})
    faults = found(machine, "jax==0.7.2 jax-cuda13-plugin==0.7.2").values()
    assert ["jax[cuda12]==0.7.2" in each.command for each in faults] == [True] * is_too_old
    assert machine.runs_cuda_13 != is_too_old


@pytest.mark.parametrize(
    ("name", "value"), [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", ""), ("JAX_DISABLE_JIT", "True")]
)
def test_variables_that_mislead(tmp_path, name, value):
    assert found(tree(tmp_path, DRIVER), **{name: value})["misleading-variable"].command == f"unset {name}"


def test_a_gpu_that_jax_does_not_use(tmp_path):
    checkup = examine(sys.executable, 60, tree(tmp_path, DRIVER), {"PATH": os.environ["PATH"]})
    if checkup.computed and "simulated" not in checkup.computed:
        pytest.skip("this machine's JAX has an accelerator")
    (fault,) = checkup.findings
    assert (fault.id, "jax[cuda12]" in fault.command) == ("cpu-fallback", True)
