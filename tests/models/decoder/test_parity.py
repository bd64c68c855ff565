"""The decoder against transformers, in float32."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import meshwright
from meshwright.models.decoder import hub_config
from tests.support import tiny
from tests.support.engines import uncached_logprobs
from tests.support.references import CONFIGS, TOKENS, torch_logprobs, torch_model

BOUND = 2e-3
TEXT = 'In 1887 the keeper of the north light wrote:  "Fog, 12 hours; rang the bell."\n\ndef f(x):\n    return x + 1'


def error(model, expected, tokens=TOKENS, **options):
    return np.abs(meshwright.load(model, dtype="float32", **options).logprobs(tokens) - expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_small_models_that_transformers_saved(peers, name, record_property):
    """Through the engine, and through the forward pass that training uses."""
    folder, expected = peers.model(name)
    largest = max(error(folder, expected).max(), np.abs(uncached_logprobs(folder, TOKENS) - expected).max())
    record_property("largest_error", float(largest))
    assert largest < 1e-4


@pytest.mark.parametrize("name", ["neox", "gptj", "llama3", "gemma3", "phi3", "olmo2"])
def test_a_mesh_changes_nothing_even_where_sizes_do_not_divide(peers, name):
    assert error(*peers.model(name), mesh="data=2,fsdp=2,model=2").max() < BOUND


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek", "qwen3-next"])
def test_nor_does_one_that_splits_experts(peers, name):
    assert error(*peers.model(name), mesh="fsdp=2,expert=2,model=2").max() < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "gptj", "mistral", "qwen3-yarn", "gemma2", "gemma3", "ministral3"])
def test_cached_decoding_sees_the_keys_that_transformers_does(peers, name):
    """A prompt of 35 is fed in tiles, and then come single steps."""
    folder, expected = peers.model(name)
    model = meshwright.load(folder, dtype="float32")
    result = model.generate(TOKENS[:35], max_tokens=8, temperature=0)
    assert result.logprobs[0] == pytest.approx(expected[34, result.tokens[0]], abs=BOUND)
    uncached = uncached_logprobs(folder, TOKENS[:35] + result.tokens)
    np.testing.assert_allclose(result.logprobs, uncached[np.arange(34, 42), result.tokens], atol=1e-4)


def test_a_window_that_is_switched_off_is_not_applied(peers, tmp_path):
    (on, with_window), (_, without) = peers.model("qwen2-window-on"), peers.model("qwen2-window-off")
    assert np.abs(with_window - without).max() > 0.1
    # As the hub has it: the window is named, switched off, and no layer types are listed.
    folder = shutil.copytree(on, tmp_path / "off")
    tiny.edit_json(folder / "config.json", use_sliding_window=False, layer_types=None)
    assert json.loads((folder / "config.json").read_text())["sliding_window"] == 4
    assert error(folder, without).max() < BOUND


def plant(monkeypatch, fault):
    def spoilt(layer):
        if fault == "gelu":
            other = {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}[layer.feed_forward.activation]
            return dataclasses.replace(layer, feed_forward=dataclasses.replace(layer.feed_forward, activation=other))
        rotary = dataclasses.replace(layer.mixer.rotary, base=10_000.0)
        return dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, rotary=rotary))

    def read_config(values, place, account):
        config = hub_config.read_config(values, place, account)
        return dataclasses.replace(config, layers=tuple(map(spoilt, config.layers)))

    monkeypatch.setattr("meshwright.models.decoder.family.read_config", read_config)


def real(peers, name):
    tokens = meshwright.load(name).encode(TEXT)
    return name, peers.kept(name, lambda: torch_logprobs(torch_model(name), tokens)), tokens


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(("name", "fault"), [("openai-community/gpt2", "gelu"), ("HuggingFaceTB/SmolLM2-135M", "rope")])
def test_real_models_match_and_a_planted_fault_does_not(peers, monkeypatch, name, fault, record_property):
    reference = real(peers, name)
    right = error(*reference).max()
    plant(monkeypatch, fault)
    wrong = error(*reference).max()
    record_property("largest_error", float(right))
    record_property("planted_error", float(wrong))
    assert right < BOUND < wrong


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"])
def test_granites_match(peers, name, record_property):
    largest = error(*real(peers, f"ibm-granite/{name}")).max()
    record_property("largest_error", float(largest))
    assert largest < BOUND


@pytest.mark.hub
def test_pythia_matches_on_the_mean(peers, record_property):
    mean = error(*real(peers, "EleutherAI/pythia-70m")).mean()
    record_property("mean_error", float(mean))
    assert mean < BOUND


def test_a_planted_rope_base_fails_on_a_small_model_too(peers, monkeypatch):
    plant(monkeypatch, "rope")
    assert error(*peers.model("llama3")).max() > BOUND
