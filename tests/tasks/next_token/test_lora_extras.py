"""LoRA with dropout, with whole tables beside it, and with added tokens."""

import dataclasses

import jax
import numpy as np
import pytest

import meshwright
from meshwright.errors import InputError
from meshwright.nn.linear import linear
from meshwright.parallel.sharding import Axis, Execution
from meshwright.store.weight_source import one_device_mesh
from tests.support import tiny
from tests.support.post_training import final_weights
from tests.support.references import require, torch_logprobs, torch_model

UNTIED = tiny.LLAMA | {"tie_word_embeddings": False}
NEW = [f"<tag{number}>" for number in range(70)]  # More than the table's padding has room for.


def test_dropout_drops_the_adapters_input_alone():
    eye = np.eye(400, dtype=np.float32)
    layer = dataclasses.replace(
        linear(Axis("embed", 400), Axis("mlp", 400), bias=False),
        weight=eye,
        lora_a=eye,
        lora_b=eye,
        dropout=0.25,
        dropout_key=jax.random.key_data(jax.random.key(0)),
    )
    y = np.asarray(layer(jax.numpy.ones((1, 10, 400)), Execution(one_device_mesh())))
    np.testing.assert_allclose(np.unique(y), [1, 1 + 1 / 0.75])
    assert np.mean(y == 1) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("scan", [False, True])
def test_dropout_changes_training_and_not_validation(llama, story, tmp_path, scan):
    settings = {"compute.scan": scan, "data.validation_fraction": 0.2}
    plain, dropped = (
        tiny.finetune(llama, story, tmp_path / str(rate), settings | {"lora.dropout": rate}, lora=4, steps=1)
        for rate in (0, 0.5)
    )
    assert dropped.validation_loss_before == plain.validation_loss_before and dropped.loss == pytest.approx(plain.loss)
    assert tiny.metrics(dropped.run, "grad_norm")[0] > 1.02 * tiny.metrics(plain.run, "grad_norm")[0]


@pytest.mark.parametrize(("values", "tables"), [(tiny.LLAMA, {"embedding"}), (UNTIED, {"head_weight"})])
def test_a_trained_head_reaches_peft(story, tmp_path, values, tables):
    base = tiny.save_model(tmp_path / "base", values | {"architectures": ["LlamaForCausalLM"]})
    run = tiny.finetune(base, story, tmp_path / "run", {"lora.train": "lm_head"}, lora=2, lr=1e-2).run
    before, after = final_weights(base), final_weights(run)
    assert {name for name in before if not name.startswith("blocks") and (before[name] != after[name]).any()} == tables
    adapter = meshwright.export(run, tmp_path / "peft", format="peft")
    theirs = require("peft").PeftModel.from_pretrained(torch_model(base), adapter)
    ours = meshwright.load(run, cpu_devices=1).logprobs([5, 6, 7])
    np.testing.assert_allclose(torch_logprobs(theirs, [5, 6, 7]), ours, atol=1e-4)
    with pytest.raises(InputError, match="changes the embedding or the head"):
        meshwright.load(base, adapters={"mine": run}, cpu_devices=1)


@pytest.mark.parametrize("options", [{"lora": 2, "quantize": "int4"}, {"lora": 2}, {}], ids=["int4", "lora", "full"])
def test_added_tokens_are_learnt_and_exported(tmp_path, options):
    base = tiny.save_model(tmp_path / "base", UNTIED | {"architectures": ["LlamaForCausalLM"]})
    records = [{"messages": tiny.chat("the bell", "<tag69><tag3>")}] * 8
    run = tiny.finetune(base, records, tmp_path / "run", {"model.add_tokens": NEW}, steps=25, lr=2e-2, **options).run
    model = meshwright.load(run, cpu_devices=1)
    reply = model.generate(tiny.chat("the bell"), temperature=0)
    assert (reply.text, len(reply.tokens)) == ("<tag69><tag3>", 2)

    ids = model.encode("the <tag69>")
    if options == {"lora": 2}:
        folder = meshwright.export(run, tmp_path / "out", format="peft")
        theirs = require("peft").AutoPeftModelForCausalLM.from_pretrained(folder)
    else:
        folder = meshwright.export(run, tmp_path / "out")
        theirs = torch_model(folder)
    assert require("transformers").AutoTokenizer.from_pretrained(folder).encode("the <tag69>") == ids
    np.testing.assert_allclose(torch_logprobs(theirs, ids), model.logprobs(ids), atol=2e-4)


def test_an_added_token_starts_as_the_mean_of_its_spelling(llama, story, tmp_path):
    spelling = meshwright.load(llama, cpu_devices=1).encode("<tag0>")[1:]
    run = tiny.finetune(llama, story, tmp_path, {"model.add_tokens": "<tag0>,<done>"}, steps=1, lr=1e-12)
    _, number = meshwright.load(tmp_path, cpu_devices=1).encode("<tag0>")
    expected = final_weights(llama)["embedding"][spelling].mean(0)
    np.testing.assert_allclose(final_weights(tmp_path)["embedding"][number], expected, atol=1e-7)
    assert "has 1 token of model.add_tokens: <done>" in run.notes[0]
