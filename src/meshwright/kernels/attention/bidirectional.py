"""Attention in which every query sees every key that is present: for encoders, and across two sequences."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from meshwright.errors import InputError
from meshwright.kernels.attention import cudnn, native
from meshwright.kernels.attention.plain import HIDDEN_SCORE
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import AttentionKernel, Axis, Execution

KEPT_SCORES = 128**2  # A head with more computes them again for the backward pass.
_SHORTEST_FUSED = 16


def choose_encoder_kernel(
    wanted: AttentionKernel | None, hardware: Hardware, dtype: str, head_dims: Collection[int]
) -> AttentionKernel:
    """The fused kernel that an encoder with such heads can use here, or else `plain`."""
    fused: AttentionKernel | None = None
    if head_dims and hardware.platform == "cpu":
        fused = "blockwise"
    elif head_dims and hardware.platform == "gpu":
        # Only a mask makes the sequence's length matter.
        obstacles = [cudnn.obstacle(hardware.generation, jnp.dtype(dtype), dim, 0, False) for dim in head_dims]
        fused = None if any(obstacles) else "cudnn"
    if wanted not in (None, "plain", fused):
        raise InputError(
            f"compute.attention={wanted} does not suit this model on this device.",
            f"Leave it out, and it will be {fused or 'plain'}.",
        )
    return wanted or fused or "plain"


def can_fuse(length: int, execution: Execution) -> bool:
    has_kernel = execution.attention == "cudnn" or (execution.attention == "blockwise" and execution.native)
    return has_kernel and length >= _SHORTEST_FUSED


@jax.named_scope("attend")
def attend_fused(
    query: Float[Array, "batch seq width"],
    key: Float[Array, "batch seq width"],
    value: Float[Array, "batch seq width"],
    num_heads: int,
    execution: Execution,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Float[Array, "batch seq width"]:
    """`attend_all` without a mask or a bias, by a kernel that never holds all the scores."""
    queries, keys, values = (x.reshape(*x.shape[:2], num_heads, -1) for x in (query, key, value))
    queries *= queries.shape[-1] ** -0.5 if scale is None else scale
    kernel = functools.partial(native.attend_unpacked, causal=causal)
    if execution.attention == "cudnn":
        kernel = functools.partial(jax.nn.dot_product_attention, scale=1.0, is_causal=causal, implementation="cudnn")
    if execution.mesh.size == 1:
        return kernel(queries, keys, values).reshape(query.shape)

    # The compiler cannot split a fused kernel, so each device runs it on its own rows and heads.
    rows, heads = execution.sharding(Axis("batch", len(query)), Axis("heads", num_heads)).spec
    spec = PartitionSpec(rows, None, heads, None)
    on_each = jax.shard_map(kernel, mesh=execution.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return on_each(queries, keys, values).reshape(query.shape)


@jax.named_scope("attend")
def attend_all(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch keys width"],
    value: Float[Array, "batch keys width"],
    num_heads: int,
    present: Bool[Array, "batch keys"] | None = None,
    bias: Float[Array, "heads queries keys"] | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    kept_scores: float = KEPT_SCORES,
) -> Float[Array, "batch queries width"]:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> jax.Array:
        query, key, value = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (query, key, value))
        query *= query.shape[-1] ** -0.5 if scale is None else scale
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
        if present is not None:
            scores = jnp.where(present[:, None, None], scores, HIDDEN_SCORE)
        if causal:
            scores = jnp.where(np.tri(scores.shape[2], dtype=bool)[None, None], scores, HIDDEN_SCORE)
        probabilities = softmax(scores) if bias is None else _biased_softmax(scores, bias.astype(jnp.float32))
        return jnp.einsum("bhqk,bhkd->bhqd", probabilities.astype(value.dtype), value).swapaxes(1, 2)

    run = jax.checkpoint(attend) if query.shape[1] * key.shape[1] > kept_scores else attend
    return run(query, key, value, bias).reshape(query.shape)


@jax.jit  # An export to ONNX knows it by its name.
def softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores)


@jax.custom_vjp
def _biased_softmax(
    scores: Float[Array, "batch heads queries keys"], bias: Float[Array, "heads queries keys"]
) -> Float[Array, "batch heads queries keys"]:
    return softmax(scores + bias[None])


def _softmax_backward(probabilities: jax.Array, d_output: jax.Array) -> tuple[jax.Array, jax.Array]:
    d_scores = probabilities * (d_output - (probabilities * d_output).sum(-1, keepdims=True))
    d_bias = jnp.tensordot(jnp.ones(len(d_scores)), d_scores, 1)  # A CPU takes 30 times as long over `sum(0)`.
    return d_scores, d_bias


_biased_softmax.defvjp(lambda *inputs: (_biased_softmax(*inputs),) * 2, _softmax_backward)
