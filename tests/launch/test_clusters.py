"""Under a real Ray cluster, a real Slurm, Open MPI and network namespaces, all on this machine.

Each runs in a network namespace of its own, so nothing listens or asks beyond it.
"""

import importlib.util
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

import meshwright
from meshwright.store.run_folder import RunFolder
from tests.support import tiny
from tests.support.hosts import QUICK, wait_for, workers

pytestmark = pytest.mark.slow
_ISOLATED = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
COMMAND = f"{sys.executable} -m meshwright"


@pytest.fixture
def isolated(tmp_path):
    """Starts a shell script. When that ends, so does all that it started."""
    if not shutil.which("ip") or subprocess.run([*_ISOLATED, "true"], check=False).returncode:
        pytest.skip("needs ip, and the right to make namespaces")
    started = []

    def start(script, *programs):
        if missing := [each for each in programs if not shutil.which(each)]:
            pytest.skip(f"needs {missing[0]}")
        script = f"ip link set lo up; hostname localhost; PATH={Path(sys.executable).parent}:$PATH\n{script}"
        started.append(subprocess.Popen([*_ISOLATED, "sh", "-ec", script], cwd=tmp_path))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def tune(llama, story, tmp_path):
    """The command, and a check that its run followed one process."""

    def check():
        tiny.finetune(llama, story, tmp_path / "alone", steps=20)
        np.testing.assert_allclose(tiny.metrics(tmp_path / "run"), tiny.metrics(tmp_path / "alone"), atol=1e-4)
        assert "on 2 hosts" in (tmp_path / "run/summary.json").read_text()

    return f"finetune {llama} {story} {QUICK} --steps 20 --checkpoint-every 2 --mesh fsdp=2 --out {tmp_path}/run", check


def kill_one_after_a_checkpoint(run, job):
    wait_for((run / "checkpoints/4").exists, job)
    workers(run)[1].kill()


def test_ray_restarts_a_killed_worker_and_ends_with_the_same_weights(isolated, tune, tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip('needs Ray: pip install ".[ray]"')
    node = "--node-ip-address 127.0.0.1 --num-cpus 1 --num-gpus 0 --resources '{\"TPU\": 0}'"
    node += " --object-store-memory 99999999"
    job = isolated(f"""
        export RAY_USAGE_STATS_ENABLED=0 RAY_TMPDIR=/mnt; mount -t tmpfs none /mnt
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={uuid.uuid4().hex}
        ray start --head --include-dashboard false {node}; ray start --address 127.0.0.1:6379 {node}
        {COMMAND} launch --ray 127.0.0.1:6379 -- {tune[0]} 2> log
        {COMMAND} launch --local 2 -- {tune[0].replace("/run", "/unbroken")}
    """)
    kill_one_after_a_checkpoint(tmp_path / "run", job)
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    assert "Host 1 was ended by SIGKILL" in (tmp_path / "log").read_text()
    files = [meshwright.export(tmp_path / each, tmp_path / f"{each}-hf") for each in ("run", "unbroken")]
    assert (files[0] / "model.safetensors").read_bytes() == (files[1] / "model.safetensors").read_bytes()


SLURM = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/control.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/control.log
SlurmdLogFile={0}/%n.log
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002
PartitionName=all Nodes=n1,n2 Default=YES
"""


def test_slurm_restarts_a_killed_task_and_scancel_saves(isolated, tune, tmp_path):
    """The second job is cancelled with the command that `launch` printed. It saves only when it is asked to."""
    (tmp_path / "slurm.conf").write_text(SLURM.format(tmp_path))
    script = f"""
        echo '127.0.0.1 localhost n1 n2' > hosts; mount --bind hosts /etc/hosts
        ip link add v0 type veth peer name v1; ip address add 192.0.2.1/24 dev v0  # Or no name resolves.
        export SLURM_CONF=$PWD/slurm.conf; mkdir state spool-n1 spool-n2; slurmctld; slurmd -N n1; slurmd -N n2
        until sinfo | grep -q '2 *idle'; do sleep 0.5; done
        {COMMAND} launch --slurm --num-hosts 2 --sbatch=--wait -- {tune[0]}
        {COMMAND} launch --slurm --num-hosts 2 -- {tune[0]}-cancelled --steps 100000 --checkpoint-every 100000 > said
        until grep -qs Training meshwright-2.log; do sleep 0.1; done
        $(grep -o 'scancel.*' said)
        while squeue --noheader | grep -q .; do sleep 0.5; done
    """
    job = isolated(script, "slurmctld", "slurmd", "sbatch")
    kill_one_after_a_checkpoint(tmp_path / "run", job)
    assert job.wait(600) == 0
    log = (tmp_path / "meshwright-1.log").read_text()
    assert all(part in log for part in ("Restarting", "was ended by SIGKILL", "[host 0] Resuming")), log
    saved = RunFolder(tmp_path / "run-cancelled").checkpoints.steps()
    assert saved == tiny.metrics(tmp_path / "run-cancelled", "step")[-1:], (tmp_path / "meshwright-2.log").read_text()
    tune[1]()


def test_open_mpi(isolated, tune):
    script = f"mpirun --allow-run-as-root --oversubscribe -n 2 {COMMAND} {tune[0]}"
    assert isolated(script, "mpirun").wait(600) == 0
    tune[1]()


def test_hosts_with_networks_of_their_own(isolated, tune):
    def host(index):
        flags = f"--coordinator 192.0.2.1:8482 --num-hosts 2 --host-id {index}"
        return f"ip netns exec h{index} unshare --uts sh -c 'hostname h{index}; exec {COMMAND} {tune[0]} {flags}'"

    job = isolated(f"""
        printf '192.0.2.1 h0\\n192.0.2.2 h1\\n' > hosts; mount --bind hosts /etc/hosts; mount -t tmpfs none /run
        ip netns add h0; ip netns add h1; ip link add v0 netns h0 type veth peer name v0 netns h1
        for i in 0 1; do ip -n h$i address add 192.0.2.$((i + 1))/24 dev v0; done
        for i in 0 1; do ip -n h$i link set v0 up; ip -n h$i link set lo up; done
        {host(1)} & {host(0)}; wait $!
    """)
    assert job.wait(600) == 0
    tune[1]()


def test_a_full_disk_leaves_the_older_checkpoints_whole(isolated, llama, story, tmp_path):
    line = f"{COMMAND} launch --local 2 --max-restarts 0 -- finetune {llama} {story} {QUICK} --steps 20 --out disk/run"
    job = isolated(f"""
        mkdir disk; mount -t tmpfs -o size=2500k none disk
        if {line} --checkpoint-every 2 --set keep_checkpoints=99 2> full; then exit 1; fi
        mount -o remount,size=50m disk; {line} 2> log; cp -r disk/run run
    """)
    assert job.wait(600) == 0
    assert "space" in (tmp_path / "full").read_text().splitlines()[-1], (tmp_path / "full").read_text()
    assert "Resuming" in (tmp_path / "log").read_text() and "DAMAGED" not in (tmp_path / "log").read_text()
    assert tiny.metrics(tmp_path / "run", "step") == list(range(1, 21))
