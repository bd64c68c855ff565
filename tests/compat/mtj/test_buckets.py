"""Through the real clients, against an emulator of Google Cloud Storage on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from meshwright.io.buckets import copy_file, names_in
from tests.compat.mtj.test_checkpoints import assert_same, pack, read
from tests.support import mtj, tiny
from tests.support.buckets import upload
from tests.support.setups import open_decoder


@pytest.mark.slow
def test_a_run_from_bucket_to_bucket(bucket, tmp_path, command):
    parts = mtj.save_checkpoint(Path("original"), shards=1, layers=1, bucket="mine", ckpt_every=1)
    upload(Path("original"), bucket / "tuned")
    copy_file(pack(tmp_path / "a.tar.zstd", tmp_path / "original"), bucket / "a.tar.zstd")
    assert_same(read(open_decoder("gs://mine/a.tar.zstd")), parts["weight"])
    (local,) = mtj.write_index(tmp_path, mtj.random_rows(9))
    copy_file(local, bucket / "a.tfrecords")
    Path("remote.index").write_text("gs://mine/a.tfrecords\n")
    line = "train --config original/config.json --cpu-devices 1"

    # Orbax's store reads its address once in a process.
    def separately(*lines):
        script = (
            "import sys; from meshwright.cli.main import run; sys.exit(max(run(each.split()) for each in sys.argv[1:]))"
        )
        done = subprocess.run([sys.executable, "-c", script, *lines], env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    separately(
        f"{line} train_set=remote.index total_steps=8",
        f"{line} train_set=remote.index total_steps=11",
        "export gs://mine/tuned gs://mine/out --format mtj --cpu-devices 1",
        f"{line} total_steps=11 --out original",
    )
    assert names_in(bucket / "tuned/checkpoints") == ["10", "11", "8", "9"]  # It had finished at 8.
    assert {"meta.json", "step_6", "original_config.json", "report.html"} <= set(names_in(bucket / "tuned"))
    losses = [json.loads(line)["loss"] for line in (bucket / "tuned/metrics.jsonl").read_text().splitlines()]
    np.testing.assert_array_equal(losses, tiny.metrics(Path("original")))
    assert_same(read(open_decoder("gs://mine/out")), read(open_decoder("original")))

    status, _, errors = command(f"{line} bucket=absent")
    assert status == 2 and "gs://absent/tuned" in errors and "--out" in errors
