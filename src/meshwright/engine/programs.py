"""The compiled parts of a step: the embedding, a stage of layers, and the head.

A model's stages are alike, so one compiled stage serves many, and compiling takes a fraction of the time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.engine.sampling import Settings, choose
from meshwright.engine.shapes import Shapes
from meshwright.kernels.attention.paged import PAGE_TOKENS, Paging
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.model import Block, Decoder, block_calls
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import abstract, bytes_per_device, fill, named
from meshwright.parallel.sharding import Execution

_STAGE_LAYERS = 4


def stages(config: DecoderConfig) -> list[range]:
    """Whole patterns of layers; where it can be had, of a length that leaves no short stage to compile."""
    found = []
    for layers, period in config.groups:
        lengths = range(period, max(period, 2 * _STAGE_LAYERS) + 1, period)
        _, longest_first = min((abs(each - _STAGE_LAYERS) + 2 * bool(len(layers) % each), -each) for each in lengths)
        length = -longest_first
        found += [layers[start : start + length] for start in range(0, len(layers), length)]
    return found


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


def compile_step(blueprint: Decoder, execution: Execution, shapes: Shapes, size: int) -> list[Any]:
    """The programs of a step, compiled without weights, and so also for devices that this machine lacks."""
    model = fill(blueprint, abstract(named(blueprint), execution.mesh, execution.dtype))
    assert isinstance(model.blocks, tuple)
    config = model.config
    specs = config.layers[: stages(config)[0].stop]

    def stand_in(shape: Sequence[int], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=execution.sharding())

    tokens, paging = jax.tree.map(lambda each: stand_in(each.shape, each.dtype), shapes.lay_out([], size))
    x = stand_in((1, size, config.hidden_size), execution.dtype)
    caches = abstract_caches(specs, shapes.num_pages, execution)
    num_rows = shapes.rows(size)
    logits = stand_in((num_rows, config.padded_vocab_size), jnp.float32)
    settings = stand_in((len(Settings._fields), num_rows), jnp.float32)
    stage = stage_program(execution.platform)
    lowered = [
        embed.lower(without_blocks(model), tokens, paging, execution),
        stage.lower(model.blocks[: len(specs)], caches, x, paging, model.relative_embedding, specs, execution),
        read_logits.lower(without_blocks(model), x, stand_in((num_rows,), jnp.int32), execution),
        choose.lower(logits, logits, settings, config.vocab_size, True),
    ]
    return [each.compile() for each in lowered]


@jax.jit
def layer_of(stacked: Block, index: int) -> Block:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
