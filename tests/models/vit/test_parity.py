"""From the file onward, against transformers."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import meshwright
from meshwright import InputError
from meshwright.config.classify import Preprocessing
from meshwright.data.images.stored_image import model_input
from meshwright.models.vit.positions import resized_positions
from tests.support import vits
from tests.support.references import require

PUBLISHED = [
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "google/siglip-base-patch16-224",
    "microsoft/xclip-base-patch32",
]


@pytest.mark.parametrize("name", vits.MODELS)
def test_a_random_model(name, vit_folder, mixed_media, record_property):
    files = mixed_media["clip" if name == "xclip" else "image"]
    found = vits.ours(meshwright.load(vit_folder(name), cpu_devices=1), files)
    difference = vits.largest_difference(found, vits.Theirs(vit_folder(name)).outputs(files))
    record_property("difference", difference)
    assert difference < 1e-4


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(name, record_property):
    files = vits.real("movie1/VID_20191220_170832.mp4") if "xclip" in name else vits.photographs()
    sentences = ["A dog, lying on the floor!", "two men at a/the table", "a car"]
    found = vits.ours(meshwright.load(name, cpu_devices=1), files, sentences)
    difference = vits.largest_difference(found, vits.Theirs(name).outputs(files, sentences))
    record_property("difference", difference)
    assert difference < 1e-4


@pytest.mark.parametrize(("name", "mesh"), [("dinov2-gated", "fsdp=2,model=4"), ("xclip", "data=2,fsdp=2,model=2")])
def test_a_mesh_changes_nothing(name, mesh, vit_folder, mixed_media):
    files = mixed_media["clip" if name == "xclip" else "image"]
    found = vits.ours(meshwright.load(vit_folder(name), mesh=mesh), files)
    assert vits.largest_difference(found, vits.Theirs(vit_folder(name)).outputs(files)) < 1e-4


@given(st.integers(1, 9), st.integers(1, 12))
def test_positions_are_resized_as_torch_does(old, new):
    torch = require("torch")
    table = np.random.default_rng(0).normal(size=(1 + old**2, 3)).astype(np.float32)
    grid = torch.tensor(table[1:]).T.reshape(1, 3, old, old)
    expected = torch.nn.functional.interpolate(grid, (new, new), mode="bicubic").reshape(3, -1).T
    np.testing.assert_allclose(resized_positions(table, 1 + new**2, 1), [table[0], *expected], atol=1e-5)


@given(st.integers(4, 900), st.integers(4, 900), st.integers(2, 16))
def test_an_image_keeps_the_shape_that_transformers_gives_it(width, height, side):
    size_for = require("transformers.models.siglip2.image_processing_pil_siglip2").get_image_size_for_max_num_patches
    preprocessing = Preprocessing(image_size=4 * side, framing="aspect", patch_size=4)
    grid = model_input(Image.new("RGB", (width, height)), preprocessing)["grids"]
    assert tuple(4 * grid) == size_for(height, width, 4, side**2)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"num_channels": 1}, "num_channels = 1 is not supported"),
        ("config.json", {"hidden_act": "mish"}, "activation 'mish'"),
        ("config.json", {"num_attention_heads": 5}, "5 heads do not divide"),
        ("config.json", {"num_hidden_layers": 1}, "for which the config has no place"),
        ("config.json", {"id2label": {"0": "a", "2": "b", "3": "c"}}, "without a gap"),
        ("preprocessor_config.json", {"size": {"height": 40, "width": 48}}, "only resizing to a square"),
        ("preprocessor_config.json", {"rescale_factor": 1}, "1/255"),
    ],
)
def test_what_it_cannot_follow_is_refused(file, changes, message, vit_folder, tmp_path):
    folder = shutil.copytree(vit_folder("vit"), tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    with pytest.raises(InputError, match=message):
        meshwright.load(folder, cpu_devices=1)


def test_an_unknown_key_and_a_missing_processor_are_named(vit_folder, mixed_media, tmp_path, command):
    folder = shutil.copytree(vit_folder("vit"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"rope": 1}))
    status, _, errors = command(f"predict {folder} {mixed_media['image'][0]} --cpu-devices 1")
    assert status == 0 and "'rope' is ignored" in errors and "no preprocessor_config.json" in errors
