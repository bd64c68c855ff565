"""The compiled parts of a step: the embedding, a stage of layers, and the head.

A model's stages are alike, so one compiled stage serves them all, and compiling takes a fraction of the time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.layers.attention.paged import PAGE_TOKENS, Cache, Paging
from meshwright.models.decoder import Block, Context, Decoder, Hidden
from meshwright.models.decoder_config import DecoderConfig, LayerKind
from meshwright.runtime.sharding import Axis, Execution, size_per_device

_STAGE_LAYERS = 4


def stages(config: DecoderConfig) -> list[range]:
    """Whole periods of layer kinds; where it can be had, of a length that leaves no short stage to compile."""
    lengths = range(config.layer_period, max(config.layer_period, 2 * _STAGE_LAYERS) + 1, config.layer_period)
    length = min(lengths, key=lambda each: abs(each - _STAGE_LAYERS - 0.1) + 2 * bool(config.num_layers % each))
    return [range(start, min(start + length, config.num_layers)) for start in range(0, config.num_layers, length)]


def _cache_axes(config: DecoderConfig, num_pages: int) -> tuple[Axis, ...]:
    heads = Axis("heads", config.num_kv_heads)
    return Axis("pages", num_pages), heads, Axis("page", PAGE_TOKENS), Axis("dim", config.head_dim)


def cache_bytes_per_token(config: DecoderConfig, execution: Execution) -> int:
    """On each device."""
    size = size_per_device(_cache_axes(config, 1), execution.mesh.shape) // PAGE_TOKENS
    return 2 * config.num_layers * size * jnp.dtype(execution.dtype).itemsize


def abstract_cache(config: DecoderConfig, num_pages: int, execution: Execution) -> Any:
    axes = _cache_axes(config, num_pages)
    pages: Any = jax.ShapeDtypeStruct([each.size for each in axes], execution.dtype, sharding=execution.sharding(*axes))
    return Cache(pages, pages)


def without_blocks(model: Decoder) -> Decoder:
    """Each array that a program is passed costs time at every call, even if it is not read."""
    return dataclasses.replace(model, blocks=())


@functools.partial(jax.jit, static_argnames="execution")
def embed(model: Decoder, tokens: jax.Array, paging: Paging, execution: Execution) -> tuple[Hidden, Paging]:
    """Also gives back `paging`, now on the devices."""
    x = model.embed(tokens[None], paging.positions[None], execution)
    return jax.lax.with_sharding_constraint((x, paging), execution.sharding())


@functools.partial(jax.jit, static_argnames=("kinds", "config", "execution"), donate_argnames="caches")
def run_stage(
    blocks: Sequence[Block],
    caches: Sequence[Cache],
    x: Hidden,
    paging: Paging,
    kinds: tuple[LayerKind, ...],
    config: DecoderConfig,
    execution: Execution,
) -> tuple[Hidden, list[Cache]]:
    updated = []
    with execution.precision():
        context = Context.at(paging.positions[None], paging, config, execution)
        for kind, block, cache in zip(kinds, blocks, caches, strict=True):
            x, written = context.block_call(kind)(block, x, cache, None)
            updated.append(written)
    placed = jax.lax.with_sharding_constraint(updated, execution.sharding(*_cache_axes(config, 1)))
    return jax.lax.with_sharding_constraint(x, execution.sharding()), placed


@functools.partial(jax.jit, static_argnames="execution")
def read_logits(model: Decoder, x: Hidden, indices: jax.Array, execution: Execution) -> jax.Array:
    with execution.precision():
        logits = model.head.logits(model.final_norm(x[:, indices]), execution)[0]
    return jax.lax.with_sharding_constraint(logits, execution.sharding())


@jax.jit
def layer_of(stacked: Block, index: int) -> Block:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
