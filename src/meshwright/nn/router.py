"""Chooses each token's experts, and how much each of them counts. From the logits on, it computes in float32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from meshwright.nn.sublayers import Auxiliary, Hidden, ResidualStream
from meshwright.nn.weights import exact_weight, weight
from meshwright.parallel.sharding import Axis, Execution


class Routing(NamedTuple):
    choices: Int[Array, "batch seq chosen"]
    shares: Float[Array, "batch seq chosen"]
    terms: Auxiliary  # For each expert, whether the token chose it, and the probability that it gave it.


@dataclass(frozen=True, kw_only=True)
class Router:
    """With `sigmoid` scores, the choice also heeds a selection bias, and keeps to the best groups (DeepSeek-V3)."""

    num_experts: int
    num_chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True  # Whether the chosen experts' shares are made to sum to `scale`.
    scale: float = 1.0
    bias: bool = False
    num_groups: int = 1
    num_chosen_groups: int = 1
    loss_weight: float = 0.001  # That the model's config gives the balance loss.

    def blueprint(self, stream: ResidualStream) -> dict[str, Any]:
        routes = Axis("routes", self.num_experts)
        weights = {"weight": weight(stream.embed, routes, std=stream.init_std)}
        if self.bias:
            weights["bias"] = exact_weight(routes)
        if self.scoring == "sigmoid":
            weights["selection_bias"] = exact_weight(routes, trained=False)
        return weights

    @jax.named_scope("router")
    def __call__(self, weights: Mapping[str, Any], x: Hidden, execution: Execution) -> Routing:
        matrix = execution.constrain(weights["weight"].astype(x.dtype), "gathered", "routes")
        logits = jnp.matmul(x, matrix[None], preferred_element_type=jnp.float32)
        if self.bias:
            logits += weights["bias"][None, None]
        logits = execution.constrain(logits, "batch", "seq", "routes")
        if self.scoring == "softmax":
            scores = probabilities = jax.nn.softmax(logits)
            preferences = logits
        else:
            scores = jax.nn.sigmoid(logits)
            probabilities = scores / (scores.sum(-1, keepdims=True) + 1e-20)
            preferences = self._in_best_groups(scores + weights["selection_bias"][None, None], execution)

        choices = _best(preferences, self.num_chosen, execution)
        is_choice = choices[..., None] == jnp.arange(self.num_experts)[None, None, None]
        shares = jnp.where(is_choice, scores[:, :, None], 0).sum(-1)
        if self.renormalise:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        terms = {"expert_choices": is_choice.any(-2).astype(jnp.float32), "expert_probabilities": probabilities}
        return Routing(choices, shares * self.scale, terms)

    def _in_best_groups(self, preferences: jax.Array, execution: Execution) -> jax.Array:
        """A group is judged by its two best experts."""
        if self.num_chosen_groups == self.num_groups:
            return preferences
        groups = preferences.reshape(*preferences.shape[:2], self.num_groups, -1)
        is_first = groups.argmax(-1, keepdims=True) == jnp.arange(groups.shape[-1])[None, None, None]
        merits = groups.max(-1) + jnp.where(is_first, -jnp.inf, groups).max(-1)
        best = _best(merits, self.num_chosen_groups, execution)
        is_best = (best[..., None] == jnp.arange(self.num_groups)[None, None, None]).any(-2)
        return jnp.where(is_best[..., None], groups, -jnp.inf).reshape(preferences.shape)


def _best(values: Float[Array, "batch seq options"], count: int, execution: Execution) -> Int[Array, "batch seq best"]:
    """They are kept for the backward pass. Computed again, a near tie could fall the other way."""

    def indices(values: jax.Array) -> jax.Array:
        return jax.lax.top_k(values.reshape(-1, values.shape[-1]), count)[1].reshape(*values.shape[:2], count)

    if execution.mesh.size > 1:  # Or the compiler would gather all tokens on every device.
        spec = execution.sharding(*map(Axis, ("batch", "seq", "routes"), values.shape)).spec
        indices = jax.shard_map(indices, mesh=execution.mesh, in_specs=spec, out_specs=spec)
    return checkpoint_name(indices(jax.lax.stop_gradient(values)), "choices")
