"""Real servers for the real clients, on loopback: an emulator of Google Cloud Storage, and SeaweedFS for S3."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

from meshwright.io.buckets import copy_file, locate
from meshwright.launch.process import free_port
from tests.support.hosts import wait_for


@pytest.fixture
def bucket(monkeypatch):
    def with_generation(request, response, storage, *arguments):
        download(request, response, storage, *arguments)
        if response.status < 300:  # Google sends this header, Orbax's store needs it, and the emulator lacks it.
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = str(stored["generation"])

    download = objects.download
    monkeypatch.setattr(objects, "download", with_generation)
    for _, methods in server.HANDLERS:
        if methods.get("GET") is download:
            monkeypatch.setitem(methods, "GET", with_generation)
    emulator = server.create_server("127.0.0.1", 0, in_memory=True, default_bucket="mine")
    emulator.start()
    try:
        for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{emulator._api._httpd.server_port}")
        yield locate("gs://mine")
    finally:
        locate("gs://mine").fs.clear_instance_cache()
        emulator.stop()


@pytest.fixture
def s3(monkeypatch, tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed, from conda-forge")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += [
        "-master.volumeSizeLimitMB=8",
        "-volume.minFreeSpace=0",
        "-s3.port.iceberg=0",
        *(f"-{k}={v}" for k, v in ports.items()),
    ]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")  # Or it waits ten seconds before a second volume.
    weed, root = subprocess.Popen(command, cwd=tmp_path_factory.mktemp("s3")), locate("s3://mine")

    def ready():
        with contextlib.suppress(Exception):
            root.fs.makedirs("mine", exist_ok=True)
            return (root / "ready").write_bytes(b"yes")

    try:
        wait_for(ready, weed)
        yield root
    finally:
        root.fs.clear_instance_cache()
        weed.kill()
        weed.wait()


def upload(folder, target):
    for file in filter(Path.is_file, folder.rglob("*")):
        copy_file(file, target / file.relative_to(folder).as_posix())
