"""Whole runs of the families whose layers differ most: training, resuming on another mesh, and using the result."""

import numpy as np
import pytest

import meshwright
from tests.support import tiny
from tests.support.engines import uncached_logprobs
from tests.support.interrupting import Crash, after_step, crash
from tests.support.references import TOKENS, small_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "settings"),
    [
        ("deepseek", "expert=4,context=2", {"optimizer.moments": "int8"}),
        ("gemma4", "fsdp=2,context=2,model=2", {"optimizer.name": "muon", "optimizer.moments": "bfloat16"}),
    ],
)
def test_a_run_resumes_on_another_mesh_and_generates_what_it_exports(
    story, tmp_path, monkeypatch, name, mesh, settings
):
    model = small_model(tmp_path / "model", name)
    settings = {"compute.scan": True, "checkpoint_every": 2, **settings}
    unbroken = tiny.finetune(model, story, tmp_path / "unbroken", settings).run
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_step(patch, 3, crash)
        tiny.finetune(model, story, tmp_path / "run", settings)
    run = tiny.finetune(
        model, story, tmp_path / "run", settings | {"samples.max_tokens": 2}, mesh=mesh, cpu_devices=8
    ).run
    np.testing.assert_allclose(tiny.metrics(run), tiny.metrics(unbroken), rtol=1e-4)

    reply = meshwright.load(run).generate(TOKENS[:4], max_tokens=6, temperature=0)
    whole = uncached_logprobs(meshwright.export(run, tmp_path / "out"), TOKENS[:4] + reply.tokens)
    np.testing.assert_allclose(reply.logprobs, whole[np.arange(3, 9), reply.tokens], atol=1e-4)
    assert np.abs(whole[:4] - uncached_logprobs(model, TOKENS[:4])).max() > 0.01


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_lora_on_quantised_experts_trains_the_model_that_is_then_loaded(story, tmp_path, quantize):
    model = small_model(tmp_path / "model", "gpt-oss", intermediate_size=64)
    options = {"lora": 2, "quantize": quantize, "lr": 1e-2, "mesh": "expert=2,model=2", "cpu_devices": 4}
    result = tiny.finetune(model, story, tmp_path / "run", {"data.validation_fraction": 0.2}, **options)
    again = tiny.finetune(result.run, story, tmp_path / "again", {"data.validation_fraction": 0.2}, steps=1)
    assert result.validation_loss < result.validation_loss_before - 0.05
    assert again.validation_loss_before == pytest.approx(result.validation_loss, abs=1e-4)


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.02), ("int4", 0.3)])
def test_quantised_experts_generate_alike_packed_and_on_a_mesh(tmp_path, quantize, bound):
    model = small_model(tmp_path, "olmoe")
    packed, split = (
        meshwright.load(model, quantize=quantize, mesh=mesh).logprobs(TOKENS[:16]) for mesh in (None, "data=2,expert=4")
    )
    assert np.abs(packed - split).max() < 2e-3
    assert 1e-4 < np.abs(packed - uncached_logprobs(model, TOKENS[:16])).mean() < bound
