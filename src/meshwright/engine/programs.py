"""The compiled parts of a step: the embedding, a stage of layers, and the head.

A model's stages are alike, so one compiled stage serves many, and compiling takes a fraction of the time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from meshwright.kernels.attention.paged import PAGE_TOKENS, Paging
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.model import Block, Decoder, block_calls
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import abstract, bytes_per_device, fill, named
from meshwright.parallel.sharding import Execution

_STAGE_LAYERS = 4


def stages(config: DecoderConfig) -> list[range]:
    found = []
    for layers, period in config.groups:
        length = _stage_length(len(layers), period)
        found += [layers[start : start + length] for start in range(0, len(layers), length)]
    return found


def _stage_length(num_layers: int, period: int) -> int:
    """Whole patterns of layers; where it can be had, of a length that leaves no short stage to compile."""
    lengths = range(period, max(period, 2 * _STAGE_LAYERS) + 1, period)
    return min(reversed(lengths), key=lambda each: abs(each - _STAGE_LAYERS) + (2 if num_layers % each else 0))


def cache_bytes_per_token(config: DecoderConfig, execution: Execution) -> int:
    """On each device."""
    page = named([layer.mixer.cache(1) for layer in config.layers])
    return bytes_per_device(page, execution.mesh.shape, execution.dtype) // PAGE_TOKENS


def abstract_caches(specs: Sequence[LayerSpec], num_pages: int, execution: Execution) -> list[Any]:
    blueprints = [spec.mixer.cache(num_pages) for spec in specs]
    return fill(blueprints, abstract(named(blueprints), execution.mesh, execution.dtype))


def without_blocks(model: Decoder) -> Decoder:
    """Each array that a program is passed costs time at every call, even if it is not read."""
    return dataclasses.replace(model, blocks=(), stacks=())


@functools.partial(jax.jit, static_argnames="execution")
def embed(model: Decoder, tokens: jax.Array, paging: Paging, execution: Execution) -> tuple[Hidden, Paging]:
    """Also gives back `paging`, now on the devices."""
    x = model.embed(tokens[None], paging.positions[None], execution)
    return jax.lax.with_sharding_constraint((x, paging), execution.sharding())


@functools.cache
def stage_program(platform: str) -> Any:
    return jax.jit(
        _run_stage,
        static_argnames=("specs", "execution"),
        donate_argnames="caches",
        compiler_options=dict(TUNING[platform].decoding_options) or None,
    )


def _run_stage(
    blocks: Sequence[Block],
    caches: Sequence[Any],
    x: Hidden,
    paging: Paging,
    relative_embedding: jax.Array | None,
    specs: tuple[LayerSpec, ...],
    execution: Execution,
) -> tuple[Hidden, list[Any]]:
    updated = []
    with execution.precision():
        calls = block_calls(specs, paging.positions[None], paging, relative_embedding, execution)
        for spec, block, cache in zip(specs, blocks, caches, strict=True):
            x, written, _ = calls[spec](block, x, cache, None)
            updated.append(written)
    shardings = jax.tree.map(lambda cache: cache.sharding, abstract_caches(specs, 1, execution))
    return jax.lax.with_sharding_constraint((x, updated), (execution.sharding(), shardings))


@functools.partial(jax.jit, static_argnames="execution")
def read_logits(model: Decoder, x: Hidden, indices: jax.Array, execution: Execution) -> jax.Array:
    with execution.precision():
        logits = model.head.logits(model.final_norm(x[:, indices]), execution)[0]
    return jax.lax.with_sharding_constraint(logits, execution.sharding())


@jax.jit
def layer_of(stacked: Block, index: int) -> Block:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
