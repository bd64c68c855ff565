"""Which folders are splits, which are classes, and when a table says it better."""

import pytest

import meshwright
from meshwright import InputError
from meshwright.config.load import build_config
from meshwright.registry import family_of
from meshwright.tasks.classify.batches import ImageDataset
from tests.support import images, tables, tiny
from tests.support.folders import write_files
from tests.support.images import dataset


def lay_out(root, folders, each=2):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for index in range(each):
            images.noisy((9, 9, 9), [number, index]).save(root / folder / f"{number}-{index}.png")
    return root


def labels(root, **data):
    found = dataset(root, validation_fraction=0, **data)
    return {each.file.name: found.classes[label] for each, label in zip(*found.training, strict=True)}


@pytest.mark.parametrize("third", ["extra", "seg_pred", "unlabelled/batch 1", "samples/cat"])
def test_a_third_folder_beside_the_splits_is_named_and_is_no_class(tmp_path, third):
    found = dataset(lay_out(tmp_path, ["train/cat", "train/dog", "test/cat", "test/dog", third]))
    assert (found.classes, len(found.training.labels), len(found.held_out.labels)) == (["cat", "dog"], 4, 4)
    assert any("skipped 2 images outside the splits" in note and third in note for note in found.notes)


@pytest.mark.parametrize(
    "classes",
    [
        ["blood test", "urine test", "x-ray"],
        ["boat", "car", "train"],
        ["freight train", "test tube", "valve"],
        ["dog training", "dog walking"],
        ["dev", "manager"],
    ],
)
@pytest.mark.parametrize("prefix", ["", "train/"])
def test_classes_that_sound_like_splits(tmp_path, classes, prefix):
    found = dataset(lay_out(tmp_path, [prefix + each for each in classes]), validation_fraction=0)
    assert (found.classes, len(found.training.labels)) == (classes, 2 * len(classes))


def test_splits_inside_each_class(tmp_path):
    found = dataset(lay_out(tmp_path, ["cat/train", "cat/val", "dog/train", "dog/val"]))
    assert (found.classes, len(found.training.labels), len(found.held_out.labels)) == (["cat", "dog"], 4, 4)


def test_a_folder_that_could_be_a_split_or_a_class_is_refused_with_the_setting(tmp_path):
    lay_out(tmp_path, ["train/fast", "train/slow", "boat/fast", "boat/slow"])
    with pytest.raises(InputError, match=r"data\.splits=false"):
        dataset(tmp_path)
    assert dataset(tmp_path, splits=False).classes == ["boat", "train"]
    assert dataset(tmp_path, splits=True).classes == ["fast", "slow"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "xlsx"])
def test_a_table_beside_batch_folders_gives_the_classes(tmp_path, suffix):
    expected = {"0-0.png": "cat", "0-1.png": "dog", "1-0.png": "dog", "1-1.png": "cat"}
    rows = [{"file": name, "label": label} for name, label in expected.items()]
    tables.save(lay_out(tmp_path, ["batch1", "batch2"]) / f"labels.{suffix}", rows)
    assert labels(tmp_path) == expected
    assert any(f"the classes come from labels.{suffix}" in note for note in dataset(tmp_path).notes)
    assert set(labels(tmp_path, labels="folders").values()) == {"batch1", "batch2"}


def test_a_table_that_contradicts_class_folders_is_refused_with_the_setting(tmp_path):
    rows = "file,label\n0-0.png,cat\n0-1.png,dog\n1-0.png,dog\n1-1.png,dog\n"
    write_files(lay_out(tmp_path, ["cat", "dog"]), {"labels.csv": rows})
    with pytest.raises(InputError, match=r"labels cat/0-1\.png as 'dog'.\n.*data.labels=table"):
        dataset(tmp_path)
    assert (labels(tmp_path, labels="table")["0-1.png"], labels(tmp_path, labels="folders")["0-1.png"]) == (
        "dog",
        "cat",
    )


@pytest.mark.parametrize("table", ["price,size\n1,2\n", "file,label\n0-0.png,red\n", "id,label\n7,red\n"])
def test_predict_takes_every_image_whatever_table_lies_there(trained, tmp_path, table):
    write_files(lay_out(tmp_path, ["a", "test"]), {"notes.csv": table})
    found = meshwright.predict(trained.run, tmp_path, cpu_devices=1)
    assert [each.file for each in found] == sorted(map(str, tmp_path.rglob("*.png")))


def labelled(root, names):
    lay_out(root, ["all"], len(names))
    return tables.save(root / "labels.csv", [{"file": f"0-{row}.png", "label": name} for row, name in enumerate(names)])


@pytest.mark.parametrize("label", ["cat;indoor", "cat | indoor", "cat, dog", "cow,indoor", "['cat', 'indoor']"])
def test_several_labels_in_a_cell_are_parted_unless_they_name_one_class(tmp_path, label):
    table = labelled(tmp_path, ["cat", "dog", label])
    assert dataset(table).training.labels.sum(1).tolist() == [1, 1, 2]
    assert label in labels(table, class_names=["cat", "dog", label]).values()


def test_labels_with_commas_and_points_stay_apart(tmp_path):
    names = ["1", "1,000", "1.000", "10,000", "1.5", "tench, Tinca tinca"]
    assert list(labels(labelled(tmp_path, names)).values()) == names


@pytest.mark.parametrize("name", ["coatnet-notes", "vatt-tiny", "imagen-prompts", "timm/gpt"])
def test_a_models_kind_is_in_its_files_and_not_its_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / name, tiny.LLAMA)
    assert family_of(name).recipe == "language"


def test_a_folder_is_one_class_whatever_its_name(tmp_path):
    classes = ["cat;indoor", "maillot", "maillot, tank suit"]
    assert dataset(lay_out(tmp_path, classes)).classes == classes


def test_a_table_that_agrees_with_the_folders_still_gives_its_splits(tmp_path):
    rows = "file,label,split\n0-0.png,cat,train\n0-1.png,cat,test\n1-0.png,dog,train\n1-1.png,dog,test\n"
    write_files(lay_out(tmp_path, ["cat", "dog"]), {"labels.csv": rows})
    assert labels(tmp_path) == {"0-0.png": "cat", "1-0.png": "dog"}


def test_a_table_of_labels_under_another_heading_is_refused_with_the_setting(tmp_path):
    write_files(lay_out(tmp_path, ["batch1", "batch2"], 1), {"labels.csv": "file,species\n0-0.png,cat\n1-0.png,dog\n"})
    with pytest.raises(InputError, match=r"data\.columns\.label=NAME.*data\.labels=folders"):
        dataset(tmp_path)
    assert labels(tmp_path, columns={"label": "species"}) == {"0-0.png": "cat", "1-0.png": "dog"}


@pytest.mark.parametrize("name", ["credits.csv", "credits.xlsx", "~$labels.xlsx"])
def test_a_stray_table_that_cannot_be_read_is_named(tmp_path, name):
    found = dataset(write_files(lay_out(tmp_path, ["cat", "dog"]), {name: "by\nJosé".encode("latin-1")}))
    assert found.classes == ["cat", "dog"] and any(name in note for note in found.notes)


def test_quotes_in_a_table_of_labels_can_be_chosen(tmp_path):
    write_files(lay_out(tmp_path, ["all"]), {"labels.tsv": 'file\tlabel\n0-0.png\t"cat"\n0-1.png\tdog\n'})
    assert labels(tmp_path, quoted=True) == {"0-0.png": "cat", "0-1.png": "dog"}


@pytest.mark.parametrize(
    ("shards", "classes", "num_held_out"),
    [
        ([["batch1/cat", "batch1/dog", "batch2/cat"]], ["cat", "dog"], 0),
        ([["boat"], ["car"], ["train"]], ["boat", "car", "train"], 0),
        ([["train/cat", "train/dog", "test/cat"]], ["cat", "dog"], 1),
    ],
)
def test_folders_in_tar_files(tmp_path, shards, classes, num_held_out):
    image = (lay_out(tmp_path, ["a"], 1) / "a/0-0.png").read_bytes()
    for number, folders in enumerate(shards):
        images.write_tar(tmp_path / f"{number}.tar", {f"{folder}/0.png": image for folder in folders})
    found = dataset(tmp_path / "*.tar", validation_fraction=0)
    assert (found.classes, len(found.held_out.labels)) == (classes, num_held_out)


def test_which_of_two_levels_gives_the_classes_is_told_and_can_be_chosen(tmp_path):
    found = dataset(lay_out(tmp_path, ["2023/cat", "2023/dog", "2024/cat", "2024/dog", "2024/dog/@eaDir"]))
    assert found.classes == ["2023", "2024"]
    assert any("such as 2023 are the classes" in note for note in found.notes)
    data = {"path": [str(tmp_path / "2023"), str(tmp_path / "2024")], "validation_fraction": 0}
    found = ImageDataset(build_config({"model": {"name": "coatnet-tiny"}, "data": data}, {}, "test").data)
    assert (found.classes, len(found.training.labels)) == (["cat", "dog"], 8)
