"""Reading hub configs and weights, and refusing those that would give a wrong model."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import meshwright
from meshwright import InputError
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.store.safetensors_files import StoredTensor
from tests.support import tiny
from tests.support.setups import open_decoder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"residual_multiplier": 0.22}, "'residual_multiplier' is unknown"),  # In an architecture of the user's own.
        ({"rope_thetta": 5e5}, "Did you mean 'rope_theta'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}}, "older keys"),
        ({"hidden_act": "gelu_10"}, "activation"),
        ({"num_key_value_heads": 4}, "cannot share"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        tiny.decoder_config(tiny.LLAMA | change)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "safetensors only"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: (folder / "config.json").write_text("{\n,"), "line 2"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "an adapter of the type"),
        (lambda folder: tiny.edit_json(folder / "config.json", num_hidden_layers=3), "lacks the tensor"),
        (lambda folder: tiny.edit_json(folder / "config.json", num_hidden_layers=1), "has no place"),
        (lambda folder: tiny.edit_json(folder / "config.json", intermediate_size=32), "calls for"),
        (
            lambda folder: rewrite(folder, lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]})),
            "differ",
        ),
        (
            lambda folder: (folder / "model.safetensors.index.json").write_text(
                '{"weight_map": {"a": "../x.safetensors"}}'
            ),
            "own folder",
        ),
    ],
)
def test_a_damaged_folder_is_named_before_a_run_is_made(llama, story, tmp_path, damage, message):
    damage(shutil.copytree(llama, tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        tiny.finetune(tmp_path / "model", story, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_device_reads_only_its_slice(llama, monkeypatch):
    source = open_decoder(llama)
    source.weights.fingerprint()
    sizes, read = [], StoredTensor.read

    def counting(self, index):
        values = read(self, index)
        sizes.append(values.size / np.prod(self.shape))
        return values

    monkeypatch.setattr(StoredTensor, "read", counting)
    source.load(named(Decoder.blueprint(source.config)), build_mesh(MeshShape(fsdp=8), jax.devices("cpu")), np.float32)
    assert set(sizes) == {1 / 8}


def test_gemma_3_with_a_vision_tower_gives_its_language_model(tmp_path):
    text = tiny.LLAMA | {"model_type": "gemma3_text", "head_dim": 8, "vocab_size": tiny.VOCAB_SIZE}
    plain, nested = (tiny.save_model(tmp_path / name, text) for name in ("plain", "nested"))
    (nested / "config.json").write_text("{}")
    tiny.edit_json(nested / "config.json", model_type="gemma3", text_config=text, vision_config={"patch_size": 14})
    tensors = {f"language_model.{name}": value for name, value in load_file(plain / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.probe": np.ones(3, np.float32)}, nested / "model.safetensors")
    np.testing.assert_array_equal(*(meshwright.load(each).logprobs("a lamp") for each in (plain, nested)))
