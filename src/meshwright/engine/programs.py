"""The compiled parts of a step: the embedding, a stage of layers, and the head.

A model's stages are alike, so one compiled stage serves them all, and compiling takes a fraction of the time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.engine.sampling import Settings, choose
from meshwright.engine.shapes import Shapes
from meshwright.kernels.attention.paged import PAGE_TOKENS, Cache, Paging
from meshwright.models.decoder.config import DecoderConfig, LayerKind
from meshwright.models.decoder.model import Block, Context, Decoder, Hidden
from meshwright.nn.weights import abstract, fill, named
from meshwright.parallel.sharding import Axis, Execution, size_per_device

_STAGE_LAYERS = 4


def stages(config: DecoderConfig) -> list[range]:
    """Whole periods of layer kinds; where it can be had, of a length that leaves no short stage to compile."""
    lengths = range(config.layer_period, max(config.layer_period, 2 * _STAGE_LAYERS) + 1, config.layer_period)
    length = min(lengths, key=lambda each: (abs(each - _STAGE_LAYERS) + 2 * bool(config.num_layers % each), -each))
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


@functools.cache
def stage_program(platform: str) -> Any:
    # By default a loop stays out of CUDA graphs, and each of its small kernels is launched from the host.
    graphed = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}
    return jax.jit(
        _run_stage,
        static_argnames=("kinds", "config", "execution"),
        donate_argnames="caches",
        compiler_options=graphed if platform == "gpu" else None,
    )


def _run_stage(
    blocks: Sequence[Block],
    caches: Sequence[Cache],
    x: Hidden,
    paging: Paging,
    relative_embedding: jax.Array | None,
    kinds: tuple[LayerKind, ...],
    config: DecoderConfig,
    execution: Execution,
) -> tuple[Hidden, list[Cache]]:
    updated = []
    with execution.precision():
        context = Context.at(paging.positions[None], paging, relative_embedding, config, execution)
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


def compile_step(blueprint: Decoder, execution: Execution, shapes: Shapes, size: int) -> list[Any]:
    """The programs of a step, compiled without weights, and so also for devices that this machine lacks."""
    model = fill(blueprint, abstract(named(blueprint), execution.mesh, execution.dtype))
    config, ends, stage = model.config, without_blocks(model), stages(model.config)[0]
    assert isinstance(model.blocks, tuple)

    def stand_in(shape: Sequence[int], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=execution.sharding())

    tokens, paging = jax.tree.map(lambda each: stand_in(each.shape, each.dtype), shapes.lay_out([], size))
    x, num_rows = stand_in((1, size, config.hidden_size), execution.dtype), shapes.rows(size)
    caches = [abstract_cache(config, shapes.num_pages, execution)] * len(stage)
    logits = stand_in((num_rows, config.padded_vocab_size), jnp.float32)
    settings = stand_in((len(Settings._fields), num_rows), jnp.float32)
    lowered = [
        embed.lower(ends, tokens, paging, execution),
        stage_program(execution.platform).lower(
            model.blocks[: stage.stop],
            caches,
            x,
            paging,
            model.relative_embedding,
            config.layers[: stage.stop],
            config,
            execution,
        ),
        read_logits.lower(ends, x, stand_in((num_rows,), jnp.int32), execution),
        choose.lower(logits, logits, settings, config.vocab_size, True),
    ]
    return [each.compile() for each in lowered]


@jax.jit
def layer_of(stacked: Block, index: int) -> Block:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
