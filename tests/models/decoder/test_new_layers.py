"""A model of dense layers followed by expert layers, which the package has never heard of, through every command."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright import api
from meshwright.engine.programs import stages
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.families.llama import LLAMA
from meshwright.nn.sublayers import Costs
from meshwright.nn.weights import weight
from meshwright.parallel.sharding import Axis
from tests.support import engines, tiny


@dataclasses.dataclass(frozen=True)
class Experts:
    """Each token takes the output of its likeliest expert."""

    count: int
    size: int

    def blueprint(self, stream):
        experts, inner = Axis("experts", self.count), Axis("mlp", self.size)
        return {
            "router": stream.reader(experts, bias=False),
            "ups": {"weight": weight(experts, stream.embed, inner, std=0.2)},
            "downs": {"weight": weight(experts, inner, stream.embed, std=0.2)},
        }

    def costs(self, hidden_size, seq_len, model_shards):
        return Costs(activations=self.size, active_share=1 / self.count)

    def __call__(self, weights, x, execution):
        probabilities = jax.nn.softmax(weights["router"](x, execution))
        gates = jnp.where(probabilities == probabilities.max(-1, keepdims=True), probabilities, 0)
        inner = jax.nn.silu(jnp.einsum("bse,xem->bsxm", x, weights["ups"]["weight"]))
        output = jnp.einsum("bsxm,xme,bsx->bse", inner, weights["downs"]["weight"], gates)
        return output, {"balance_loss": 0.01 * jnp.square(probabilities).sum(-1), "top_share": probabilities.max(-1)}


def read_config(keys):
    dense = LLAMA.read_config(keys)
    first = keys.count("first_expert_layer", 2)
    experts = [dataclasses.replace(layer, feed_forward=Experts(4, 16)) for layer in dense.layers[first:]]
    return dataclasses.replace(dense, layers=(*dense.layers[:first], *experts))


TOY = {**tiny.LLAMA, "model_type": "toy_experts", "num_hidden_layers": 5}


@pytest.fixture(autouse=True)
def family(monkeypatch):
    names = {**LLAMA.block, **{f"mlp.{name}": f"mlp.{name}" for name in ("router", "ups", "downs")}}
    monkeypatch.setitem(HUB_FAMILIES, "toy_experts", dataclasses.replace(LLAMA, read_config=read_config, block=names))


@pytest.fixture
def toy(family, tmp_path):
    return tiny.save_model(tmp_path / "toy", TOY)


def test_it_trains_alike_unrolled_and_scanned_and_decodes_what_it_learnt(toy, story, tmp_path):
    unrolled = tiny.finetune(toy, story, tmp_path / "unrolled").run
    settings = {"compute.scan": True, "samples.max_tokens": 3}
    scanned = tiny.finetune(toy, story, tmp_path / "scanned", settings, cpu_devices=8, mesh="fsdp=4,model=2").run
    for key in ("loss", "grad_norm", "balance_loss", "top_share"):
        np.testing.assert_allclose(tiny.metrics(scanned, key), tiny.metrics(unrolled, key), rtol=2e-4)
    losses = tiny.metrics(unrolled)
    assert losses[-1] < losses[0]
    assert 3 * 0.01 / 4 <= tiny.metrics(unrolled, "balance_loss")[0] <= 3 * 0.01  # The sum over three layers.

    exported = meshwright.export(scanned, tmp_path / "exported")
    reply = meshwright.load(scanned).generate([5, 6, 7], max_tokens=8, temperature=0)
    whole = engines.uncached_logprobs(exported, [5, 6, 7, *reply.tokens])[2:-1]
    assert reply.tokens == whole.argmax(-1).tolist() and len(reply.tokens) == 8
    np.testing.assert_allclose(reply.logprobs, whole.max(-1), atol=1e-4)


@pytest.mark.slow
def test_lora_adapts_its_router_too(toy, story, tmp_path):
    run = tiny.finetune(toy, story, tmp_path / "run", {"compute.scan": True}, lora=2, quantize="int8").run
    assert "router" in json.loads((run / "config.json").read_text())["lora"]["targets"]
    tuned, base = (meshwright.load(each).generate([5], max_tokens=2, temperature=0).logprobs for each in (run, toy))
    assert tuned != base and np.allclose(tuned, base, atol=0.3)


def test_plan_counts_only_the_experts_that_a_token_uses(toy, monkeypatch):
    def step_seconds():
        return api.plan(str(toy), {"batch_size": 4096}, "v3-8", False).min_step_seconds

    sparse = step_seconds()
    monkeypatch.setattr(Experts, "costs", lambda *_: Costs(activations=16))
    assert sparse < 0.95 * step_seconds()


@given(st.lists(st.integers(1, 3), min_size=1, max_size=24))
def test_groups_and_stages_cover_any_layers_in_order(windows):
    config = tiny.decoder_config(tiny.LLAMA)
    layer = config.layers[0]
    layers = tuple(dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, window=each)) for each in windows)
    config = dataclasses.replace(config, layers=layers)
    for parts in ([group.layers for group in config.groups], stages(config)):
        assert [index for part in parts for index in part] == list(range(len(windows)))
    for indices, period in config.groups:
        assert [windows[index] for index in indices] == [windows[each] for each in indices[:period]] * (
            len(indices) // period
        )
