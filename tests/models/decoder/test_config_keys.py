"""A key that transformers ignores is a note, and one that it heeds is computed alike or refused."""

import json
import shutil

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.io.account import Account
from meshwright.models.decoder.hub_config import read_config
from tests.support import tiny
from tests.support.references import TOKENS, torch_logprobs, torch_model


def changed(peers, tmp_path, name, change):
    folder, expected = peers.model(name)
    tiny.edit_json(shutil.copytree(folder, tmp_path / "model") / "config.json", **change)
    return tmp_path / "model", expected


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"n_special": 0, "predict_special_tokens": True, "rope_theta": 5.0}),
        ("gemma2", {"sliding_window_size": 2}),
        ("llama3", {"max_sequence_length": 8, "residual_multiplier": 0.22, "rope_thetta": 5.0}),
        ("qwen2-window-off", {"auto_map": {"AutoModel": "modeling_own.Model"}, "mlp_bias": True}),
        ("mistral", {"attention_bias": True}),
        ("gptj", {"scale_attn_by_inverse_layer_idx": True, "rotary": False}),
    ],
)
def test_what_transformers_ignores_is_named_and_changes_nothing(peers, tmp_path, caplog, name, change):
    folder, expected = changed(peers, tmp_path, name, change)
    np.testing.assert_allclose(meshwright.load(folder).logprobs(TOKENS), expected, atol=2e-4)
    assert [key for key in change if key not in caplog.text] == []
    np.testing.assert_array_equal(torch_logprobs(torch_model(folder), TOKENS), expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("llama3", {"is_causal": False}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
)
def test_what_transformers_heeds_and_is_not_implemented_is_refused(peers, tmp_path, name, change):
    folder, expected = changed(peers, tmp_path, name, change)
    with pytest.raises(InputError, match=f"{next(iter(change))} = .* is not supported"):
        meshwright.load(folder)
    assert np.abs(torch_logprobs(torch_model(folder), TOKENS) - expected).max() > 1e-2


def test_gpt_2_under_other_families_names(peers):
    values = json.loads((peers.model("gpt2")[0] / "config.json").read_text())
    names = {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
    renamed = {names.get(key, key): value for key, value in values.items()}
    assert read_config(renamed, "renamed", Account()) == read_config(values, "as saved", Account())
