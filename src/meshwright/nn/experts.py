"""Mixtures of experts: a `FeedForward` in which each token passes through a few of many gated MLPs."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from meshwright.kernels.dispatch import through_experts
from meshwright.kernels.quantised import GROUP
from meshwright.nn.adapter_bank import banks, choosing
from meshwright.nn.linear import Linear
from meshwright.nn.matrix import Matrix
from meshwright.nn.mlp import ACTIVATIONS, Activation, Mlp
from meshwright.nn.norm import unit_rms
from meshwright.nn.router import Router, Routing
from meshwright.nn.sublayers import Auxiliary, Costs, Hidden, ResidualStream, per_shard
from meshwright.nn.weights import exact_weight, fill, named, weight
from meshwright.parallel.sharding import Axis, Execution

_ROUTED = ("expert_gate", "expert_up", "expert_down")


@dataclass(frozen=True, kw_only=True)
class Experts:
    router: Router
    size: int  # Of one expert.
    activation: Activation
    bias: bool = False
    # With (a, limit), both projections are clipped and give `gate * sigmoid(a * gate) * (up + 1)`, as in gpt-oss.
    clipped_gating: tuple[float, float] | None = None
    shared: Mlp | None = None  # An expert that every token passes through.
    shared_sigmoid: bool = False  # Whether a sigmoid of the token says how much that one counts.

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        experts = (Axis("experts", self.router.num_experts),)
        inner = Axis("mlp", self.size)
        weights: dict[str, Any] = {
            "router": self.router.blueprint(stream),
            "expert_gate": stream.reader(inner, self.bias, experts),
            "expert_up": stream.reader(inner, self.bias, experts),
            "expert_down": stream.writer(inner, self.bias, experts),
        }
        if self.shared:
            weights |= {f"shared_{name}": part for name, part in self.shared.blueprint(stream).items()}
        if self.shared_sigmoid:
            weights["shared_sigmoid"] = {"weight": weight(stream.embed, Axis("scalar", 1), std=stream.init_std)}
        return weights

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        router = self.router
        shared = self.shared.costs(hidden_size, seq_len, model_shards).activations if self.shared else 0
        inner = per_shard(self.size, model_shards)
        always = router.num_experts + (3 * self.shared.size if self.shared else 0)
        return Costs(
            activations=shared + 2 * router.num_chosen * inner,
            active_share=(always + 3 * self.size * router.num_chosen) / (always + 3 * self.size * router.num_experts),
            working=4 * router.num_chosen * hidden_size + 4 * router.num_experts,
        )

    @jax.named_scope("experts")
    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> tuple[Hidden, Auxiliary]:
        routing = self.router(weights["router"], x, execution)
        output = self.routed(weights, x, routing, execution)
        if self.shared:
            shared, _ = self.shared({name: weights[f"shared_{name}"] for name in ("gate", "up", "down")}, x, execution)
            if self.shared_sigmoid:
                vector = execution.constrain(weights["shared_sigmoid"]["weight"].astype(x.dtype), "gathered", "scalar")
                shared *= jax.nn.sigmoid(x @ vector[None])
            output += shared
        return checkpoint_name(output, "mlp"), routing.terms

    def routed(self, weights: Mapping[str, Any], x: Hidden, routing: Routing, execution: Execution) -> Hidden:
        layers = {name: weights[name] for name in _ROUTED}
        adapters = next((each.chosen for each in banks(layers)), None)
        layers = layers if adapters is None else choosing(layers, None)
        down = layers["expert_down"].weight
        unit = GROUP if isinstance(down, Matrix) and down.bits else 1  # A group of quantised inputs stays whole.
        num_parts = execution.shards("model") if self.size % (unit * execution.shards("model")) == 0 else 1
        specs = {name: _specs(layer, num_parts > 1, execution) for name, layer in layers.items()}

        def run(layers: Mapping[str, Linear], rows: jax.Array, counts: jax.Array) -> jax.Array:
            gate, up, down = (layers[name] for name in _ROUTED)
            projections = (checkpoint_name(each.by_expert(rows, counts, execution), "mlp") for each in (gate, up))
            if down.bias is not None:  # Each part of the sum adds it.
                down = dataclasses.replace(down, bias=down.bias / num_parts)
            return down.by_expert(self._gated(*projections), counts, execution)

        def run_with_adapters(layers: Mapping[str, Linear], rows: jax.Array, counts: jax.Array) -> jax.Array:
            outputs = run(choosing(layers, rows[:, -1].astype(jnp.int32)), rows[:, :-1], counts)
            return jnp.pad(outputs, ((0, 0), (0, 1)))

        where = routing.choices, routing.shares, self.router.num_experts, execution
        if adapters is None:
            return through_experts(run, layers, specs, x, *where)
        # The number of a token's adapter travels with it, as one more feature.
        x = jnp.concatenate([x, adapters[None, :, None].astype(x.dtype)], axis=-1)
        return through_experts(run_with_adapters, layers, specs, x, *where)[..., :-1]

    def _gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if not self.clipped_gating:
            return ACTIVATIONS[self.activation](gate) * up
        steepness, limit = self.clipped_gating
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(steepness * gate) * (up.clip(-limit, limit) + 1)


def _specs(layer: Linear, splits_inner: bool, execution: Execution) -> Linear:
    """The part of each array that a device computes with: its own experts, with their `embed` axis whole."""
    experts = "expert" if execution.shards("expert") > 1 else None
    inputs, outputs = ("model" if splits_inner and axis.name == "mlp" else None for axis in layer.axes)
    axes = {
        "weight": (inputs, outputs),
        "weight.values": (outputs, inputs),
        "weight.scales": (outputs, inputs),
        "int8_scale": (outputs,),
        "bias": (outputs,),
        "lora_a": (inputs, None),
        "lora_b": (None, outputs),
        "bank.down": (None, inputs),
        "bank.up": (None, outputs),
    }
    return fill(layer, {name: PartitionSpec(experts, *axes[name]) for name in named(layer)})


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4's: an MLP and the experts each read the residual stream through a norm, and write through another."""

    mlp: Mlp
    experts: Experts

    @property
    def router(self) -> Router:
        return self.experts.router

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        norms = ("norm", "output_norm", "experts_norm", "experts_output_norm")
        return {
            **self.mlp.blueprint(stream),
            **self.experts.blueprint(stream),
            **dict.fromkeys(norms, stream.norm(stream.embed)),
            "router_scale": weight(stream.embed, mean=1.0),
            "expert_scales": exact_weight(Axis("routes", self.router.num_experts), mean=1.0),
        }

    def costs(self, hidden_size: int, seq_len: int, model_shards: int) -> Costs:
        costs = dataclasses.replace(self.experts, shared=self.mlp).costs(hidden_size, seq_len, model_shards)
        return costs._replace(activations=costs.activations + 2 * hidden_size)

    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> tuple[Hidden, Auxiliary]:
        scale = execution.constrain(weights["router_scale"].astype(x.dtype), "gathered") * x.shape[-1] ** -0.5
        routing = self.router(weights["router"], unit_rms(x, weights["norm"].epsilon) * scale[None, None], execution)
        routing = routing._replace(shares=routing.shares * weights["expert_scales"][routing.choices])
        routed = checkpoint_name(self.experts.routed(weights, weights["experts_norm"](x), routing, execution), "mlp")
        dense, _ = self.mlp(weights, weights["norm"](x), execution)
        return weights["output_norm"](dense) + weights["experts_output_norm"](routed), routing.terms
