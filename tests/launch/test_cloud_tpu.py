"""`launch --tpu` against a stand-in for gcloud, whose hosts are folders on this machine."""

import contextlib
import http.server
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from meshwright.errors import InputError
from meshwright.launch import cloud_tpu, tpu_agent, tpu_node
from meshwright.launch.process import free_port
from meshwright.launch.tpu_node import TpuNode
from tests.support import gcloud, tiny
from tests.support.hosts import QUICK, wait_for

LAUNCH = "launch --tpu pod --zone us-east1-d"
JOB = "-- finetune model data --out gs://b/run"
# The image's Python, whose pip and uv install nothing: the environment's Python is the script `program`.
PYTHON = f"""#!/bin/sh
[ "$1" = -m ] || exec {sys.executable} -S -I "$@"
mkdir -p env/bin && cp "$FAKE_CLOUD/program" env/bin/python
"""


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        self.script("gcloud", f'#!/bin/sh\nexec {sys.executable} -S -I {gcloud.__file__} "$@"')
        self.script("python3", PYTHON)
        self.hosts_run('case "$*" in *"--host-id 0") echo finished;; esac')

    def script(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def hosts_run(self, lines):
        self.script("program", f"#!/bin/sh\n{lines}")

    def has(self, state, **fields):
        node = {"acceleratorType": "v3-16", "runtimeVersion": "r", "networkEndpoints": [{"ipAddress": "192.0.2.1"}] * 2}
        node |= {"state": state, "schedulingConfig": {"spot": True}}
        (self.folder / "node.json").write_text(json.dumps(node | fields))

    def fails(self, verb, *errors):
        (self.folder / f"faults.{verb}").write_text("\n".join(errors))

    def calls(self, *verbs):
        every = [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]
        return [call for call in every if not verbs or call[call.index("tpus") + 2] in verbs]

    def processes(self):
        found = psutil.process_iter(["cwd"])
        return [each for each in found if (each.info["cwd"] or "").startswith(f"{self.folder}/host-")]

    def preempt(self, state):
        self.has(state)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def cloud(tmp_path_factory, monkeypatch):
    cloud = Cloud(tmp_path_factory.mktemp("cloud"))
    monkeypatch.setenv("FAKE_CLOUD", str(cloud.folder))
    monkeypatch.setenv("PATH", f"{cloud.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(tpu_node, "_POLL_S", 0.01)
    monkeypatch.setattr("meshwright.launch.supervisor._PAUSE_S", 0.01)
    monkeypatch.setattr(cloud_tpu, "POD_PORT", free_port())
    yield cloud
    cloud.preempt("STOPPED")


def test_a_dry_run_calls_nothing(command, cloud):
    status, out, _ = command(f"{LAUNCH} --type v3-16 --preemptible --dry-run {JOB}")
    assert (status, (cloud.folder / "calls").exists()) == (0, False)
    assert [shlex.split(each)[4] for each in out.splitlines()] == ["create", "describe", "scp", "ssh", "ssh"]
    assert {"--accelerator-type=v3-16", "--version=tpu-ubuntu2204-base", "--preemptible"} <= set(out.split())


@pytest.mark.parametrize(
    ("job", "file", "needs"),
    [
        ("train my.toml --out gs://b/run", "story.txt", b"wandb"),
        ("train --config=my.toml --out gs://b/run", "story.txt", b"wandb"),
        ("eval my.toml --tasks piqa", "my.toml", b"lm-eval"),
    ],
)
def test_the_hosts_get_the_code_the_files_and_the_extras(command, cloud, job, file, needs):
    Path("my.toml").write_text('[data]\npath = ["story.txt"]')
    Path("story.txt").write_text("Once.")
    Path("private.txt").write_text("Not named.")
    status, out, err = command(f"{LAUNCH} --type v5e-16 -- {job}")
    assert (status, out) == (0, "finished\n"), err
    with tarfile.open(cloud.folder / "host-1/meshwright-job.tar.gz") as sent:
        names = set(sent.getnames())
        installed = {line.strip().partition(b"==")[0] for line in sent.extractfile("requirements.txt")}
    assert {f"files/{file}", "code/meshwright/__main__.py"} <= names and "files/private.txt" not in names
    assert {b"jax[tpu]", b"pillow", b"av", needs} <= installed
    assert not [name for name in installed if name.startswith(b"meshwright")]  # It is sent, never fetched.


@pytest.mark.parametrize("state", ["PREEMPTED", "TERMINATED", "STOPPED"])
def test_no_tpu_is_deleted_unasked(command, cloud, state):
    cloud.has(state)
    status, _, err = command(f"{LAUNCH} {'--spot' * (state == 'STOPPED')} {JOB}")
    assert (status, f"is {state}" in err, cloud.calls("create", "delete")) == (1, True, [])


def test_spot_deletes_neither_a_reserved_tpu_nor_its_siblings(command, cloud):
    cloud.has("TERMINATED", schedulingConfig={"reserved": True})
    assert "is TERMINATED" in command(f"{LAUNCH} --spot {JOB}")[2]
    cloud.has("PREEMPTED", queuedResource="projects/p/queuedResources/many")
    (cloud.folder / "request.json").write_text(
        json.dumps({"state": {"state": "ACTIVE"}, "tpu": {"nodeSpec": [{"multisliceParams": {}}]}})
    )
    assert "holds other TPUs" in command(f"{LAUNCH} --spot {JOB}")[2]
    assert cloud.calls("create", "delete") == []


def test_a_queued_tpu_that_vanishes_comes_back_with_its_access_through_outages(cloud):
    cloud.has("READY", queuedResource="projects/p/queuedResources/mine", serviceAccount={"email": "me@example.com"})
    node = TpuNode("pod", "us-east1-d", pricing="spot")
    node.addresses(60)
    (cloud.folder / "node.json").unlink()
    (cloud.folder / "request.json").write_text(json.dumps({"state": {"state": "SUSPENDED"}}))
    cloud.fails("describe", *["UNAVAILABLE: Try again."] * 5)
    assert len(node.addresses(60)) == 2
    (creating,) = cloud.calls("create")
    assert {"queued-resources", "mine", "--service-account=me@example.com", "--accelerator-type=v3-16"} <= set(creating)


def test_a_replacement_has_the_same_access_however_long_it_takes(command, cloud):
    cloud.has(
        "TERMINATED",
        serviceAccount={"email": "trainer@example.com", "scope": ["a", "b"]},
        networkConfig={"network": "private", "subnetwork": "east"},
        dataDisks=[{"sourceDisk": "disks/data", "mode": "READ_ONLY"}],
        tags=["old"],
    )
    cloud.fails("create", 'There is no more capacity in the zone "us-east1-d"', "Insufficient capacity. Try again")
    status, _, err = command(f"{LAUNCH} --spot --gcloud=--tags=new --gcloud=--autocheckpoint-enabled {JOB}")
    first, _, last = cloud.calls("create")
    assert (status, "lack of capacity" in err, first == last, last[0]) == (0, True, True, "alpha"), err
    assert set(last[6:]) == {
        *("--accelerator-type=v3-16", "--version=r", "--spot", "--tags=new", "--autocheckpoint-enabled"),
        *("--service-account=trainer@example.com", "--scopes=a,b", "--data-disk=source=disks/data,mode=read-only"),
        *("--network=private", "--subnetwork=east", "--internal-ips", "--zone=us-east1-d", "--quiet"),
    }


@pytest.mark.parametrize(("job", "said"), [("data --stepz 3", "--stepz"), ("absent.txt", "no file absent.txt")])
def test_no_tpu_is_ordered_for_a_job_that_cannot_start(command, cloud, job, said):
    status, _, err = command(f"{LAUNCH} --type v3-16 -- finetune model {job} --out gs://b/run")
    assert (status, said in err, (cloud.folder / "calls").exists()) == (2, True, False), err


def test_a_missing_quota_is_not_waited_for(command, cloud):
    cloud.fails("create", "RESOURCE_EXHAUSTED: Quota limit 'TPUV3sPerProjectPerZone' has been exceeded.")
    status, _, err = command(f"{LAUNCH} --type v3-16 {JOB}")
    assert (status, "Quota limit" in err, len(cloud.calls("create"))) == (1, True, 1)


@pytest.mark.parametrize(("options", "seconds"), [("", 900), ("--queued", 86400), ("--queued --wait 900", 900)])
def test_how_long_a_tpu_is_waited_for(command, cloud, monkeypatch, options, seconds):
    def give_up(node, wait_s):
        raise InputError(f"Waited {wait_s:g}.", "")

    monkeypatch.setattr(TpuNode, "addresses", give_up)
    assert f"Waited {seconds}." in command(f"{LAUNCH} --type v6e-16 {options} {JOB}")[2]


def test_a_suspended_queued_resource_is_asked_for_again(command, cloud):
    (cloud.folder / "request.json").write_text(json.dumps({"state": {"state": "SUSPENDED"}}))
    status, out, err = command(f"{LAUNCH} --type v6e-16 --queued --spot {JOB}")
    deleting, creating = cloud.calls("create", "delete")
    assert (status, out, deleting[2:6]) == (0, "finished\n", ["queued-resources", "delete", "pod", "--force"]), err
    assert {"queued-resources", "--node-id=pod", "--runtime-version=v2-alpha-tpuv6e", "--spot"} <= set(creating)

    failed = {"state": "FAILED", "failedData": {"error": {"message": "No such reservation."}}}
    (cloud.folder / "request.json").write_text(json.dumps({"state": failed}))
    (cloud.folder / "node.json").unlink()
    assert "is FAILED. No such reservation." in command(f"{LAUNCH} --type v6e-16 --queued --spot {JOB}")[2]


def test_a_second_network_adds_no_hosts_and_a_failed_copy_is_tried_again(command, cloud):
    endpoints = [{"ipAddress": f"192.0.{network}.{host}"} for host in (1, 2) for network in (2, 3)]
    cloud.has("READY", networkConfigs=[{}, {}], networkEndpoints=endpoints)
    cloud.fails("scp", "[/usr/bin/scp] exited with return code [255].")
    cloud.hosts_run('echo "$@"')
    status, out, err = command(f"{LAUNCH} {JOB}")
    flags = f"--coordinator 192.0.2.1:{cloud_tpu.POD_PORT} --num-hosts 2"
    assert (status, out.count(flags), len(out.splitlines()), "Restarting" in err) == (0, 2, 2, True), err


def test_a_dropped_connection_neither_starts_a_host_twice_nor_repeats_a_line(command, cloud):
    cloud.has("READY")
    cloud.hosts_run("echo started >> ../../starts; for word in one two three; do echo $word >&2; done; printf last")
    (cloud.folder / "drop.1").write_text("two")
    status, out, err = command(f"{LAUNCH} {JOB}")
    assert (status, out, "Retrying" in err) == (0, "last\nlast\n", True), err
    assert [err.count(f"[host 1] {word}\n") for word in ("one", "two", "three")] == [1, 1, 1]
    assert (cloud.folder / "host-1/starts").read_text() == "started\n"


def test_a_failure_ends_the_other_hosts_and_keeps_its_status(command, cloud):
    cloud.has("READY")
    cloud.hosts_run('case "$*" in *"--host-id 1") sleep 1; kill -9 $$;; esac; exec sleep 200')
    status, _, err = command(f"{LAUNCH} --max-restarts 0 {JOB}")
    assert (status, "Host 1 was ended by SIGKILL" in err) == (1, True), err
    wait_for(lambda: not cloud.processes())


def test_another_launchs_job_is_left_alone_until_it_is_asked_to_stop(command, cloud):
    cloud.has("READY")
    home = cloud.folder / "host-0"
    home.mkdir()
    agent = [sys.executable, shutil.copy(tpu_agent.__file__, home / "meshwright-agent.py")]
    line = "trap 'echo saved; exit 1' TERM; touch running; while true; do sleep 0.1; done"
    with subprocess.Popen([*agent, "follow", "other-1", line], cwd=home, stdout=subprocess.PIPE, text=True) as other:
        wait_for((home / "running").exists)
        status, _, err = command(f"{LAUNCH} {JOB}")
        assert (status, "still running" in err, other.poll()) == (2, True, None), err
        subprocess.run([*agent, "stop"], cwd=home, check=True)
        assert other.stdout.read().split("\n") == ["", "<output 6 saved>", "<status 1 1>", ""]


def test_a_secret_reaches_the_hosts_and_nothing_else(command, cloud, monkeypatch):
    secret = "it's $(a) s3cr3t"
    monkeypatch.setenv("MY_KEY", secret)
    cloud.has("READY")
    cloud.hosts_run('printf %s "$MY_KEY" > ../../seen; echo "the key is $MY_KEY" >&2; echo "$MY_KEY"')
    status, out, err = command(f"{LAUNCH} --secret MY_KEY {JOB}")
    assert (status, (cloud.folder / "host-1/seen").read_text(), "the key is [removed]" in err) == (0, secret, True)
    assert "s3cr3t" not in out + err + (cloud.folder / "calls").read_text()
    assert not list(cloud.folder.glob("host-*/meshwright-secrets"))
    assert command(f"{LAUNCH} {JOB}")[0] == 0 and not (cloud.folder / "host-1/seen").read_text()
    assert "s3cr3t" not in command(f"{LAUNCH} --secret MY_KEY=s3cr3t {JOB}")[2]


def test_a_gated_model_is_refused_before_a_tpu_is_billed(command, cloud, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer hf_good" else 401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    job = "--type v3-16 -- finetune owner/gated data --out gs://b/run"
    monkeypatch.setenv("HF_TOKEN", "hf_good")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "auth_check", hub.auth_check)
        status, _, err = command(f"{LAUNCH} {job}")
        assert (status, "--secret HF_TOKEN" in err, (cloud.folder / "calls").exists()) == (2, True, False)
        assert command(f"{LAUNCH} --secret HF_TOKEN {job}")[0] == 0
        server.shutdown()


@pytest.mark.slow
def test_a_pod_with_bad_luck_ends_with_an_unbroken_runs_losses(command, cloud, llama, story, tmp_path):
    """It is preempted twice, lacks capacity once, and drops a connection."""
    job = f"finetune {llama} {story} {QUICK} --steps 30 --checkpoint-every 2 --mesh fsdp=2 --out {tmp_path}"
    cloud.hosts_run(f'PYTHONPATH= exec {sys.executable} "$@"')
    (cloud.folder / "drop.0").write_text("Resuming")

    def bad_luck():
        wait_for((tmp_path / "broken/checkpoints/4").exists)
        cloud.fails("create", "Insufficient capacity. Try again in another zone.")
        cloud.preempt("TERMINATED")
        wait_for(lambda: any(int(each.name) > 16 for each in (tmp_path / "broken/checkpoints").glob("[0-9][0-9]")))
        cloud.preempt("PREEMPTED")

    with ThreadPoolExecutor(1) as pool:
        striking = pool.submit(bad_luck)
        status, _, log = command(f"{LAUNCH} --type v3-16 --spot --max-restarts 1 -- {job}/broken")
        striking.result()
    assert status == 0, log
    assert [log.count(each) for each in ("Replacing", "lack of capacity", "Retrying")] == [2, 1, 1], log
    assert command(f"launch --local 2 -- {job}/unbroken")[0] == 0
    assert tiny.metrics(tmp_path / "broken", "step") == list(range(1, 31))
    assert tiny.metrics(tmp_path / "broken") == tiny.metrics(tmp_path / "unbroken")
