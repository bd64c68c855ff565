"""Balancing experts by a loss and by a bias."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import meshwright
from meshwright import InputError
from meshwright.config.language import ExpertsConfig
from meshwright.config.load import finetune_config
from meshwright.tasks.next_token.balance import Balance, balance_choices
from meshwright.tasks.next_token.choices import with_model_choices
from tests.support import tiny
from tests.support.published import PUBLISHED
from tests.support.references import architecture, require, small_model
from tests.training.test_meshes import compiled_for, two_steps


def test_with_a_steady_load_the_loss_is_that_of_transformers():
    torch, mixtral = require("torch"), require("transformers.models.mixtral.modeling_mixtral")
    logits = np.random.default_rng(0).standard_normal((3, 20, 4), np.float32) + np.float32([1, 0, 0, -1])
    expected = mixtral.load_balancing_loss_func((torch.tensor(logits).flatten(0, 1),), 4, 2)

    config = tiny.decoder_config(architecture("mixtral", num_hidden_layers=1))
    balance = Balance(config, ExpertsConfig(loss_weight=1), {})
    chosen = (logits >= np.sort(logits)[..., -2:-1]).astype(np.float32)
    sums = {"expert_choices": chosen.sum(1)[None], "expert_probabilities": jax.nn.softmax(logits).sum(1)[None]}
    buffers, shares = dict.fromkeys(balance.buffers, np.ones((1, 4), np.float32)), np.full(3, 1 / 3, np.float32)
    buffers, _ = balance.after_step(buffers, balance.terms(dict(sums), buffers, shares), np.int32(1))
    assert balance.terms(sums, buffers, shares)["balance_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"), [("olmoe", {"experts.loss_weight": 1}), ("glm", {"experts.bias_rate": 0.05})]
)
def test_accumulation_changes_neither_and_padding_is_not_counted(name, settings):
    (metrics, state), (split_metrics, split_state) = (
        two_steps(compiled_for(architecture(name), 8, 96, None, **settings, **{"compute.micro_batch_size": size}))
        for size in (8, 3)
    )
    for ours, theirs in zip(split_metrics, metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    for key, buffer in state["buffers"].items():
        np.testing.assert_array_equal(split_state["buffers"][key], buffer)
    counts = state["buffers"]["expert_load.last"] * (548 * 3 / state["buffers"]["expert_load.last"].shape[1])
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)  # 548 real tokens chose three experts each.


@pytest.mark.slow
def test_each_evens_out_a_lopsided_router_and_the_report_shows_the_load(story, tmp_path):
    def lopsided(weights):
        weights["embedding"] += 0.15
        weights["blocks.1.mlp.router.weight"][:, :3] += 0.04

    values = architecture("glm", n_group=1, topk_group=1)
    model = tiny.save_model(tmp_path / "model", values, edit=lopsided)
    ways = {
        "none": {"experts.balance": "none"},
        "loss": {"experts.loss_weight": 0.1},
        "bias": {"experts.bias_rate": 0.02},
    }
    runs = {way: tiny.finetune(model, story, tmp_path / way, settings, steps=60).run for way, settings in ways.items()}
    busiest = {way: np.mean(tiny.metrics(run, "busiest_expert")[-10:]) for way, run in runs.items()}
    assert max(busiest["loss"], busiest["bias"]) < 0.75 * busiest["none"], busiest

    (figure,) = json.loads((runs["bias"] / "summary.json").read_text())["after"]["exhibits"]
    assert figure["layers"] == [1] and np.mean(figure["loads"]) == pytest.approx(1, abs=0.01)
    assert (runs["bias"] / "report.html").read_text().count("<rect") == 12

    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    before, moved, kept = (
        load_file(each / "model.safetensors")[name]
        for each in (model, *(meshwright.export(runs[way], tmp_path / f"{way}-out") for way in ("bias", "loss")))
    )
    assert np.abs(moved - before).max() > 0.05 and (kept == before).all()
    narrow = meshwright.export(runs["bias"], tmp_path / "narrow", dtype="bfloat16")
    np.testing.assert_array_equal(load_file(narrow / "model.safetensors")[name], moved, strict=True)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gpt_oss", ["loss", 0.01, None]),
        ("qwen3_moe", ["loss", 0.001, None]),
        ("deepseek_v3", ["bias", None, 0.001]),
    ],
)
def test_the_defaults_for_published_models(model_type, expected):
    decoder = tiny.decoder_config({"model_type": model_type, **PUBLISHED[model_type].values})
    assert list(balance_choices(finetune_config("unread", ["unread"], {}, {}), decoder).values()) == expected
    adapted = finetune_config("unread", ["unread"], {}, {"lora.rank": 2, "lora.targets": "query,key,value,output"})
    assert with_model_choices(adapted, decoder, scan=False).experts.balance == "none"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama3", {"experts.balance": "loss"}, "has no experts"),
        ("olmoe", {"experts.balance": "bias"}, "no selection bias"),
        ("glm", {"experts.balance": "bias", "lora.rank": 2}, "LoRA leaves"),
        ("glm", {"experts.balance": "none", "experts.loss_weight": 0.1}, "no effect"),
    ],
)
def test_a_balance_that_cannot_work_is_refused(story, tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        tiny.finetune(small_model(tmp_path / "model", name), story, tmp_path / "run", settings)
