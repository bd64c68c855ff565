"""Which of a folder's files are trained on."""

import pytest

from meshwright import InputError
from meshwright.config import build_config
from meshwright.data.sources import EVALUATION, find_source
from meshwright.recipes.language.recipe import LanguageRecipe
from tests.support import tiny
from tests.support.folders import write_files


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
    recipe = LanguageRecipe(config, scan=False)
    assert (recipe.corpus.total("examples"), recipe.corpus.num_validation_rows) == (1, 1)
    assert recipe.corpus.num_rows == len(recipe.corpus.parts[0].rows)
    assert any("of the test split: test.txt" in note for note in recipe.notes)
