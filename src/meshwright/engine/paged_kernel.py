"""Chooses an accelerator's paged-attention kernel, and tries it against the plain one before a reply depends on it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.engine.shapes import Chunk, Shapes
from meshwright.errors import first_line
from meshwright.io.terminal import warn, working
from meshwright.kernels.attention import paged
from meshwright.kernels.attention.paged import hopper, ragged
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig
from meshwright.native import build
from meshwright.nn.attention import Attention
from meshwright.nn.sublayers import per_shard
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution, PagedKernel

_TOLERANCE = 0.05  # For sums of values near 1, in bfloat16.


def fitting_kernel(config: DecoderConfig, execution: Execution, generation: float) -> PagedKernel:
    has_more_scores = config.relative_position_heads or any(each.sinks for each in config.attentions)
    if has_more_scores or not config.attentions or not build.wanted():
        return "loop"
    dtype = jnp.dtype(execution.dtype)
    layers = _on_one_device(config, execution)
    if execution.platform == "tpu" and all(ragged.fits(generation, dtype, each.num_kv_heads) for each in layers):
        return "ragged"
    shapes = [(each.num_heads // each.num_kv_heads, each.head_dim) for each in layers]
    if execution.platform == "gpu" and all(hopper.fits(generation, dtype, *each) for each in shapes):
        return "hopper"
    return "loop"


def _on_one_device(config: DecoderConfig, execution: Execution) -> list[Attention]:
    layers = []
    for layer in dict.fromkeys(config.attentions):
        num_kv_heads = per_shard(layer.num_kv_heads, execution.mesh.shape["model"])
        num_heads = layer.num_heads // layer.num_kv_heads * num_kv_heads
        layers.append(dataclasses.replace(layer, num_heads=num_heads, num_kv_heads=num_kv_heads, sharing=None))
    return layers


def works(config: DecoderConfig, execution: Execution) -> bool:
    """Whether the execution's kernel compiles on this host, and agrees with the loop."""
    alone = dataclasses.replace(execution, mesh=build_mesh(MeshShape(), execution.mesh.local_devices[:1]))
    try:
        with working("Checking", "the attention kernel"):
            for layer in _on_one_device(config, execution):
                expected = trial(layer, config.max_positions, dataclasses.replace(alone, paged_attention="loop"))
                if not np.abs(trial(layer, config.max_positions, alone) - expected).max() < _TOLERANCE:
                    raise ArithmeticError("it disagrees with the plain one")
    except Exception as error:  # Pallas raises many kinds.
        warn(f"The fused attention kernel is not in use, so generating is slower: {first_line(error)}")
        return False
    return True


def trial(layer: Attention, context: int, execution: Execution) -> np.ndarray:
    """Feeds two prompts in the largest step, and decodes a token of each, then one more in the smallest."""
    tuning = TUNING[execution.platform]
    shapes = Shapes(execution.platform, tuning.default_max_batch, max(context, 256), num_pages=32)
    pages = range(31, 15, -1), range(16)
    length = min(200, shapes.sizes[-1] - 5)
    prompts = [Chunk([0] * length, 0, pages[0]), Chunk([0] * 5, 0, pages[1])]
    replies = [Chunk([0], len(each.tokens), each.pages) for each in prompts]
    place = functools.partial(jnp.asarray, dtype=execution.dtype, device=execution.sharding())
    cache = jax.tree.map(lambda spec: place(np.zeros(spec.shape)), layer.cache(shapes.num_pages, execution))
    options = dict(tuning.decoding_options)
    attend = jax.jit(functools.partial(paged.attend), static_argnums=(5, 6), compiler_options=options or None)
    random = np.random.default_rng(0)
    results = []
    last = [Chunk([0], length + 1, pages[0])]
    for chunks, size in ((prompts, shapes.sizes[-1]), (replies, shapes.max_batch), (last, 1)):
        query, key, value = (
            random.standard_normal((size, num_heads, layer.head_dim))
            for num_heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
        )
        _, paging = shapes.lay_out(chunks, size)
        inputs = place(query * layer.head_dim**-0.5), place(key), place(value)
        with execution.precision():
            mixed, cache = attend(*inputs, cache, paging, Pattern(layer.window, layer.soft_cap), execution)
        results.append(np.asarray(mixed, np.float32)[paging.slots >= 0])
    return np.concatenate(results)
