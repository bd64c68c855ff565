"""Data, weights and runs in buckets."""

import asyncio
import contextlib
import functools
import http.server
import json
import threading
import uuid
from unittest.mock import AsyncMock, Mock, patch

import gcsfs
import huggingface_hub
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import s3fs
from safetensors.numpy import load_file
from upath import UPath

import meshwright
from meshwright import InputError, MeshwrightError
from meshwright.data.text.sources import find_source
from meshwright.io import buckets, hub
from meshwright.io.buckets import files_in, names_in
from meshwright.store import lease
from meshwright.store.bucket_run import open_run
from meshwright.store.run_folder import RunFolder
from meshwright.store.step_folders import BucketStepFolders
from tests.support import tiny
from tests.support.buckets import upload
from tests.support.hosts import QUICK, on_hosts


@pytest.mark.slow
def test_data_and_weights_from_s3(s3, llama, story, tmp_path):
    upload(llama, s3 / "model")
    upload(story.parent, s3 / "data")
    tiny.finetune("s3://mine/model", "s3://mine/data", tmp_path / "remote")
    tiny.finetune(llama, story, tmp_path / "local")
    assert tiny.metrics(tmp_path / "remote") == tiny.metrics(tmp_path / "local")
    assert json.loads((tmp_path / "remote/config.json").read_text())["model"]["path"] == "s3://mine/model"

    (s3 / "data/story.txt").write_bytes(b"changed")
    for name in ("s3://mine/data/story.txt", "s3://mine/data/", "s3://mine/*/st*.txt"):
        assert [each.read_text() for each in find_source(name).files] == ["changed"]
    for model, data, out, message in (
        (llama, "s3://mine/absent.txt", tmp_path / "a", "nothing at"),
        ("s3://mine/data", story, tmp_path / "a", "There is no model in"),
    ):
        with pytest.raises(InputError, match=message):
            tiny.finetune(model, data, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "part"), [("bucket", "manifest.ocdbt"), ("s3", "step/0")], ids=["Cloud Storage", "S3"]
)
def test_two_hosts_with_everything_in_a_bucket(request, service, part, llama, story, tmp_path):
    bucket = request.getfixturevalue(service)
    upload(llama, bucket / "model")
    upload(story.parent, bucket / "data")
    line = f"finetune {bucket / 'model'} {bucket / 'data/story.txt'} {QUICK} --steps 4 --checkpoint-every 2"
    lines = [f"{line} --mesh fsdp=2 --out {bucket / 'run'}"]
    (status, _, log), other = on_hosts(lines, lines)
    assert (status, other[0]) == (0, 0), log

    summary = bucket / "run/summary.json"
    summary.write_bytes(summary.read_bytes().replace(b'"after"', b'"unfinished"'))
    (bucket / "run/checkpoints/4" / part).write_bytes(b"damaged")
    (status, _, log), _ = on_hosts(lines, lines)
    assert (status, "DAMAGED" in log, "from step 2" in log) == (0, True, True), log
    tiny.finetune(llama, story, tmp_path / "local")
    losses = [json.loads(each)["loss"] for each in (bucket / "run/metrics.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(losses, tiny.metrics(tmp_path / "local"), atol=1e-4)
    exported = [
        load_file(meshwright.export(str(run), tmp_path / name) / "model.safetensors")
        for name, run in {"theirs": bucket / "run", "ours": tmp_path / "local"}.items()
    ]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *exported)
    open_run(str(bucket / "run")).checkpoints.folders.clear()
    assert files_in(bucket / "run/checkpoints") == []


@pytest.mark.parametrize("service", ["bucket", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_lease_keeps_out_a_second_job_until_the_first_falls_silent(request, service, monkeypatch):
    folder = request.getfixturevalue(service) / "run"
    first, second = lease.Lease(folder), lease.Lease(folder)
    monkeypatch.setattr(lease, "_RENEW_S", 0.1)
    with first.held("one machine"), pytest.raises(InputError, match="is training in"), second.held("another"):
        pass
    assert names_in(folder) == []

    monkeypatch.setattr(lease, "_LAPSE_S", 0.3)
    monkeypatch.setattr(first, "_renew", lambda *_: None)
    with first.held("one machine"), second.held("another"):
        second.check()
        with pytest.raises(InputError, match="has taken over"):
            first.check()
        assert names_in(folder) == [".lease-2"]


@pytest.mark.slow
def test_of_two_jobs_that_find_no_lease_only_one_gets_it(s3, monkeypatch):
    late = lease.Lease(s3 / "run")
    monkeypatch.setattr(late, "_numbers", Mock(side_effect=[[], [1], [1]]))
    with (first := lease.Lease(s3 / "run")).held("one machine"):
        with pytest.raises(InputError, match="is training in"), late.held("another"):
            pass
        first.check()


def test_a_run_that_has_lost_its_lease_writes_nothing(bucket):
    run = open_run("gs://mine/run")
    with run.claimed():
        (bucket / "run/.lease-2").write_bytes(b'{"holder": "another"}')
        run.update_summary(notes=[])
        for write in (run.publish, functools.partial(run.checkpoints.save, 1, {}, keep=1)):
            with pytest.raises(InputError, match="has taken over"):
                write()
    assert names_in(bucket / "run") == [".lease-1", ".lease-2"]


def test_checkpoints_leave_no_folders_in_a_hierarchical_bucket():
    """fsspec's memory store keeps a folder after its last file, and refuses to remove one that is not empty."""
    folder = UPath(f"memory://{uuid.uuid4().hex}/checkpoints")
    for name in ("1/commit_success.txt", f"1/ocdbt.process_0/d/{'a' * 32}", "2/commit_success.txt", "2/mine/notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"")
    folders = BucketStepFolders(folder, lambda: None)
    with patch.object(buckets, "locate", UPath):
        folders.delete(1)
        folders.delete(2)
    assert sorted(each.name for each in folder.rglob("*")) == ["2", "mine", "notes.txt"]


@contextlib.contextmanager
def answering(status):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def ask_gcs(address, monkeypatch):
    monkeypatch.setattr(gcsfs.retry, "asyncio", Mock(wraps=asyncio, sleep=AsyncMock()))  # It would back off for 30 s.
    names_in(UPath("gs://mine/run", endpoint_url=address, token="anon", skip_instance_cache=True))


def ask_s3(address, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    options = {"anon": True, "config_kwargs": {"retries": {"max_attempts": 0}}}
    names_in(UPath("s3://mine/run", endpoint_url=address, skip_instance_cache=True, **options))


def ask_hub(address, monkeypatch):
    download = functools.partial(huggingface_hub.snapshot_download, endpoint=address)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", functools.update_wrapper(download, download.func))
    hub.download("owner/model", None, ["config.json"], "model")


@pytest.mark.parametrize("ask", [ask_gcs, ask_s3, ask_hub])
@pytest.mark.parametrize(("status", "exit_status"), [(403, 2), (429, 1), (503, 1)])
def test_a_services_outage_is_not_the_users_mistake(ask, status, exit_status, monkeypatch):
    with answering(status) as address, pytest.raises(MeshwrightError) as caught:
        ask(address, monkeypatch)
    assert caught.value.exit_status == exit_status, caught.value


@pytest.mark.parametrize("ask", [ask_gcs, ask_s3])
def test_a_lost_connection_is_an_outage_too(ask, monkeypatch):
    with answering(200) as address:
        pass  # Nothing listens there any more.
    with pytest.raises(MeshwrightError, match="the connection failed") as caught:
        ask(address, monkeypatch)
    assert caught.value.exit_status == 1


def test_files_that_are_only_named_like_an_arrays_are_not_deleted(tmp_path):
    checkpoints = RunFolder(tmp_path).checkpoints
    mine = ["key/0", "step/2024.01", "weights.backup/1"]
    for name in (*mine, "_METADATA", "weights.head/.zarray", "weights.head/0.0"):
        (checkpoints.folders.folder / "1" / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoints.folders.folder / "1" / name).touch()
    checkpoints.folders.delete(1)
    assert sorted(files_in(checkpoints.folders.folder / "1")) == mine


def test_a_checkpoint_that_an_outage_hides_is_not_set_aside(tmp_path, monkeypatch):
    checkpoints = RunFolder(tmp_path).checkpoints
    state = {"step": jax.device_put(np.int32(1))}
    for step in (1, 2):
        checkpoints.save(step, state, keep=2)
    checkpoints.wait()
    restore = ocp.PyTreeCheckpointHandler.restore

    def failing(handler, path, **arguments):
        if path.name == "2":
            raise ValueError("ABORTED: All 32 retry attempts failed: UNAVAILABLE [http_response_code='503']")
        return restore(handler, path, **arguments)

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", failing)
    with pytest.raises(MeshwrightError, match="status 503"):
        checkpoints.restore_newest(state)
    assert checkpoints.steps() == [1, 2]
