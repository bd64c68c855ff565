"""Starting from an image, and painting a part of one anew."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import meshwright
from meshwright.models.imagen.editing import Edit, NamedFile
from tests.tasks.denoise.test_training import colour_of


@pytest.fixture(scope="module")
def model(base):
    return meshwright.load(base.run, cpu_devices=1)


@settings(max_examples=16)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["ddim", "ddpm", "dpm++", "edm"]))
def test_unmasked_pixels_stay_exactly_as_they_were(model, height, width, sampler):
    random = np.random.default_rng([height, width])
    image, mask = random.integers(256, size=(height, width, 3), dtype=np.uint8), random.random((height, width)) < 0.3
    mask[0, 0] = True
    pixels = model.draw("a red wall", init_image=image, mask=mask, sampler=sampler, steps=3, seed=0)[0].pixels
    assert np.array_equal(pixels[~mask], image[~mask]) and not np.array_equal(pixels[mask], image[mask])


def test_the_new_part_follows_the_rest_and_the_strength_says_how_much_changes(model):
    green = np.tile(np.uint8([30, 200, 30]), (4, 4, 1))
    holed, mask = green.copy(), np.zeros((4, 4), bool)
    holed[1, 1], mask[1, 1] = (255, 0, 255), True
    filled = model.draw("a wall", init_image=holed, mask=mask, guidance=0, n=4, seed=0)  # So, with no prompt at all.
    assert {colour_of(each.pixels[1:2, 1:2]) for each in filled} == {"green"}
    found = [model.draw("a red wall", init_image=green, strength=each, seed=0)[0] for each in (0.15, 1)]
    assert [colour_of(each.pixels) for each in found] == ["green", "red"]
    assert np.array_equal(found[1].pixels, model.draw("a red wall", seed=0)[0].pixels)


def test_what_is_kept_keeps_its_transparency_and_shows_nothing_of_what_goes():
    image = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
    mask = np.tri(16, dtype=bool)
    edit, other = (Edit.of(each, mask, None) for each in (image, image * ~mask[:, :, None]))
    result = edit.finished(np.zeros((4, 4, 3), np.uint8))
    assert np.array_equal(result[~mask], image[~mask]) and (result[mask, 3] == 255).all()
    assert np.array_equal(result, other.finished(np.zeros((4, 4, 3), np.uint8)))
    kept = edit.canvas(4).kept
    assert kept.any() and np.array_equal(edit.canvas(4).pixels[kept], other.canvas(4).pixels[kept])


def test_the_new_part_of_a_larger_image_meets_the_rest_without_a_seam():
    mask = np.zeros((200, 400), bool)
    mask[:, 150:] = True
    edit = Edit.of(np.full((200, 400, 3), 100, np.uint8), mask, None)
    row = edit.finished(np.full((4, 4, 3), 200, np.uint8))[100, :, 0].astype(int)
    assert (row[:150] == 100).all() and (row[260:] == 200).all()
    assert np.abs(np.diff(row)).max() <= 2


def test_a_small_mask_is_not_called_nothing():
    mask = np.zeros((100, 100), bool)
    mask[:5, :5] = True
    assert "white 0.25% is painted" in Edit.of(np.zeros((100, 100, 3), np.uint8), mask, None).describe(4)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return NamedFile("mask", file.getvalue())


def test_a_mask_means_the_same_however_it_was_saved():
    marked = np.zeros((16, 24), bool)
    marked[:8, :8] = True
    white = Image.fromarray(marked).convert("L")
    cut_out = Image.new("RGBA", (24, 16), "orange")
    cut_out.putalpha(Image.fromarray(~marked))
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = [
        *(saved(white.convert(mode)) for mode in ("1", "P", "RGB", "RGBA", "LA")),
        *map(saved, (cut_out, Image.fromarray(np.uint8(marked)), Image.fromarray(np.uint16(marked) * 65535))),
        saved(white, "JPEG"),
        saved(white.transpose(Image.Transpose.ROTATE_90), exif=turned),
        *(marked, np.float32(marked), np.asarray(cut_out), white),
    ]
    for form in forms:
        np.testing.assert_array_equal(Edit.of(np.zeros((16, 24, 3), np.uint8), form, None).repainted, marked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--init-image a.png --mask small.png", "The mask is 4x6 pixels, and the starting image is 8x8."),
        ("--init-image a.png --mask a.png", "marks nothing"),
        ("--mask a.png", "Add --init-image"),
        ("--init-image a.png --strength 1.5", "The strength is 1.5"),
        ("--init-image a.png --strength nan", "The strength is nan"),
        ("--init-image absent.png", "absent.png cannot be read: No such file"),
        ("--init-image a.png --mask cut.png", "The mask cut.png cannot be read"),
    ],
)
def test_mistakes_are_named(base, command, tmp_path, options, message):
    Image.new("RGB", (8, 8)).save("a.png")
    Image.new("L", (4, 6), "white").save("small.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:45])
    status, _, log = command(f"generate {base.run} wall --out new {options}")
    assert (status, message in log, (tmp_path / "new").exists()) == (2, True, False), log


@pytest.mark.slow
def test_a_second_stage_alone_enlarges_an_image(pipeline_folder):
    first, second = pipeline_folder("if-1"), pipeline_folder("if-2")
    options = {"steps": 2, "seed": 0, "cpu_devices": 1}
    small = meshwright.draw(first, "a wall", **options)[0].pixels
    alone = meshwright.draw(second, "a wall", init_image=small, **options)[0].pixels
    np.testing.assert_array_equal(alone, meshwright.draw(first, "a wall", upscaler=second, **options)[0].pixels)
    with pytest.raises(meshwright.InputError, match="nothing to enlarge"):
        meshwright.draw(second, "a wall")
