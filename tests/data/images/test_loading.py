"""Every kind of data set, as people really store it."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from meshwright import InputError
from meshwright.config.classify import Augment, ImageColumns, Preprocessing
from meshwright.config.load import build_config
from meshwright.data.classes import class_numbers
from meshwright.data.columns import TableRules
from meshwright.data.images.augment import OPERATIONS, augmented, mixed
from meshwright.data.images.finding import ImageFinder
from meshwright.data.images.stored_image import StoredImage, centred, decode
from meshwright.errors import Unreadable
from meshwright.nn.losses import classification_scores
from tests.support import images
from tests.support.images import contents, dataset, expected, write_tar
from tests.support.references import require
from tests.support.setups import prepared

FASHION = Path("/usr/share/datasets/fashion-mnist")
NAMES = list(images.COLOURS)


@pytest.fixture
def files(tmp_path):
    return images.class_folders(tmp_path / "set", 2)


def test_folders_may_be_wrapped_linked_and_littered(files, tmp_path):
    (tmp_path / "set/red/.DS_Store").write_text("x")
    (tmp_path / "set/notes.csv").write_text("a,b")
    (tmp_path / "set/red/loop").symlink_to(tmp_path / "set")
    (tmp_path / "links").mkdir()
    for name in NAMES:
        (tmp_path / "links" / name).symlink_to(tmp_path / "set" / name)
    assert contents(tmp_path / "set") == expected(files)
    (tmp_path / "set/red/loop").unlink()
    assert contents(tmp_path / "links") == expected(files)
    shutil.rmtree(tmp_path / "links")
    assert contents(tmp_path) == expected(files)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,label", "{0.parent.name}/{0.name},{1}"),
        ("\ufeffMy images\n\nClass;File Name", "{1};{0.parent.name}\\{0.name}\r\n;"),
        ("id\tcategory", "{0.stem}\t {1} "),
        ('"Image", "Label"', '"{0}", "{1}"'),
    ],
)
def test_tables(files, tmp_path, header, row):
    (table := tmp_path / "set/labels.CSV").write_text(
        "\n".join([header, *(row.format(*each) for each in files.items())])
    )
    assert contents(table) == expected(files)


def test_numbered_images_that_a_spreadsheet_wrote_with_a_point(files, tmp_path):
    (tmp_path / "numbered").mkdir()
    for number, file in enumerate(files):
        shutil.copy(file, tmp_path / f"numbered/{number}.png")
    rows = [f"{number}.0,{label}" for number, label in enumerate(files.values())]
    (table := tmp_path / "numbered/labels.csv").write_text("\n".join(["id,label", *rows]))
    assert contents(table) == expected(files)


def test_a_competitions_layout_holds_out_a_part_of_its_training_split(files, tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"game/{split}_images").mkdir(parents=True)
        for file in files:
            shutil.copy(file, tmp_path / f"game/{split}_images/{split}-{file.name}")
    (tmp_path / "game/train.csv").write_text(
        "id,target\n" + "".join(f"train-{f.stem},{NAMES.index(n)}.0\n" for f, n in files.items())
    )
    (tmp_path / "game/test.csv").write_text("id\n" + "".join(f"test-{file.stem}\n" for file in files))
    (tmp_path / "game/sample_submission.csv").write_text("id,target\n")
    found = dataset(tmp_path / "game", validation_fraction=0.34)
    assert (found.classes, len(found.training.labels), len(found.held_out.labels)) == (["0", "1", "2"], 4, 2)
    assert contents(tmp_path / "game", class_names=NAMES) == expected(files)


def test_parquet_as_the_datasets_library_writes_it(files, tmp_path):
    datasets = require("datasets")
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=NAMES[::-1]))
    rows = {"img": [{"bytes": file.read_bytes(), "path": None} for file in files], "label": list(files.values())}
    (tmp_path / "hub/data").mkdir(parents=True)
    for split in ("train", "test"):
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / f"hub/data/{split}-00000-of-00001.parquet")
    assert contents(tmp_path / "hub") == expected(files)
    assert (dataset(tmp_path / "hub").classes, len(dataset(tmp_path / "hub").held_out.labels)) == (NAMES[::-1], 6)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset_shards(files, tmp_path, suffix):
    for shard in range(2):
        members = {}
        for index, (file, label) in list(enumerate(files.items()))[3 * shard : 3 * shard + 3]:
            note = (
                {f"a.b/{index}.cls": b"%d\n" % NAMES.index(label)}
                if shard
                else {f"a.b/{index}.json": json.dumps({"label": NAMES.index(label)}).encode()}
            )
            members |= note | {f"a.b/{index}.PNG": file.read_bytes()}
        write_tar(tmp_path / f"shard-{shard:03}.{suffix}", members)
    for pattern in ("{000..001}", "*"):
        assert contents(tmp_path / f"shard-{pattern}.{suffix}", class_names=NAMES) == expected(files)


@pytest.mark.parametrize(
    ("name", "names_file", "coarse"),
    [("data_batch_1.bin", "batches.meta.txt", b""), ("train.bin", "fine_label_names.txt", b"\7")],
)
def test_cifar(tmp_path, name, names_file, coarse):
    pixels = [np.asarray(images.noisy(colour, 0, (32, 32))) for colour in images.COLOURS.values()]
    (tmp_path / name).write_bytes(
        b"".join(coarse + bytes([n]) + each.transpose(2, 0, 1).tobytes() for n, each in enumerate(pixels))
    )
    (tmp_path / names_file).write_text("\n".join(NAMES) + "\n\n")
    assert contents(tmp_path) == [(each.tobytes(), label) for each, label in zip(pixels, NAMES, strict=True)]


def test_mnists_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 2051, 3, 4, 5) + pixels.tobytes())
    )
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I3B", 2049, 3, 10, 2, 2)))
    assert dataset(tmp_path).classes == ["2", "10"]
    assert contents(tmp_path)[0] == (np.repeat(pixels[0], 3).tobytes(), "10")


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_holds_out_its_test_set():
    found = dataset(FASHION)
    assert (np.bincount(found.training.labels).tolist(), np.bincount(found.held_out.labels).tolist()) == (
        [6000] * 10,
        [1000] * 10,
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"red/red00.png,red\nblue/blue00.png,blue", "no image column"),
        ("a.csv", b"path,colour\nred/red00.png,red", "have no labels"),
        ("a.csv", b"path,label\ngone.png,red\nlost.png,blue", "No image can be read.*gone.png"),
        ("a.jsonl", b'{"path": "red/red00.png", "label": [[1], 2]}', "line 1: the label is"),
        ("a.parquet", b"PAR1 cut", "not a whole Parquet file"),
        ("a.tar", b"x" * 600, "as a tar file"),
        ("a.bin", b"x" * 3000, "whole number of CIFAR records"),
        ("data_batch_1", b"\x80\x02}q", "pickled"),
        ("train-images-idx3-ubyte", b"", "no train-labels-idx1-ubyte beside"),
    ],
)
def test_bad_files_are_named(files, tmp_path, name, content, message):
    (tmp_path / "set" / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset(tmp_path / "set" / name)


def test_unreadable_images_are_named_and_counted_until_repaired(files, tmp_path):
    first, whole = next(iter(files)), next(iter(files)).read_bytes()
    first.write_bytes(whole[: len(whole) // 2])
    (tmp_path / "set/red/empty.JPG").touch()
    for _ in range(2):
        (note, *_), found = dataset(tmp_path / "set").notes, contents(tmp_path / "set")
        assert all(each in note for each in ("2 unreadable images", "blue00.png (", "empty.JPG (")), note
        assert found == expected(dict(list(files.items())[1:]))
    first.write_bytes(whole)
    assert contents(tmp_path / "set") == expected(files)


def test_a_row_without_an_image_is_counted(files, tmp_path):
    table = pyarrow.table({"image": [file.read_bytes() for file in files] + [None], "label": [*files.values(), "red"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert "a.parquet, row 7" in dataset(tmp_path / "a.parquet").notes[0]
    assert ImageFinder(str(tmp_path / "a.parquet"), ImageColumns(), TableRules(), None, True).first_of("train") is None


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (8, 8), 70), "a.JPEG", (70, 70, 70)),
        (Image.new("RGBA", (8, 8), (200, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("I;16", (8, 8), 257 * 90), "a.png", (90, 90, 90)),
        (Image.new("F", (8, 8), 0.2), "a.tif", (51, 51, 51)),
        (Image.new("RGB", (8, 8), (0, 0, 255)).quantize(), "a.gif", (0, 0, 255)),
    ],
)
def test_every_mode_becomes_the_right_colour(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    np.testing.assert_allclose(decode(StoredImage(name, None, tmp_path / name)).getpixel((3, 3)), colour, atol=2)


def test_a_rotated_photo_is_turned_and_floats_out_of_range_are_refused(tmp_path):
    upright, exif = images.noisy((128,) * 3, 0), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert decode(StoredImage("a", None, tmp_path / "a.png")).tobytes() == upright.tobytes()
    Image.new("F", (4, 4), 200.0).save(tmp_path / "a.tif")
    with pytest.raises(Unreadable, match="not within 0 to 1"):
        decode(StoredImage("a", None, tmp_path / "a.tif"))


def test_labels_find_their_classes():
    def numbers(labels, classes, nameless=False):
        return class_numbers(labels, classes, "data", nameless).tolist()

    assert numbers(["Dog", "cat"], ["cat", "dog"]) == numbers(["1", "0"], ["cat", "dog"]) == [1, 0]
    assert numbers(["n02", "n01"], ["0", "1"], nameless=True) == [1, 0]
    for labels, classes in (
        (["dig"], ["cat", "dog"]),
        (["0", "1"], ["1", "2"]),
        (["a", "b"], ["0", "1"]),
        (["n01440764", "n02102040"], ["cat", "dog"]),
    ):
        with pytest.raises(InputError, match="none of the 2 classes"):
            numbers(labels, classes)


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 2**32))
def test_any_shape_of_image_gives_a_square(width, height, seed):
    image, view = Image.new("RGB", (width, height)), Preprocessing(image_size=16)
    settings = Augment(operations=4, magnitude=seed % 31, erase=0.5, crop_min=0.08)
    assert (
        augmented(image, view, settings, np.random.default_rng(seed)).shape
        == np.shape(centred(image, view))
        == (16, 16, 3)
    )


def test_each_of_randaugments_operations_does_something_else():
    image = Image.fromarray(np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)).resize((32, 32))
    assert len({image.tobytes(), *(each(image, 0.7).tobytes() for each in OPERATIONS)}) == 16


@given(st.integers(0, 2**32), st.sampled_from([(0.8, 0), (0, 1), (0.2, 1)]))
def test_a_mixed_label_is_the_share_of_the_pixels(seed, alphas):
    white, settings = np.full((12, 12, 3), 255, np.uint8), Augment(mixup=alphas[0], cutmix=alphas[1])
    pixels, share = mixed(white, 0 * white, settings, np.random.default_rng(seed))
    assert pixels.mean() / 255 == pytest.approx(share, abs=0.003)


def test_an_example_depends_on_its_position_alone_and_an_epoch_holds_each_once(colours):
    setup = prepared(build_config(images.config(colours), {}, "config"))
    whole = setup.batches.training(np.arange(66))
    for name, values in setup.batches.training(np.array([41, 2, 7])).items():
        np.testing.assert_array_equal(values, whole[name][[41, 2, 7]])
    assert np.bincount(whole["labels"][:33, 0]).tolist() == [11] * 3
    assert len({each.tobytes() for each in whole["pixels"]}) > 60


def test_ties_and_nans_are_not_right_answers():
    logits = np.float32([[0] * 7, [0] * 7, [0] * 7, [np.nan] * 7])
    found = classification_scores(logits, np.int32([0, 4, 5, 0]))
    assert (found["top1"].tolist(), found["top5"].tolist()) == ([1, 0, 0, 0], [1, 1, 0, 0])


def test_the_images_of_an_array_file_keep_the_names_that_predict_has_given_them(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(b"".join(bytes([label]) + bytes(3072) for label in (0, 1, 0, 1)))
    names = [each.name for each in images.dataset(tmp_path, validation_fraction=0).training.images]
    assert names[1] == f"{tmp_path / 'data_batch_1.bin'}, picture 2"
