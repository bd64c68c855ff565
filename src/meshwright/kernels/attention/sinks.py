"""Attention sinks, for a kernel that gives each query's log-sum-exp, and takes it back for the backward pass."""

import jax
import jax.numpy as jnp


def with_sinks(out: jax.Array, log_sums: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp once the sinks have taken their share. The shapes must broadcast."""
    widened = jnp.logaddexp(log_sums, sinks)
    return (out.astype(jnp.float32) * jnp.exp(log_sums - widened)).astype(out.dtype), widened


def sink_gradients(out: jax.Array, log_sums: jax.Array, sinks: jax.Array, d_out: jax.Array) -> jax.Array:
    """For each query, from what `with_sinks` gave."""
    pull = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1, keepdims=True)
    return -jnp.exp(sinks - log_sums) * pull
