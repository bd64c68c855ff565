"""A hub data set's splits hold the files that the `datasets` library gives them."""

import json
from pathlib import Path

import pytest

from meshwright import InputError
from meshwright.data import hub_datasets
from meshwright.data.text.sources import EVALUATION, find_source
from tests.support.folders import write_files
from tests.support.references import require

RECORD = '{"text": "a"}\n'


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the whole of the data set coast/logs."""

    def put(names, configs=None):
        card = f"---\nconfigs: {json.dumps(configs)}\n---\n" if configs else "About the logs."
        write_files(tmp_path, dict.fromkeys(names, RECORD) | {"README.md": card})
        monkeypatch.setattr(hub_datasets, "download", lambda *_: tmp_path)
        monkeypatch.setattr(hub_datasets, "list_dataset", lambda *_: ["README.md", *names])
        return tmp_path

    return put


def default(**settings):
    return [{"config_name": "default", **settings}]


SHARDS = [f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "test_sft", "train_gen")]


@pytest.mark.parametrize(
    ("names", "configs", "subset"),
    [
        (["a.jsonl", "more/b.jsonl"], None, None),
        (["train.jsonl", "test.jsonl", "validation.jsonl"], None, None),
        (["train/a.jsonl", "train/b/c.jsonl", "test/a.jsonl"], None, None),
        (SHARDS, None, None),
        (SHARDS, default(data_files=[{"split": "train_sft", "path": "data/train_sft-*"}]), None),
        (["en/train.jsonl", "en/test.jsonl", "fr/train.jsonl"], default(data_dir="en"), None),
        (["en/a.jsonl", "fr/a.jsonl", "a.jsonl"], default(data_dir="fr", data_files="*.jsonl"), None),
        (["a.jsonl", "old/a.jsonl"], default(data_files="*.jsonl"), None),
        (["x/a.jsonl", "x/y/z/b.jsonl", "c.jsonl"], default(data_files="x/**/*.jsonl"), None),
        (["p1.jsonl", "p2.jsonl", "p3.jsonl"], default(data_files=["p[12].jsonl"]), None),
        (["en/a.jsonl", "fr/a.jsonl"], [{"config_name": name, "data_dir": name} for name in ("en", "fr")], "fr"),
    ],
)
def test_each_split_has_the_same_files(publish, names, configs, subset):
    root = publish(names, configs)
    theirs = require("datasets").load_dataset_builder(str(root), subset).config.data_files
    assert theirs
    for split, files in theirs.items():
        name = ":".join(filter(None, ["coast/logs", subset, str(split)]))
        assert list(find_source(name).files) == sorted(map(Path, files))


@pytest.mark.parametrize("names", [["test.jsonl"], ["data/test-00000-of-00001.jsonl", "validation.jsonl"], SHARDS])
def test_no_other_split_stands_in_for_training(publish, names):
    publish(names)
    with pytest.raises(InputError, match=r"no train split.\n.*coast/logs:SPLIT"):
        find_source("coast/logs")


def test_the_splits_that_are_left_are_named_and_a_misspelt_one_is_refused(publish):
    publish(["train.jsonl", "test.jsonl"])
    assert find_source("coast/logs").account.notes("it") == ["it: skipped 1 split other than train: test."]
    assert [each.name for each in find_source("coast/logs", EVALUATION).files] == ["test.jsonl"]
    with pytest.raises(InputError, match="Did you mean 'train'"):
        find_source("coast/logs:trian")
