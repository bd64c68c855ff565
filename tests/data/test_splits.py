"""Which of a folder's files are trained on."""

import json

import pytest

from meshwright import InputError
from meshwright.config.language import DataConfig
from meshwright.config.load import build_config
from meshwright.data.text.cache import tokenise
from meshwright.data.text.sources import EVALUATION, TRAINING, find_source
from tests.support import tables, tiny
from tests.support.folders import write_files
from tests.support.reading import trained_spans
from tests.support.setups import prepared


def found(root, names, *arguments, **options):
    write_files(root, dict.fromkeys(names, "x"))
    source = find_source(str(root), *arguments, **options)
    return [str(each.relative_to(root)) for each in source.files], "\n".join(source.account.notes("data"))


@pytest.mark.parametrize(
    ("trained", "left"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl", "README.md", "LICENSE.txt", "dataset_info.json"]),
        (["Train/a.txt", "Train/b/c.txt"], ["Test/a.txt", "dev/a.txt"]),
        (["data/train-00000-of-00001-9f3a.parquet"], ["data/test-00000-of-00001-77c1.parquet"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["support_train.csv"], ["support_eval.csv"]),
        (["chats.jsonl"], ["chats_test.jsonl"]),
        (["data.jsonl"], ["eval.jsonl", "dev.csv"]),
        (["train.tfrecords"], ["test.txt"]),
        (["a.txt"], ["~$a.xlsx"]),
        (["a.txt", "b.txt"], ["test.txt"]),
        (["blood test.txt", "contest.txt", "dev.txt", "night train.txt"], []),
    ],
)
def test_held_out_files_and_those_about_the_data_are_left_out_and_named(tmp_path, trained, left):
    files, notes = found(tmp_path, [*trained, *left])
    assert files == trained
    assert all(name in notes for name in left)


def test_splits_can_be_switched_off_and_a_pattern_takes_what_it_matches(tmp_path):
    assert found(tmp_path, ["test.txt", "train.txt"], splits=False)[0] == ["test.txt", "train.txt"]
    source = find_source(str(tmp_path / "*.txt"))
    assert len(source.files) == 2
    assert source.account.notes("data") == ["data: includes 1 file named like held-out data: test.txt."]


def test_one_training_file_among_many_others_is_refused_with_the_setting(tmp_path):
    names = ["boat.txt", "bus.txt", "car.txt", "train.txt"]
    with pytest.raises(InputError, match=r"data\.splits=false"):
        found(tmp_path, names)
    assert found(tmp_path, names, splits=True)[0] == ["train.txt"]


def test_eval_takes_the_test_split(tmp_path):
    assert found(tmp_path, ["train.txt", "val.txt", "test.txt"], EVALUATION)[0] == ["test.txt"]


def test_linked_folders_are_read_once_and_a_broken_link_is_named(tmp_path):
    write_files(tmp_path, {"elsewhere/b.txt": "x", "data/a.txt": "x"})
    for name, target in {"more": "elsewhere", "twice": "elsewhere", "up": "data", "z.txt": "gone"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    files, notes = found(tmp_path / "data", [])
    assert files == ["a.txt", "more/b.txt"]
    assert "read already: twice; up" in notes and "broken link: z.txt" in notes


def test_a_folders_validation_split_is_what_a_run_validates_on(llama, tmp_path):
    write_files(tmp_path, {"train.txt": tiny.prose(300), "valid.txt": "held out", "test.txt": "unseen"})
    config = build_config({"model": {"path": str(llama)}, "data": {"path": str(tmp_path), "seq_len": 16}}, {}, "test")
    setup = prepared(config)
    assert (setup.batches.corpus.total("examples"), setup.batches.corpus.num_validation_sequences) == (1, 1)
    assert setup.batches.corpus.num_sequences == len(setup.batches.corpus.parts[0].sequences)
    assert any("of the test split: test.txt" in note for note in setup.notes)


def test_a_file_that_may_be_held_out_data_is_named_when_it_is_trained_on(tmp_path):
    files, notes = found(tmp_path, ["chats.jsonl", "test_questions.jsonl"])
    assert len(files) == 2 and "named like held-out data: test_questions.jsonl" in notes


def test_a_link_into_a_hidden_folder_is_followed(tmp_path):
    write_files(tmp_path, {".store/more/b.txt": "x"})
    (tmp_path / "more").symlink_to(tmp_path / ".store/more")
    assert found(tmp_path, ["a.txt"])[0] == ["a.txt", "more/b.txt"]


def save_splits(path, splits):
    if path.suffix == ".xlsx":
        return tables.save_workbook(path, {name: [["text"], [name]] for name in splits})
    if path.suffix == ".json":
        path.write_text(json.dumps({name: [{"text": name}] for name in splits}))
        return path
    return tables.save(path, [{"text": name, "split": name} for name in splits])


@pytest.mark.parametrize("suffix", ["xlsx", "json", "csv"])
@pytest.mark.parametrize(
    ("present", "wanted", "choice", "expected"),
    [
        (["test", "train"], TRAINING, None, ["train"]),
        (["train", "valid", "test"], EVALUATION, None, ["test"]),
        (["train", "valid"], EVALUATION, None, ["valid"]),
        (["train", "test"], TRAINING, False, ["train", "test"]),
        (["test"], TRAINING, None, ["test"]),
    ],
)
def test_splits_within_one_file(tokenizer, tmp_path, suffix, present, wanted, choice, expected):
    source = find_source(str(save_splits(tmp_path / f"a.{suffix}", present)), wanted)
    part = tokenise(source, tokenizer, 64, DataConfig(path="unread", splits=choice))
    assert trained_spans(part, tokenizer) == [f"{each}</s>" for each in expected]
    assert sum("skipped 1 record" in note for note in part.notes()) == len(present) - len(expected)
