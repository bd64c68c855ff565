"""Data, weights and runs in buckets."""

import json

import numpy as np
import pytest

from meshwright import InputError
from meshwright.data.text.sources import find_source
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
        (llama, story, "s3://mine/run", "cannot be kept"),
    ):
        with pytest.raises(InputError, match=message):
            tiny.finetune(model, data, out)


@pytest.mark.slow
def test_two_hosts_with_everything_in_a_gcs_bucket(bucket, llama, story, tmp_path):
    upload(llama, bucket / "model")
    upload(story.parent, bucket / "data")
    line = f"finetune gs://mine/model gs://mine/data/story.txt {QUICK} --steps 4 --checkpoint-every 2 --mesh fsdp=2"
    lines = [f"{line} --out gs://mine/run"]
    assert [each[0] for each in on_hosts(lines, lines)] == [0, 0]

    summary = bucket / "run/summary.json"
    summary.write_bytes(summary.read_bytes().replace(b'"after"', b'"unfinished"'))
    (bucket / "run/checkpoints/4/manifest.ocdbt").write_bytes(b"damaged")
    (status, _, log), _ = on_hosts(lines, lines)
    assert (status, "DAMAGED" in log, "from step 2" in log) == (0, True, True), log
    tiny.finetune(llama, story, tmp_path / "local")
    losses = [json.loads(each)["loss"] for each in (bucket / "run/metrics.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(losses, tiny.metrics(tmp_path / "local"), atol=1e-4)
