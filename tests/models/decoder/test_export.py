"""Exports, as transformers and PEFT read them."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import meshwright
from meshwright import InputError
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named
from meshwright.store.safetensors_writing import write_weights
from tests.support import tiny
from tests.support.references import CONFIGS, TOKENS, require, torch_logprobs, torch_model


@pytest.mark.parametrize("name", CONFIGS)
def test_traps_18_and_22_every_tensor_comes_back_as_it_was_without_padding(peers, tmp_path, name):
    folder, _ = peers.model(name)
    exported = load_file(meshwright.export(folder, tmp_path / "out") / "model.safetensors")
    original = {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
    assert exported.keys() == original.keys()
    for key, value in original.items():
        np.testing.assert_array_equal(exported[key], value, err_msg=key)


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_reads_the_exported_config_alike(peers, tmp_path, name):
    folder, expected = peers.model(name)
    exported = torch_model(meshwright.export(folder, tmp_path / "out"))
    np.testing.assert_allclose(torch_logprobs(exported, TOKENS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        ("neox", {"lora.targets": "query,value,down"}),
        ("gemma3", {"compute.scan": True}),
        ("phi3", {"lora.targets": "query,value,up"}),
        ("mixtral", {"lora.targets": "q_proj,up_proj"}),
        ("granite-moe", {}),
        ("gpt-oss", {}),
        ("deepseek", {}),
        ("qwen3-next", {"compute.scan": True}),
    ],
)
def test_live_merged_and_adapter_agree(peers, story, tmp_path, name, settings, record_property):
    peft = require("peft")
    folder, before = peers.model(name)
    tiny.finetune(folder, story, tmp_path / "run", settings, lora=3, lr=1e-2)
    ours = meshwright.load(tmp_path / "run").logprobs(TOKENS)
    merged = torch_model(meshwright.export(tmp_path / "run", tmp_path / "hf"))
    adapted = peft.PeftModel.from_pretrained(
        torch_model(folder), meshwright.export(tmp_path / "run", tmp_path / "peft", format="peft")
    )
    errors = [float(np.abs(torch_logprobs(each, TOKENS) - ours).max()) for each in (merged, adapted)]
    record_property("largest_error", max(errors))
    assert max(errors) < 2e-3
    assert np.abs(ours - before).max() > 0.1


def test_an_adapter_on_a_tied_head_is_refused(llama, story, tmp_path):
    with pytest.raises(InputError, match="tied"):
        tiny.finetune(llama, story, tmp_path / "run", {"lora.targets": "query,lm_head"}, lora=2)


@pytest.mark.hub
@pytest.mark.slow
def test_a_tuned_real_model_loads_in_transformers(story, tmp_path, record_property):
    transformers = require("transformers")
    tiny.finetune("openai-community/gpt2", story, tmp_path / "run", steps=2, batch_size=1, lr=1e-4)
    model, folder = meshwright.load(tmp_path / "run"), meshwright.export(tmp_path / "run", tmp_path / "hf")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(tiny.prose(20))["input_ids"]
    assert tokens == model.encode(tiny.prose(20))
    largest = float(np.abs(torch_logprobs(torch_model(folder), tokens) - model.logprobs(tokens)).max())
    record_property("largest_error", largest)
    assert largest < 2e-3


def test_an_export_keeps_the_template_and_stops_at_its_end_of_turn(llama, tmp_path):
    folder = meshwright.export(llama, tmp_path / "out")
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [tiny.EOS, tiny.DONE]
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(folder)
    theirs = tokenizer.apply_chat_template(tiny.chat("a lamp"), add_generation_prompt=True)["input_ids"]
    assert theirs == meshwright.load(folder).encode(tiny.chat("a lamp"))


_SCORE = """
import sys, numpy, torch, transformers
assert transformers.__version__.startswith(sys.argv[1] + "."), transformers.__version__
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = model(torch.tensor(numpy.load(folder + "/tokens.npy"))[None]).logits[0, -16:]
    numpy.save(folder + "/theirs.npy", logits.log_softmax(-1).detach().numpy())
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["4", "5"])
def test_a_scaled_rope_base_survives_at_long_positions(tmp_path, version):
    require("transformers")
    if version == "4" and "MESHWRIGHT_TEST_TRANSFORMERS_4" not in os.environ:
        pytest.skip("MESHWRIGHT_TEST_TRANSFORMERS_4 names no folder with transformers 4 in it")
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    }
    spellings = {
        "old": {"rope_theta": 5e5, "rope_scaling": scaling},
        "new": {"rope_parameters": {"rope_theta": 5e5, **scaling}},
    }
    tokens, folders = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 2000), []
    for name, rope in spellings.items():
        source = tiny.save_model(tmp_path / name, tiny.LLAMA | {"max_position_embeddings": 2048} | rope)
        folders.append(meshwright.export(source, tmp_path / f"{name}-out"))
        np.save(folders[-1] / "tokens.npy", tokens)
    search_path = {"PYTHONPATH": os.environ["MESHWRIGHT_TEST_TRANSFORMERS_4"]} if version == "4" else {}
    subprocess.run([sys.executable, "-c", _SCORE, version, *folders], env=os.environ | search_path, check=True)
    for name, folder in zip(spellings, folders, strict=True):
        ours = meshwright.load(tmp_path / name).logprobs(tokens)[-16:]
        np.testing.assert_allclose(np.load(folder / "theirs.npy"), ours, atol=1e-4)


@pytest.mark.slow
def test_transformers_4_reads_the_later_families_exports_alike(peers, tmp_path):
    if "MESHWRIGHT_TEST_TRANSFORMERS_4" not in os.environ:
        pytest.skip("MESHWRIGHT_TEST_TRANSFORMERS_4 names no folder with transformers 4 in it")
    names = ["gemma", "phi", "phi3", "smollm3", "olmo2", "olmo3", "granite", "granite4"]
    names += ["mixtral", "qwen3-moe", "olmoe", "granite-moe", "glm", "deepseek", "qwen3-next", "lfm2"]
    folders = [meshwright.export(peers.model(name)[0], tmp_path / name) for name in names]
    for folder in folders:
        np.save(folder / "tokens.npy", TOKENS)
    variables = os.environ | {"PYTHONPATH": os.environ["MESHWRIGHT_TEST_TRANSFORMERS_4"]}
    subprocess.run([sys.executable, "-c", _SCORE, "4", *folders], env=variables, check=True)
    errors = {
        name: np.abs(np.load(tmp_path / name / "theirs.npy") - peers.model(name)[1][-16:]).max() for name in names
    }
    assert {name: error for name, error in errors.items() if error > 1e-4} == {}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_exports_are_the_weights_rounded(llama, tmp_path, dtype):
    exported = load_file(meshwright.export(llama, tmp_path / "out", dtype=dtype) / "model.safetensors")
    for name, value in load_file(llama / "model.safetensors").items():
        np.testing.assert_array_equal(exported[name], value.astype(jnp.dtype(dtype)), strict=True)


def test_a_model_split_over_files_reads_back(llama, tmp_path):
    folder = tiny.save_model(tmp_path, tiny.LLAMA)
    (folder / "model.safetensors").unlink()
    config = tiny.decoder_config(tiny.LLAMA)
    weights = tiny.random_weights(Decoder.blueprint(config))
    write_weights(folder, HUB_FAMILIES["llama"].tensors(config), lambda names: weights, np.float32, file_bytes=50_000)
    assert 2 < len(list(folder.glob("model-*.safetensors"))) < len(named(Decoder.blueprint(config)))
    np.testing.assert_array_equal(meshwright.load(folder).logprobs(TOKENS), meshwright.load(llama).logprobs(TOKENS))


def test_a_failed_export_leaves_nothing(tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.LLAMA, edit=lambda weights: weights["final_norm.weight"].fill(1e6))
    with pytest.raises(InputError, match="not finite in float16"):
        meshwright.export(model, tmp_path / "out", dtype="float16")
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
