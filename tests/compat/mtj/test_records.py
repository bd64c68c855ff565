import gzip
import json
import os
import re
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.compat.mtj.record_rows import RecordFile, RecordRows
from meshwright.data import tfrecords
from meshwright.data.text.packing import ID_BITS
from meshwright.data.text.sources import find_source
from tests.support import mtj

ROWS = mtj.random_rows(6)
WITH_TENSORFLOW = """
import json, sys
import tensorflow as tf

rows = json.loads(sys.argv[1])
for name, compression in (("plain", ""), ("zstd", "ZLIB"), ("gzip", "GZIP")):
    with tf.io.TFRecordWriter(f"theirs_{name}.tfrecords", compression) as writer:
        for row in rows:
            features = {"text": tf.train.Feature(int64_list=tf.train.Int64List(value=row))}
            if compression:
                features["source"] = tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"web"]))
            writer.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())
parsed = (tf.io.parse_single_example(each, {"text": tf.io.VarLenFeature(tf.int64)})
          for each in tf.data.TFRecordDataset("ours.tfrecords"))
print(json.dumps([tf.sparse.to_dense(each["text"]).numpy().tolist() for each in parsed]))
"""


def tokens_in(path, vocab_size=2**40):
    return [
        tfrecords.to_tokens(record, vocab_size, place).tolist() for place, record in tfrecords.read_file(Path(path))
    ]


def test_tensorflow_reads_ours_and_we_read_its(tmp_path):
    python = os.environ.get("MESHWRIGHT_TEST_TENSORFLOW")
    if not python:
        pytest.skip("needs MESHWRIGHT_TEST_TENSORFLOW, a Python that has TensorFlow")
    rows = [[0, 127, 128, 50256, 2**31], *np.random.default_rng(0).integers(0, 50400, (3, 2049)).tolist()]
    ours = mtj.write_records(tmp_path / "ours.tfrecords", rows)
    done = subprocess.run([python, "-c", WITH_TENSORFLOW, json.dumps(rows)], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == rows
    assert ours.read_bytes() == (tmp_path / "theirs_plain.tfrecords").read_bytes()
    for name in ("plain", "zstd", "gzip"):
        assert tokens_in(tmp_path / f"theirs_{name}.tfrecords") == rows


@given(st.data(), st.sampled_from([bytes, zlib.compress]))
def test_any_changed_or_lost_byte_is_noticed(tmp_path_factory, data, compress):
    path = mtj.write_records(tmp_path_factory.mktemp("damaged") / "a.tfrecords", ROWS[:2])
    content = bytearray(compress(whole := path.read_bytes()))
    at = data.draw(st.integers(1, len(content) - 1).filter(lambda at: at != len(whole) // 2))
    content[at:] = data.draw(st.sampled_from([b"", bytes([content[at] ^ 1]) + content[at + 1 :]]))
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.tfrecords, record \d is (corrupt|cut off)"):
        tokens_in(path)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(sum), st.lists(st.integers(0, 60), max_size=12))
def test_any_position_of_any_files(tmp_path_factory, sizes, positions):
    folder, rows = tmp_path_factory.mktemp("files"), mtj.random_rows(sum(sizes))
    paths = mtj.write_index(folder, *np.split(rows, np.cumsum(sizes)[:-1]))
    for path, compress in zip(paths, (zlib.compress, bytes, gzip.compress), strict=False):
        path.write_bytes(compress(path.read_bytes()))
    found = RecordRows([RecordFile(path, 48, 96) for path in paths], 61).read(np.array(positions, int))
    assert [(row & ID_BITS).tolist() for row in found] == [rows[each % len(rows)].tolist() for each in positions]


def test_files_that_a_run_never_reaches_are_not_read_and_later_damage_is_caught(tmp_path):
    first, second = mtj.write_index(tmp_path, ROWS, ROWS)
    second.write_bytes(b"not records at all")
    rows = RecordRows([RecordFile(path, 48, 96) for path in (first, second)], 6)
    first.write_bytes(first.read_bytes()[:-6] + bytes(6))
    with pytest.raises(InputError, match="record 6 is corrupt"):
        rows.read(np.arange(4, 6))


def test_an_index_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [mtj.write_records(tmp_path / name, ROWS) for name in ("a b.tfrecords", "data/c.TFRecords")]
    index = tmp_path / "data" / "x.train.index"
    index.write_bytes(b'\xef\xbb\xbf# mine\r\n"a b.tfrecords" \r\n\r\nc.TFRecords')
    assert list(find_source("data/x.train.index").files) == paths
    index.write_text("a b.tfrecords\ngone.tfrecords\n")
    with pytest.raises(InputError, match=re.escape("x.train.index, line 2: there is no file gone.tfrecords")):
        find_source("data/x.train.index")


@pytest.mark.parametrize(
    ("record", "message"),
    [(b"\xff\xff", "not a tf.train.Example"), (b"", "no list of integers"), (tfrecords.to_record([3, -1]), "token -1")],
)
def test_a_sound_frame_with_other_content(tmp_path, record, message):
    (tmp_path / "a.tfrecords").write_bytes(tfrecords.to_frame(record))
    with pytest.raises(InputError, match=f"a.tfrecords, record 1 .*{message}"):
        tokens_in(tmp_path / "a.tfrecords")
