"""VATT from pretrained towers: an image model's, a text encoder's, and those of the original's checkpoints."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import meshwright
from meshwright import InputError, registry
from meshwright.config.load import load_config
from meshwright.models.vatt.family import VattModel
from meshwright.nn.weights import fill, named
from meshwright.parallel.sharding import Execution
from meshwright.store.weight_source import one_device_mesh
from tests.support import clips, vits

# A tower with the original's attribute names, in TensorFlow's own operations. It saves a checkpoint, and its outputs.
WITH_TENSORFLOW = """
import numpy as np, tensorflow as tf
random = np.random.default_rng(0)
def variable(*shape): return tf.Variable(random.normal(0, 0.2, shape).astype("float32"))
def node(**parts): return tf.train.Checkpoint(**parts)
def dense(*shape): return node(kernel=variable(*shape), bias=variable(shape[-1]))
def norm(): return node(gamma=variable(128), beta=variable(128))
def apply(layer, x): return x @ layer.kernel + layer.bias
def normed(layer, x): return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), layer.beta, layer.gamma, 1e-6)
def tower(sizes, **tokeniser):
    tables = {f"{axis}_position_embeddings": node(embeddings=variable(size, 128)) for axis, size in sizes.items()}
    layers = [
        node(layer_norm=norm(), mha=node(**{name: dense(128, 128) for name in "qkvo"}),
             feed_forward=node(layer_norm=norm(), mlp=node(wi=dense(128, 24), wo=dense(24, 128))))
        for _ in range(11)
    ]
    return node(**tokeniser, agg_embedding=variable(128), pos_embedding_lookup=node(layernorm=norm(), **tables),
                tx=node(layers=layers, final_layer_norm=norm()))
def run(base, tokens, places):
    x = tf.reshape(tokens + normed(base.pos_embedding_lookup.layernorm, places), (-1, 128))
    x = tf.concat([base.agg_embedding[None], x], 0)
    for layer in base.tx.layers:
        q, k, v = (tf.reshape(apply(getattr(layer.mha, name), normed(layer.layer_norm, x)), (-1, 2, 64)) for name in "qkv")
        x += apply(layer.mha.o, tf.reshape(tf.einsum("hqk,khd->qhd", tf.nn.softmax(tf.einsum("qhd,khd->hqk", q, k) / 8), v), (-1, 128)))
        x += apply(layer.feed_forward.mlp.wo, tf.nn.gelu(apply(layer.feed_forward.mlp.wi, normed(layer.feed_forward.layer_norm, x))))
    return normed(base.tx.final_layer_norm, x)[0]
video = tower({"temporal": 2, "vertical": 2, "horizontal": 2}, voxel_to_patch=dense(2, 8, 8, 3, 128))
audio = tower({"temporal": 8}, wave_to_patch=dense(200, 1, 128))
base = node(vid_backbone=node(_base=video), aud_backbone=node(_base=audio), txt_backbone=dense(3, 3))
node(model=node(_base_layer=base), step=tf.Variable(5)).write("ckpt-5")
frames, sound = variable(1, 4, 16, 16, 3).numpy(), variable(1, 1600, 1).numpy()
t, h, w = (getattr(video.pos_embedding_lookup, f"{axis}_position_embeddings").embeddings for axis in ("temporal", "vertical", "horizontal"))
voxels = tf.nn.conv3d(frames, video.voxel_to_patch.kernel, [1, 2, 8, 8, 1], "VALID") + video.voxel_to_patch.bias
waves = tf.nn.conv1d(sound, audio.wave_to_patch.kernel, 200, "VALID") + audio.wave_to_patch.bias
np.savez("expected.npz", video=frames, audio=sound[..., 0], of_video=run(video, voxels, t[:, None, None] + h[:, None] + w),
         of_audio=run(audio, waves, audio.pos_embedding_lookup.temporal_position_embeddings.embeddings))
"""


def config_for(data, **model):
    values = clips.config(data) | {"steps": 30, "augment": {"hue": 0.02, "crop_min": 1}}
    values["data"] = {key: value for key, value in values["data"].items() if key not in ("image_size", "words")}
    values["model"] = {
        "name": "vatt-tiny",
        "architecture": clips.SMALL,
        **{key: str(each) for key, each in model.items()},
    }
    return values


def test_two_towers_of_one_model_search_as_that_model_before_any_training(vit_folder, walls, mixed_media):
    siglip = vit_folder("siglip")
    config = load_config(config_for(walls, video_from=siglip, text_from=siglip), {})
    model = registry.LOADER.starting_model(VattModel, config)
    encoder = model.encoder(Execution(one_device_mesh()), config.data)
    file = mixed_media["image"][2]
    still = encoder.item_of([Image.open(file).resize((40, 40), Image.Resampling.BICUBIC)] * 4, "still")
    expected = vits.Theirs(siglip).outputs([file])
    np.testing.assert_allclose(encoder.encode([still]).values["video_for_text"], expected["vectors"], atol=1e-5)
    np.testing.assert_allclose(encoder.text_vectors(vits.SENTENCES), expected["text"], atol=1e-5)


def test_a_run_needs_neither_model_later_and_reads_words_that_it_never_saw(vit_folder, t5, walls, tmp_path):
    copies = [shutil.copytree(each, tmp_path / each.name) for each in (vit_folder("dinov2"), t5)]
    values = config_for(walls, video_from=copies[0], text_from=copies[1], video_lr_scale=0.1)
    run = meshwright.train(values, out=tmp_path / "run", settings={"data.image_size": 16}, cpu_devices=1).run
    start = registry.LOADER.starting_model(VattModel, load_config(run / "config.json", {}))
    text = {name: spec for name, spec in named(start.blueprint()).items() if name.startswith("towers.text")}
    before = start.load(text, one_device_mesh())
    for each in copies:
        shutil.rmtree(each)

    after = registry.LOADER.open(VattModel, run).load(text, one_device_mesh())
    assert all((before[name] == after[name]).all() for name in text)
    assert meshwright.evaluate(run, walls, cpu_devices=1).retrieval["text_to_video"]["recall_at_1"] == 1
    assert meshwright.embed(run, sentences="submarine", cpu_devices=1).text.any()
    assert (meshwright.export(run, tmp_path / "out", format="onnx") / "tokenizer.json").exists()
    settings = {"task": "action", "data.image_size": 24}
    assert (
        meshwright.finetune(run, walls, out=tmp_path / "actions", steps=1, settings=settings, cpu_devices=1).top1
        is not None
    )


def test_other_models_are_refused(vit_folder, llama, walls, tmp_path):
    for model, message in [
        ({"video_from": vit_folder("xclip")}, "is not a ViT"),
        ({"text_from": vit_folder("vit")}, "is not a CLIP"),
        ({"text_from": llama}, "is not a CLIP"),
        ({"video_from": tmp_path / "nothing"}, "no model folder"),
    ]:
        with pytest.raises(InputError, match=message):
            meshwright.train(config_for(walls, **model), out=tmp_path / "run", cpu_devices=1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    python = os.environ.get("MESHWRIGHT_TEST_TENSORFLOW")
    if not python:
        pytest.skip("needs MESHWRIGHT_TEST_TENSORFLOW, a Python that has TensorFlow")
    folder = tmp_path_factory.mktemp("original")
    done = subprocess.run([python, "-c", WITH_TENSORFLOW], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "ckpt-5", "ckpt-5.index"])
def test_the_towers_of_a_tensorflow_checkpoint_compute_what_tensorflow_does(original, name):
    model = registry.LOADER.open(VattModel, original / name)
    assert "skipped 2 variables outside" in model.notes[0]
    weights = named(model.blueprint())
    arrays = model.load({key: each for key, each in weights.items() if not model.lacks(key)}, one_device_mesh())
    network = fill(model.blueprint(), weights | arrays)
    expected = np.load(original / "expected.npz")
    for modality in ("video", "audio"):
        found = network.encode(modality, expected[modality], Execution(one_device_mesh()))
        np.testing.assert_allclose(found[0, 0], expected[f"of_{modality}"], atol=2e-5)


@pytest.mark.slow
def test_such_a_checkpoint_is_fine_tuned_and_damage_is_named(original, walls, tmp_path):
    with pytest.raises(InputError, match="needs fine-tuning"):
        meshwright.predict(original, walls, cpu_devices=1)
    options = {
        "steps": 1,
        "batch_size": 4,
        "settings": {"task": "sound", "model.freeze_backbone": True},
        "cpu_devices": 1,
    }
    run = meshwright.finetune(original, walls, out=tmp_path / "run", **options).run
    assert json.loads((run / "model/config.json").read_text())["architecture"]["audio"]["layers"] == 11

    damaged = shutil.copytree(original, tmp_path / "damaged")
    (data,) = damaged.glob("*.data-*")
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(InputError, match="fails its checksum"):
        meshwright.finetune(damaged, walls, out=tmp_path / "other", **options)
    (damaged / "ckpt-5.index").write_bytes(b"\0" + (original / "ckpt-5.index").read_bytes()[-60:])
    with pytest.raises(InputError, match="not the index"):
        meshwright.finetune(damaged, walls, out=tmp_path / "other", **options)
