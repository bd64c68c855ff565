"""Models as they are published: at full size, quantised, and with more in the checkpoint than the language model."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import meshwright
from meshwright import InputError, api
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named
from meshwright.store.weight_source import one_device_mesh
from tests.support import tiny
from tests.support.published import PUBLISHED
from tests.support.references import CONFIGS, require
from tests.support.setups import open_decoder


def planned(folder, model_type, target, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **PUBLISHED[model_type].values}))
    return api.plan(str(folder), settings, target, False)


@pytest.mark.parametrize("model_type", HUB_FAMILIES)
def test_plan_counts_a_published_models_parameters_and_finds_it_room(tmp_path, model_type):
    published = PUBLISHED[model_type]
    plan = planned(tmp_path, model_type, "v5p-512" if published.billions > 25 else "v5p-16")
    assert plan.fits
    assert plan.parameters == pytest.approx(published.billions * 1e9, rel=0.015)
    if published.active_billions:
        assert plan.active_parameters == pytest.approx(published.active_billions * 1e9, rel=0.02)


def test_the_automatic_layout_splits_experts_and_long_sequences(tmp_path):
    with_experts = planned(tmp_path, "qwen3_moe", "h100x8", batch_size=64, **{"lora.rank": 8})
    assert with_experts.fits and with_experts.mesh["expert"] > 1 and with_experts.traffic_bytes["expert"] > 0
    long = planned(tmp_path, "llama", "h100x8", batch_size=1, **{"data.seq_len": 131072})
    assert long.fits and long.mesh["context"] > 1 and long.traffic_bytes["context"] > 0
    assert list(planned(tmp_path, "llama", "h100x8").mesh) == ["data", "fsdp", "model"]


@pytest.mark.parametrize(
    ("model_type", "mesh", "message"),
    [("llama", "expert=8", "this model has none"), ("mixtral", "expert=16", "has 8"), ("llama", "context=8", "500")],
)
def test_a_mesh_that_cannot_split_the_model_is_refused(tmp_path, model_type, mesh, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, model_type, f"h100x{mesh.partition('=')[2]}", mesh=mesh, **{"data.seq_len": 500})


def weights_of(folder):
    model = open_decoder(folder)
    specs = named(Decoder.blueprint(model.config))
    whole = model.weights.on_host(specs)
    for name, array in model.weights.load(specs, one_device_mesh()).items():
        np.testing.assert_array_equal(array, whole[name].astype(np.float32))
    return whole


def assert_same_weights(folder, other):
    found, expected = weights_of(folder), weights_of(other)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name].astype(np.float32), array, err_msg=name)


def copies(peers, tmp_path, name):
    folder, _ = peers.model(name)
    return [shutil.copytree(folder, tmp_path / each) for each in ("changed", "plain")]


def test_mxfp4_is_read_as_transformers_unpacks_it(peers, tmp_path):
    torch, mxfp4 = require("torch"), require("transformers.integrations.mxfp4")
    folder, plain = copies(peers, tmp_path, "gpt-oss")
    tensors = load_file(folder / "model.safetensors")
    floats, random = dict(tensors), np.random.default_rng(0)
    for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
        num_experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = random.integers(0, 256, (num_experts, outputs, inputs // 32, 16), np.uint8)
        scales = tensors[f"{name}_scales"] = random.integers(120, 127, blocks.shape[:-1], np.uint8)
        floats[name] = mxfp4.convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    save_file(tensors, folder / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_weights(folder, plain)
    exported = meshwright.export(folder, tmp_path / "out")
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    assert_same_weights(exported, plain)


@pytest.mark.parametrize("block", [[16, 32], None])
def test_fp8_is_read_as_torch_widens_it_with_blocks_that_do_not_divide(peers, tmp_path, block):
    torch, files = require("torch"), require("safetensors.torch")
    folder, plain = copies(peers, tmp_path, "deepseek")
    tensors = files.load_file(folder / "model.safetensors")
    floats = dict(tensors)
    for name in [each for each in tensors if "_proj" in each and each.endswith("weight")]:
        rows, columns = tensors[name].shape
        height, width = block or (rows, columns)
        scales = torch.rand(-(-rows // height), -(-columns // width), generator=torch.manual_seed(0)) + 0.5
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales if block else scales.squeeze()
        floats[name] = tensors[name].float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
    files.save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    files.save_file(floats, plain / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_same_weights(folder, plain)

    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(InputError, match="does not fit"):
        weights_of(folder)


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5-moe"])
def test_experts_that_were_saved_in_two_tensors_are_read_alike(peers, tmp_path, name):
    folder, _ = peers.model(name)
    model = require("transformers").AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_same_weights(tmp_path, folder)


@pytest.mark.parametrize(
    ("name", "outer"), [("qwen3.5", "qwen3_5"), ("qwen3.5-moe", "qwen3_5_moe"), ("gemma4", "gemma4")]
)
def test_of_a_multimodal_checkpoint_the_language_model_is_read(tmp_path, name, outer):
    transformers = require("transformers")
    text = {"vocab_size": tiny.VOCAB_SIZE, **CONFIGS[name][1]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(tmp_path / "whole")
    alone = transformers.AutoModelForCausalLM.from_config(config.text_config)
    alone.model, alone.lm_head = whole.model.language_model, whole.lm_head
    alone.save_pretrained(tmp_path / "alone")
    assert_same_weights(tmp_path / "whole", tmp_path / "alone")
    assert "only its language model is read" in open_decoder(tmp_path / "whole").notes[0]
