"""Photographs as cameras save them, and files that are small on disk and huge in memory."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from meshwright.data.images import checking, decoding
from meshwright.data.images.stored_image import StoredImage, decode
from meshwright.data.v1.images import WholeImage
from meshwright.errors import Unreadable
from tests.support import images
from tests.support.images import dataset


def decoded(path):
    return decode(StoredImage(path.name, None, path))


@pytest.mark.parametrize("suffix", ["heic", "HEIC", "heif"])
def test_a_class_of_heic_files(tmp_path, suffix):
    for file, colour in images.class_folders(tmp_path, 2).items():
        if colour == "red":
            Image.open(file).save(file.with_suffix(f".{suffix}"), format="HEIF", quality=95)
            file.unlink()
    found = dataset(tmp_path, validation_fraction=0)
    assert (found.classes, len(found.training.labels)) == (list(images.COLOURS), 6)
    mean = np.asarray(decode(found.training.images[-1])).mean((0, 1))
    np.testing.assert_allclose(mean, images.COLOURS["red"], atol=8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    images.noisy((99, 99, 99), 0).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(decoded(path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01"]
)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_costs_no_pixel(tmp_path, suffix, exif):
    image = images.noisy((99, 99, 99), 0)
    image.save(tmp_path / f"clean.{suffix}")
    image.save(tmp_path / f"damaged.{suffix}", exif=exif)
    np.testing.assert_array_equal(decoded(tmp_path / f"damaged.{suffix}"), decoded(tmp_path / f"clean.{suffix}"))


def test_a_class_that_loses_every_image_is_named(tmp_path):
    for file, colour in images.class_folders(tmp_path, 2).items():
        if colour == "red":
            file.write_text("not an image")
    assert any("lost every image of 1 label: red" in note for note in dataset(tmp_path).notes)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16"])
def test_a_large_image_is_shrunk_in_strips_to_what_it_would_be_whole(tmp_path, monkeypatch, mode):
    image = images.noisy((99, 99, 99), 0, size=(61, 50)).convert("L" if mode == "I;16" else mode).convert(mode)
    image.save(path := tmp_path / "a.png")
    expected = decoded(path).reduce(3)
    for name, value in {"KEPT_PIXELS": 1000, "_SHRUNK_PIXELS": 400, "_STRIP_PIXELS": 500}.items():
        monkeypatch.setattr(decoding, name, value)
    np.testing.assert_array_equal(decoded(path), expected)


@pytest.mark.parametrize(("mode", "size"), [("1", (2**14, 2**13 + 1)), ("1", (2**18 + 1, 1))])
def test_an_image_past_a_limit_is_not_decoded(tmp_path, mode, size):
    Image.new(mode, size).save(tmp_path / "a.png")
    with pytest.raises(Unreadable, match="larger than the limit"):
        decoded(tmp_path / "a.png")


def test_the_keys_of_cached_checks_stay_as_they_were():
    pixels = np.zeros((2, 2, 3), np.uint8)
    keys = [checking._key([kind("a", "b", pixels=pixels)]) for kind in (StoredImage, WholeImage)]
    assert keys == ["09e5882cc287b81fe3f3b9781759ed72", "d98885c565d1063008733e611c798d19"]
