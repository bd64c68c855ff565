"""Takes each token to the experts that it chose, and brings back their outputs. No token is dropped.

Along the `expert` axis, devices gather each other's tokens, run their own experts on them, and sum the results back to
where the tokens came from.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from meshwright.parallel.sharding import Axis, Execution

# `run(weights, rows, counts)`, for one device's weights, and rows that are sorted by expert.
RunExperts = Callable[[Any, jax.Array, jax.Array], jax.Array]

_SLACK = 1.25  # A device takes this many times its even share of the rows in one turn. Any more take further turns.


@jax.named_scope("dispatch")
def through_experts(
    run: RunExperts,
    weights: Any,
    weight_specs: Any,
    x: Float[Array, "batch seq embed"],
    choices: Int[Array, "batch seq chosen"],
    shares: Float[Array, "batch seq chosen"],
    num_experts: int,
    execution: Execution,
) -> Float[Array, "batch seq embed"]:
    """Where `weight_specs` split a weight along `model`, `run` gives one device's part of a sum."""
    num_shards = execution.shards("expert")
    num_own = num_experts // num_shards
    tokens = execution.sharding(Axis("batch", x.shape[0]), Axis("seq", x.shape[1])).spec
    gathers = "expert" in jax.tree.leaves(tuple(tokens))
    is_partial = any("model" in spec for spec in jax.tree.leaves(weight_specs))

    def on_device(weights: Any, *inputs: jax.Array) -> jax.Array:
        if gathers:
            inputs = jax.lax.all_gather(inputs, "expert", tiled=True)
        x, choices, shares = (each.reshape(-1, each.shape[-1]) for each in inputs)
        run_own = functools.partial(run, weights)
        if num_shards == 1:
            output = _all_experts(run_own, x, choices, shares, num_experts)
        else:
            choices -= jax.lax.axis_index("expert") * num_own
            output = _own_experts(run_own, x, choices, shares, num_own, num_shards)
        output = output.astype(x.dtype).reshape(inputs[0].shape)
        if gathers:
            output = jax.lax.psum_scatter(output, "expert", tiled=True)
        elif num_shards > 1:
            output = jax.lax.psum(output, "expert")
        return jax.lax.psum(output, "model") if is_partial else output

    if execution.mesh.size == 1:
        return on_device(weights, x, choices, shares)
    spec = PartitionSpec(*tokens, None)
    specs = (weight_specs, spec, spec, spec)
    on_each = jax.shard_map(on_device, mesh=execution.mesh, in_specs=specs, out_specs=spec, check_vma=False)
    return on_each(weights, x, choices, shares)


def _counts(choices: jax.Array, num_experts: int) -> jax.Array:
    return (choices.reshape(-1, 1) == jnp.arange(num_experts)[None]).sum(0, dtype=jnp.int32)


def _all_experts(
    run: Callable[..., jax.Array], x: jax.Array, choices: jax.Array, shares: jax.Array, num_experts: int
) -> jax.Array:
    """A token's outputs are added in the order of its choices, so that its result does not depend on the others."""
    order = jnp.argsort(choices.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True).reshape(choices.shape)
    outputs = run(_spread(x, order, places), _counts(choices, num_experts))
    return _collect(outputs.astype(jnp.float32) * shares.ravel()[order][:, None], order, places)


# Each of these two is the other's gradient. Left to JAX, both gradients would be scatters, which are slow.
@jax.custom_vjp
def _spread(x: jax.Array, order: jax.Array, places: jax.Array) -> jax.Array:
    return x[order // places.shape[1]]


@jax.custom_vjp
def _collect(rows: jax.Array, order: jax.Array, places: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, (rows[each] for each in places.T))


_spread.defvjp(lambda x, *sorting: (_spread(x, *sorting), sorting), lambda by, d: (_collect(d, *by), None, None))
_collect.defvjp(lambda x, *sorting: (_collect(x, *sorting), sorting), lambda by, d: (_spread(d, *by), None, None))


def _own_experts(
    run: Callable[..., jax.Array], x: jax.Array, choices: jax.Array, shares: jax.Array, num_own: int, num_shards: int
) -> jax.Array:
    """This device's experts are those from 0 to `num_own`. Work and memory follow its share, however tokens choose."""
    most = len(x) * min(choices.shape[1], num_own)
    turn_size = min(most, 8 * math.ceil(_SLACK * choices.size / num_shards / 8))
    num_turns = -(-most // turn_size)
    counts = _counts(choices, num_own)
    ends = jnp.cumsum(counts)
    order = jnp.argsort(jnp.where((choices >= 0) & (choices < num_own), choices, num_own).ravel())
    order = jnp.pad(order, (0, turn_size))
    nothing = jnp.zeros(x.shape, jnp.float32)

    def take_turn(start: Any) -> jax.Array:
        taken = jax.lax.dynamic_slice_in_dim(order, start, turn_size)
        tokens = taken // choices.shape[1]
        in_turn = (ends - start).clip(0, turn_size) - (ends - counts - start).clip(0, turn_size)
        own_shares = jnp.where(start + jnp.arange(turn_size) < ends[-1], shares.ravel()[taken], 0)
        return nothing.at[tokens].add(run(x[tokens], in_turn).astype(jnp.float32) * own_shares[:, None])

    @jax.checkpoint
    def if_needed(start: jax.Array) -> jax.Array:
        return jax.lax.cond(start < ends[-1], take_turn, lambda _: nothing, start)

    def further_turns() -> jax.Array:
        starts = turn_size * jnp.arange(1, num_turns)
        return jax.lax.scan(lambda total, start: (total + if_needed(start), None), nothing, starts)[0]

    if num_turns == 1:
        return take_turn(0)
    return take_turn(0) + jax.lax.cond(ends[-1] > turn_size, further_turns, lambda: nothing)
