"""How a process finds its place, the roll call, the mesh across slices, and the watchdog."""

import dataclasses
import http.server
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from meshwright import InputError
from meshwright.diagnose.machine import Machine
from meshwright.launch.process import free_port
from meshwright.parallel import handshake, hosts, mesh
from meshwright.parallel.cluster import Membership, find_membership
from meshwright.parallel.pod import settings_to_work_alone
from tests.support.hosts import wait_for

SLURM = "SLURM_JOB_ID=10007 SLURM_STEP_NODELIST=gpu[07-08,11],b SLURM_STEP_NUM_NODES=4 SLURM_PROCID=3 SLURM_LOCALID=1"
MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=1"
FLAGS = "MESHWRIGHT_COORDINATOR=a:9 MESHWRIGHT_NUM_HOSTS=3"


def find(text, root):
    return find_membership(dict(each.split("=") for each in text.split()), Machine(root))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_JOB_ID=1 SLURM_NTASKS=4 SLURM_PROCID=0", None),  # A batch script, outside srun.
        (f"{SLURM} SLURM_STEP_NUM_TASKS=4", Membership("gpu07:20007", 4, 3)),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=8", Membership("gpu07:20007", 8, 3, gpus=(1,))),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=8 CUDA_VISIBLE_DEVICES=0,1,2,3", Membership("gpu07:20007", 8, 3, gpus=(2, 3))),
        (
            f"{SLURM} SLURM_STEP_NUM_TASKS=8 CUDA_VISIBLE_DEVICES=2,3 SLURM_GPUS_ON_NODE=4",
            Membership("gpu07:20007", 8, 3),
        ),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=8 CUDA_VISIBLE_DEVICES=5", Membership("gpu07:20007", 8, 3)),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=4 MESHWRIGHT_NUM_HOSTS=1", None),
        (f"{MPI} OMPI_MCA_orte_hnp_uri=12.0;tcp://10.1.2.3,10.9.9.9:555", Membership("10.1.2.3:8482", 4, 2)),
        (f"{MPI} MESHWRIGHT_COORDINATOR=a:9", Membership("a:9", 4, 2)),
        (f"{FLAGS} JOB_COMPLETION_INDEX=2", Membership("a:9", 3, 2)),
        (f"{FLAGS} MESHWRIGHT_HOST_ID=0", Membership("a:9", 3, 0)),
    ],
)
def test_a_process_finds_its_place(tmp_path, variables, expected):
    assert find(variables, tmp_path) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [(FLAGS, "--host-id is missing"), (f"{FLAGS} MESHWRIGHT_HOST_ID=3", "no host 3 of 3"), (MPI, "--coordinator")],
)
def test_an_incomplete_place_is_refused(tmp_path, variables, message):
    with pytest.raises(InputError, match=message):
        find(variables, tmp_path)


@pytest.fixture
def tpu_host(tmp_path):
    (tmp_path / "dev").mkdir()
    for chip in range(4):
        (tmp_path / f"dev/accel{chip}").touch()
    return tmp_path


def test_a_tpu_pod_from_variables_in_the_order_that_jax_prefers(tpu_host):
    names = "TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=1"
    slices = "MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 MEGASCALE_COORDINATOR_ADDRESS=z:8080"
    assert find(f"{names} {slices}", tpu_host) == Membership("z:8482", 4, 3)
    addresses = f"{names} TPU_PROCESS_ADDRESSES=c:8471,d:8471,e:8471"
    assert find(addresses, tpu_host) == Membership("c:8482", 3, 1)
    (tpu_host / "listed").write_text("f:8471,g:8471\n")
    assert find(f"{addresses} TPU_PROCESS_ADDRESSES_PATH={tpu_host}/listed", tpu_host) == Membership("f:8482", 2, 1)


def test_one_worker_of_a_pod_starts_jax_without_the_others(tpu_host, monkeypatch):
    pod = {"TPU_WORKER_HOSTNAMES": "a,b"}
    settings = settings_to_work_alone(pod, Machine(tpu_host))
    assert (settings["TPU_PROCESS_BOUNDS"], settings["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", "2,2,1")
    for variables in ({"TPU_WORKER_HOSTNAMES": "a"}, pod | {"TPU_PROCESS_BOUNDS": "2,1,1"}):
        assert not settings_to_work_alone(variables, Machine(tpu_host))

    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    monkeypatch.setattr(hosts, "Machine", lambda: Machine(tpu_host))
    monkeypatch.setattr(
        hosts, "jax", Mock(**{"distributed.is_initialized": bool, "config.values": {"jax_platforms": ""}})
    )
    with hosts.alone_unless_joined():
        assert os.environ["TPU_PROCESS_BOUNDS"] == "1,1,1"
    assert "TPU_PROCESS_BOUNDS" not in os.environ


def test_a_host_goes_by_its_workers_number_and_has_five_minutes_to_join(monkeypatch):
    """On a TPU, JAX numbers its processes by where their chips lie."""
    jax = Mock(**{"distributed.is_initialized": bool, "process_index": lambda: 2})
    for name, value in {"jax": jax, "_joined": None, "call_roll": Mock()}.items():
        monkeypatch.setattr(hosts, name, value)
    monkeypatch.setattr(hosts, "find_membership", lambda *_: Membership("127.0.0.1:9", 4, 0))
    hosts.join()
    assert (hosts.host_id(), hosts.is_leader()) == (0, True)
    assert jax.distributed.initialize.call_args.kwargs["initialization_timeout"] == 300


def test_a_tpu_pod_and_its_slices_from_a_mock_of_its_metadata(tpu_host, tmp_path):
    attributes = tmp_path / "computeMetadata/v1/instance/attributes"
    attributes.mkdir(parents=True)
    (attributes / "worker-network-endpoints").write_text("w0:123:10.0.0.5,w1:456:10.0.0.6")
    (attributes / "agent-worker-number").write_text("1")

    def handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        one_slice = find(f"GCE_METADATA_IP=127.0.0.1:{server.server_port}", tpu_host)
        (attributes / "tpu-env").write_text(
            "MEGASCALE_COORDINATOR_ADDRESS: '10.0.0.1:8080'\nMEGASCALE_NUM_SLICES: '3'\nMEGASCALE_SLICE_ID: '2'\n"
        )
        three = find(f"GCE_METADATA_IP=127.0.0.1:{server.server_port}", tpu_host)
        server.shutdown()
    assert (one_slice, three) == (Membership("10.0.0.5:8482", 2, 1), Membership("10.0.0.1:8482", 6, 5))


def roll(ids, count, limit_s):
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(len(ids)) as pool:
        calls = [pool.submit(handshake.call_roll, Membership(address, count, each), limit_s) for each in ids]
        return [each.exception() and each.exception().problem for each in calls]


def test_the_roll_call_names_who_is_missing_or_there_twice():
    assert roll([0, 1, 2], 3, 60) == [None] * 3
    assert roll([0, 2], 4, 3) == ["The job is missing host 1, host 3 of its 4 hosts."] * 2
    assert "missing host 0" in roll([1], 2, 0.1)[0]
    assert roll([0, 1, 1], 3, 60) == ["Two processes say that they are host 1."] * 3


def test_the_roll_call_names_the_odd_version_even_on_host_0(monkeypatch):
    card = handshake._card
    monkeypatch.setattr(
        handshake, "_card", lambda member: card(member) | {"versions": {"jax": "0.9.0" if member.host_id else "0.2.12"}}
    )
    assert all('jax is "0.2.12" on host 0' in problem for problem in roll([0, 1, 2], 3, 60))


def test_a_stranger_on_the_port_does_not_count():
    port = free_port()
    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(handshake.call_roll, Membership(f"127.0.0.1:{port}", 2, 0), 60)

        def knock():
            with socket.socket() as stranger:
                return not stranger.connect_ex(("127.0.0.1", port)) and stranger.send(b"GET / HTTP/1.1\r\n")

        wait_for(knock)
        handshake.call_roll(Membership(f"127.0.0.1:{port}", 2, 1), 60)
        assert leader.exception() is None


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform = device_kind = "gpu"


@pytest.mark.parametrize(("shape", "crossing"), [((4, 2, 2), [0]), ((2, 4, 2), [0, 1]), ((1, 4, 4), [1])])
def test_only_the_quietest_axes_cross_between_slices(monkeypatch, shape, crossing):
    monkeypatch.setattr(mesh, "Mesh", lambda grid, *names, **types: grid)
    grid = mesh.build_mesh(mesh.MeshShape(*shape), [Gpu(each, each % 4) for each in range(16)])
    lines = [grid.swapaxes(axis, 2).reshape(-1, shape[axis]) for axis in range(3)]
    assert [axis for axis in range(3) if len({each.slice_index for each in lines[axis][0]}) > 1] == crossing


def test_the_watchdog_ends_a_hang_with_its_stack():
    script = "import time\nfrom meshwright.parallel.watchdog import watchdog\ndef stuck(): time.sleep(200)\n"
    script += "with watchdog(0.5): pass\ntime.sleep(0.7)\nprint('alive', flush=True)\nwith watchdog(0.5): stuck()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "alive\n")
    assert "no progress" in done.stderr and "in stuck" in done.stderr
