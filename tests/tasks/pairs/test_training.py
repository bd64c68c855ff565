"""Contrastive fine-tuning of CLIP, SigLIP and X-CLIP."""

import json
import shutil
import struct

import jax.numpy as jnp
import numpy as np
import pytest

import meshwright
from meshwright import api, registry
from meshwright.nn.losses import pair_losses
from tests.support import vits
from tests.support.references import require

PLAIN = {
    "augment.crop_min": 1,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "optimizer.epsilon": 1e-5,
}


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def captioned(mixed_media, tmp_path):
    (tmp_path / "data").mkdir()
    for file, text in zip(mixed_media["image"], vits.SENTENCES, strict=True):
        shutil.copy(file, tmp_path / "data")
        (tmp_path / "data" / file.name).with_suffix(".txt").write_text(text)
    return tmp_path / "data"


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_the_losses_and_the_export_are_those_of_transformers(name, vit_folder, captioned, tmp_path):
    torch = require("torch")
    run = meshwright.finetune(
        vit_folder(name), captioned, out=tmp_path / "run", steps=5, lr=1e-3, settings=PLAIN, cpu_devices=1
    ).run
    files = sorted(captioned.glob("*.jpg"))
    theirs = vits.Theirs(vit_folder(name))
    parameters = list(theirs.model.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-3, eps=1e-5, weight_decay=0)
    inputs = theirs.inputs(files) | {"input_ids": theirs.tokens(vits.SENTENCES)}
    expected = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = theirs.model(**inputs, return_loss=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses(run), expected, atol=2e-4)
    found = vits.ours(meshwright.load(run, cpu_devices=1), files)
    assert vits.largest_difference(found, vits.Theirs(meshwright.export(run, tmp_path / "out")).outputs(files)) < 1e-4


@pytest.mark.parametrize("sigmoid", [False, True])
def test_padding_counts_for_nothing_and_a_repeated_text_is_no_negative(sigmoid):
    logits = jnp.array([[9.0, 9, -9, 50], [9, 9, -9, 50], [-9, -9, 9, 50], [50, 50, 50, 50]])
    texts = jnp.array([0, 0, 1, 0])
    found = pair_losses(logits, texts[:, None] == texts[None], jnp.arange(4) < 3, sigmoid)
    shared = 0 if sigmoid else np.log(2)
    np.testing.assert_allclose(found, [shared, shared, 0, 0], atol=1e-3)


def test_captions_choose_pairs_and_labels_a_classifier(vit_folder, painted, colours):
    def recipe(data, **settings):
        return api.config_for(vit_folder("siglip"), [str(data)], {}, settings).recipe

    assert (recipe(painted), recipe(colours), recipe(painted, recipe="classify")) == ("pairs", "classify", "classify")


def test_the_classes_of_mnists_files_are_no_captions(vit_folder, tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 2, 4, 4) + bytes(32))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2) + bytes([0, 1]))
    assert registry.recipe_for(vit_folder("siglip"), [str(tmp_path)], {}) == "classify"


def test_xclip_refuses_several_labels_for_a_clip(vit_folder, walls, tmp_path):
    rows = [f"{file},{file.parent.name};wall" for file in walls.glob("train/*/2.mp4")]
    (tmp_path / "clips.csv").write_text("\n".join(["path,label", *rows]))
    with pytest.raises(meshwright.InputError, match="have several labels"):
        meshwright.finetune(vit_folder("xclip"), tmp_path / "clips.csv", out=tmp_path / "run", cpu_devices=1)


@pytest.mark.slow
def test_a_mesh_and_accumulation_keep_every_negative(vit_folder, painted, tmp_path):
    options = {"steps": 3, "batch_size": 8, "lr": 1e-3, "lora": 2}
    settings = {"optimizer.epsilon": 1e-4, "model.freeze_text": True}
    one = meshwright.finetune(
        vit_folder("clip"), painted, out=tmp_path / "one", settings=settings, cpu_devices=1, **options
    )
    settings |= {"compute.micro_batch_size": 4, "mesh": "data=2,fsdp=2,model=2"}
    many = meshwright.finetune(vit_folder("clip"), painted, out=tmp_path / "many", settings=settings, **options)
    np.testing.assert_allclose(losses(many.run), losses(one.run), atol=1e-5)
    before, after = (
        meshwright.embed(each, sentences="red", cpu_devices=1).text for each in (vit_folder("clip"), many.run)
    )
    np.testing.assert_array_equal(before, after)
    assert meshwright.evaluate(one.run, painted, cpu_devices=1).retrieval["text_to_image"]["queries"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("by_label", [False, True])
def test_xclip_learns_from_subtitles_or_from_labels(by_label, vit_folder, walls, tmp_path):
    data = shutil.copytree(walls, tmp_path / "data", ignore=shutil.ignore_patterns("*.srt" if by_label else ""))
    result = meshwright.finetune(
        vit_folder("xclip"), data, out=tmp_path / "run", steps=40, batch_size=8, lr=2e-3, cpu_devices=1
    )
    assert result.validation_loss < 0.3 * result.validation_loss_before
    found = meshwright.evaluate(result.run, data, cpu_devices=1)
    if by_label:
        assert found.top1 == 1
        assert meshwright.predict(result.run, data / "test/red", cpu_devices=1)[0].label == "red"
    else:
        # A search would subtract general sentences, whose words this model has never seen.
        sentences = [f"A {each.name} wall." for each in sorted((data / "test").iterdir())]
        vectors = meshwright.embed(result.run, data / "test", sentences=sentences, cpu_devices=1)
        assert (vectors.text @ vectors.video_for_text.T).argmax(1).tolist() == [0, 1, 2, 3]
        assert found.retrieval["text_to_video"]["queries"] == 4
        assert any("skipped 4 clips with no text" in each for each in result.notes)
