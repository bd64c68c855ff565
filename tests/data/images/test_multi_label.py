"""Every usual way of giving an image several labels means the same."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from meshwright import InputError
from tests.support import images

LABELS = {"a.png": ["cat", "indoor"], "b.png": ["dog"], "c.png": ["cat", "dog", "indoor"], "d.png": ["indoor"]}
EXPECTED = [[True, False, True], [False, True, False], [True, True, True], [False, False, True]]


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(LABELS):
        images.noisy((90, 90, 90), seed).save(tmp_path / name)
    return tmp_path


def rows(cell):
    return "path,label\n" + "".join(f'{name},"{cell(labels)}"\n' for name, labels in LABELS.items())


@pytest.mark.parametrize(
    ("name", "text", "stated"),
    [
        *(("a.csv", rows(separator.join), None) for separator in (";", "; ", "|", ",", ", ")),
        ("a.csv", rows(str), None),
        ("a.csv", rows(" ".join), True),
        ("a.csv", rows(" ".join) + "b.png,dog\n", True),
        ("a.csv", "path,label\n" + "".join(f"{name},{each}\n" for name in LABELS for each in LABELS[name]), None),
        ("a.csv", "filename, cat, dog, indoor\na.png,1,0,1\nb.png, 0, 1.0,\nc.png,TRUE,x,1\nd.png,0,0,1\n", True),
        ("a.jsonl", "".join(json.dumps({"path": name, "labels": each}) + "\n" for name, each in LABELS.items()), None),
    ],
)
def test_tables(folder, name, text, stated):
    (folder / name).write_text(text)
    for path in (folder / name, folder):
        found = images.dataset(path, multi_label=stated, validation_fraction=0)
        assert (found.classes, found.training.labels.tolist()) == (["cat", "dog", "indoor"], EXPECTED)
        assert ["data.multi_label=false" in each for each in found.notes] == ([] if stated else [True])


def test_the_hubs_parquet_with_a_list_of_class_numbers(folder):
    feature = {"feature": {"names": ["cat", "dog", "indoor"], "_type": "ClassLabel"}, "_type": "Sequence"}
    table = pyarrow.table(
        {"image": [(folder / name).read_bytes() for name in LABELS], "labels": [[0, 2], [1], [0, 1, 2], [2]]},
        metadata={"huggingface": json.dumps({"info": {"features": {"labels": feature}}})},
    )
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    assert images.dataset(folder / "a.parquet", validation_fraction=0).training.labels.tolist() == EXPECTED


def test_the_setting_keeps_a_label_whole_and_an_empty_list_is_no_class(folder):
    (folder / "a.csv").write_text(rows(";".join))
    assert len(images.dataset(folder / "a.csv", multi_label=False, validation_fraction=0).classes) == 4
    (folder / "b.csv").write_text('path,label\na.png,[]\nb.png,"[""x,y"", ""z""]"\n')
    found = images.dataset(folder / "b.csv", validation_fraction=0)
    assert (found.classes, found.training.labels.tolist()) == (["x,y", "z"], [[False, False], [True, True]])


def test_a_column_of_other_numbers_is_no_class(folder):
    (folder / "a.csv").write_text("path,patient,cat,dog\na.png,1,1,0\nb.png,2,0,1\nc.png,3,1,1\n")
    found = images.dataset(folder / "a.csv", multi_label=True, validation_fraction=0)
    assert found.classes == ["cat", "dog"]
    assert ["'patient' of 3 rows" in each for each in found.notes] == [True]


def test_a_label_that_lives_on_beside_others_is_not_lost(folder):
    (folder / "a.csv").write_text(rows(";".join) + "gone.png,cat\nlost.png,bird\n")
    notes = images.dataset(folder / "a.csv", validation_fraction=0).notes
    assert [each.partition(": ")[2] for each in notes if "lost every" in each] == ["lost every image of 1 label: bird."]


def test_an_odd_cell_among_ticks_is_named(folder):
    (folder / "a.csv").write_text("path,cat,dog\na.png,1,0\nb.png,0,1\nc.png,1,1\nTotal,2,2\n")
    with pytest.raises(InputError, match="line 5: 'cat' is '2'"):
        images.dataset(folder / "a.csv", multi_label=True)


def test_columns_of_ticks_point_to_the_setting(folder):
    (folder / "a.csv").write_text("path,cat,dog\na.png,1,0\nb.png,1,1\n")
    with pytest.raises(InputError, match="multi_label=true"):
        images.dataset(folder / "a.csv")
