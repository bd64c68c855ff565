"""Exports give our logits in transformers, timm and onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import meshwright
from meshwright import InputError
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.media import examine
from tests.support import images, vits
from tests.support.references import require


def run_onnx(file, values):
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, {session.get_inputs()[0].name: values}), strict=True))


def by_recipe(folder, files):
    """The input of an ONNX export, from nothing but its config.json."""
    recipe = json.loads((folder / "config.json").read_text())["preprocessing"]
    found = []
    for image in map(Image.open, files):
        scale = recipe.get("resize_short_side", 0) / min(image.size)
        size = recipe.get("resize") or [int(scale * side + 1e-9) for side in image.size]
        pixels = np.asarray(image.resize(size, Image.Resampling[recipe["interpolation"].upper()]))
        side = recipe.get("centre_crop", size)[0]
        top, left = ((each - side) // 2 for each in pixels.shape[:2])
        found.append((pixels[top : top + side, left : left + side] / 255 - recipe["mean"]) / recipe["std"])
    return np.stack(found).transpose(0, 3, 1, 2).astype(np.float32)


def logits_of(model, files):
    return vits.ours(meshwright.load(model, cpu_devices=1), files)


@pytest.mark.parametrize("name", vits.MODELS)
def test_transformers_reads_what_it_wrote(name, vit_folder, mixed_media, tmp_path):
    files = mixed_media["clip" if name == "xclip" else "image"]
    before = vits.Theirs(vit_folder(name))
    after = vits.Theirs(meshwright.export(vit_folder(name), tmp_path / "out"))
    assert not after.loading["unexpected_keys"]
    assert all("pooler" in each for each in after.loading["missing_keys"])
    assert after.config.id2label == before.config.id2label
    expected = before.outputs(files)
    for key, values in after.outputs(files).items():
        np.testing.assert_allclose(values, expected[key], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dinov2", {"lora.rank": 2, "data.image_size": 32}),
        ("siglip", {"data.crop": 0.9}),
        ("clip", {"model.freeze_backbone": True}),
    ],
)
def test_a_fine_tuned_classifier_in_transformers_and_onnxruntime(
    name, settings, vit_folder, colours, mixed_media, tmp_path
):
    files = mixed_media["image"]
    run = meshwright.finetune(
        vit_folder(name), colours, out=tmp_path / "run", steps=3, lr=1e-3, settings=settings, cpu_devices=1
    ).run
    found = logits_of(run, files)
    theirs = vits.Theirs(meshwright.export(run, tmp_path / "hf"))
    assert list(theirs.config.id2label.values()) == list(images.COLOURS)
    assert vits.largest_difference(found, theirs.outputs(files)) < 1e-4

    folder = meshwright.export(run, tmp_path / "onnx", format="onnx")
    assert json.loads((folder / "config.json").read_text())["class_names"] == list(images.COLOURS)
    assert vits.largest_difference(found, run_onnx(folder / "model.onnx", by_recipe(folder, files))) < 1e-4


@pytest.mark.parametrize("name", ["vit-bare", "dinov2-gated", "clip", "siglip", "xclip"])
def test_onnxruntime_gives_transformers_outputs_for_any_batch(name, vit_folder, mixed_media, tmp_path):
    files = mixed_media["clip" if name == "xclip" else "image"]
    theirs = vits.Theirs(vit_folder(name))
    expected = theirs.outputs(files)
    folder = meshwright.export(vit_folder(name), tmp_path / "out", format="onnx")
    for count in (1, len(files)):
        ((key, found),) = run_onnx(folder / "model.onnx", theirs.inputs(files[:count])["pixel_values"].numpy()).items()
        np.testing.assert_allclose(found, expected["vectors" if key == "embedding" else key][:count], atol=1e-4)
    if "text" in expected:
        found = run_onnx(folder / "text.onnx", theirs.tokens(vits.SENTENCES).numpy())
        np.testing.assert_allclose(found["embedding"], expected["text"], atol=1e-4)
    operations = {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    assert operations >= {"LayerNormalization", "Softmax"}


def timm_logits(folder, files):
    timm, torch = images.timm(), require("torch")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.open(each)) for each in files])
    with torch.no_grad():
        return {"logits": model(pixels).numpy()}, pixels.numpy(), model.pretrained_cfg["label_names"]


def test_a_coatnet_of_our_own_in_timm_and_onnxruntime(trained, mixed_media, tmp_path):
    files = mixed_media["image"]
    found = logits_of(trained.run, files)
    folder = meshwright.export(trained.run, tmp_path / "timm", format="timm")
    expected, pixels, names = timm_logits(folder, files)
    assert names == list(images.COLOURS)
    assert vits.largest_difference(found, expected) < 1e-4
    assert vits.largest_difference(logits_of(folder, files), expected) < 1e-4
    exported = meshwright.export(trained.run, tmp_path / "onnx", format="onnx")
    assert vits.largest_difference(found, run_onnx(exported / "model.onnx", pixels)) < 1e-4


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_coatnet_names_its_classes_and_goes_out_again(tmp_path, record_property):
    name = "timm/coatnet_nano_rw_224.sw_in1k"
    timm, torch = images.timm(), require("torch")
    files = vits.photographs()
    model = meshwright.load(name, cpu_devices=1)
    found = vits.ours(model, files)
    theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    pixels = torch.stack([transform(vits.ImageOps.exif_transpose(Image.open(each))) for each in files])
    with torch.no_grad():
        difference = vits.largest_difference(found, {"logits": theirs(pixels).numpy()})
    record_property("difference", difference)
    assert difference < 1e-4
    info = timm.data.ImageNetInfo()
    assert all(model.classes[index] == info.index_to_description(index) for index in (0, 281, 999))

    again = timm.create_model(f"local-dir:{meshwright.export(name, tmp_path / 'timm', format='timm')}", pretrained=True)
    assert all(torch.equal(each, theirs.state_dict()[key]) for key, each in again.state_dict().items() if each.ndim)
    folder = meshwright.export(name, tmp_path / "onnx", format="onnx")
    assert vits.largest_difference(found, run_onnx(folder / "model.onnx", pixels.numpy())) < 1e-4


def test_vatts_three_towers_in_onnxruntime(pretrained, walls, tmp_path):
    file = walls / "test/red/red.mp4"
    model = meshwright.load(pretrained.run, settings={"data.views": 1}, cpu_devices=1)
    expected = model.embed(file, sentences="a red wall")
    encoder = model._jobs.encoder
    seen = encoder.look((Clip(file, 0, examine(file).seconds, examine(file)), 0.5))
    folder = meshwright.export(pretrained.run, tmp_path / "out", format="onnx")
    words = json.loads((folder / "config.json").read_text())["preprocessing"]["text"]["words_from_1"]
    found = {
        **run_onnx(
            folder / "model.onnx", (seen["video"][None] / 127.5 - 1).transpose(0, 1, 4, 2, 3).astype(np.float32)
        ),
        **run_onnx(folder / "audio.onnx", seen["audio"][None]),
        **run_onnx(folder / "text.onnx", np.array([[*(words.index(each) + 1 for each in ("a", "red", "wall")), 0]])),
    }
    assert found.keys() == {"video_for_audio", "video_for_text", "audio", "text"}
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(expected, name), atol=1e-4)


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_written(vit_folder, pretrained, colours, llama, tmp_path):
    tiny = meshwright.train(
        "coatnet-tiny",
        out=tmp_path / "run",
        settings={"data.path": colours, "steps": 1, "batch_size": 4, "data.image_size": 8},
        cpu_devices=1,
    )
    for model, options, message in [
        (pretrained.run, {}, "Choose --format from: onnx"),
        (vit_folder("vit"), {"format": "timm"}, "Choose --format from: hf, onnx"),
        (llama, {"format": "onnx"}, "Choose --format from: hf, gguf, mtj, peft"),
        (vit_folder("vit"), {"format": "onnx", "dtype": "bfloat16"}, "is in float32"),
        (vit_folder("siglip2"), {"format": "onnx"}, "keeps each image's shape"),
        (tiny.run, {"format": "timm"}, "Use --format onnx"),
    ]:
        with pytest.raises(InputError, match=message):
            meshwright.export(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_an_export_replaces_an_earlier_one_and_keeps_other_files(vit_folder, tmp_path):
    folder = meshwright.export(vit_folder("clip"), tmp_path / "out", format="onnx")
    (folder / "notes.txt").write_text("mine")
    meshwright.export(vit_folder("vit"), folder, overwrite=True)
    names = {each.name for each in folder.iterdir() if not each.name.startswith(".")}
    assert names == {"README.md", "config.json", "preprocessor_config.json", "model.safetensors", "notes.txt"}
