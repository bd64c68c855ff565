"""Loads a decoder's weights in another form than they are stored in.

It changes a few at a time, so that a model which fits only when quantised is never held whole in floats.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.kernels.quantised import GROUP, quantise
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.nn.linear import quantise_by_output
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import Arrays, Weight, Weights, fill, named, without_layer
from meshwright.parallel.sharding import Execution, sharding_for
from meshwright.store.weight_source import WeightSource


def load_in_form(source: WeightSource, config: DecoderConfig, wanted: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
    stored = named(Decoder.blueprint(config)) | named(Decoder.blueprint(config, scan=True))
    unchanged = {}
    changed = {}
    for name, spec in wanted.items():
        if name in stored and spec.dtype == stored[name].dtype:
            unchanged[name] = spec
        elif (origin := name.removesuffix(".values")) in stored:  # Scales come with their matrix.
            changed[origin] = name

    arrays = _load_plain(source, unchanged, mesh, dtype)
    for group in _groups(source, {origin: stored[origin] for origin in changed}):
        quantised = any(wanted[changed[origin]].dtype for origin in group)
        for origin, floats in source.load(group, mesh, jnp.float32 if quantised else dtype).items():
            for name, array in _converted(origin, stored[origin], floats, wanted).items():
                arrays[name] = jax.device_put(array, sharding_for(wanted[name].axes, mesh)).block_until_ready()
    return arrays


def _load_plain(source: WeightSource, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
    """In `dtype`, but for those that stay in float32."""
    by_type: dict[Any, dict[str, Weight]] = defaultdict(dict)
    for name, spec in weights.items():
        by_type[jnp.dtype(spec.dtype or dtype)][name] = spec
    return {name: array for each, own in by_type.items() for name, array in source.load(own, mesh, each).items()}


def _converted(name: str, spec: Weight, floats: jax.Array, wanted: Weights) -> Arrays:
    if name in wanted:
        steps, scale = quantise_by_output(floats)
        return {name: steps, name.removesuffix("weight") + "int8_scale": scale}
    outputs_first = floats if spec.table else floats.mT
    values = wanted[f"{name}.values"]
    if values.dtype is None:
        return {f"{name}.values": outputs_first}
    steps, scales = quantise(outputs_first, bits=8 * values.axes[-1].width // GROUP)
    return {f"{name}.values": steps, f"{name}.scales": scales}


def packed(blueprint: Decoder, in_bfloat16: bool) -> Decoder:
    """A blueprint that is `for_generating`, as the native kernels hold it."""
    bits = 16 if in_bfloat16 else 32
    return jax.tree.map(lambda part: part.as_packed(bits) if _is_matrix(part) else part, blueprint, is_leaf=_is_matrix)


def load_packed(source: WeightSource, blueprint: Decoder, execution: Execution) -> Decoder:
    stored = named(Decoder.blueprint(blueprint.config))
    parts = named(blueprint, is_leaf=_is_matrix)
    matrices = {name: stored[name] for name, part in parts.items() if _is_matrix(part)}
    others = {name: spec for name, spec in stored.items() if name not in matrices}
    loaded: dict[str, Any] = _load_plain(source, others, execution.mesh, execution.dtype)

    def pack(name: str, floats: np.ndarray) -> tuple[str, Matrix]:
        return name, parts[name].packing(floats if stored[name].table else floats.swapaxes(-1, -2), execution)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        packing: Iterable[tuple[str, Matrix]] = ()
        for group in _groups(source, matrices):
            read = source.on_host(group)  # While the group before it is packed.
            loaded.update(packing)
            packing = threads.map(pack, read, read.values())
        loaded.update(packing)
    return fill(blueprint, loaded, is_leaf=_is_matrix)


def _is_matrix(part: Any) -> bool:
    return isinstance(part, Matrix)


def _groups(source: WeightSource, weights: Weights) -> Iterable[Weights]:
    """A layer at a time; or, where layers are stacked, a weight of every layer."""
    groups: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, spec in weights.items():
        by_weight = source.stacked or spec.stacked or spec.table
        groups[without_layer(name) if by_weight else name.split(".")[1]][name] = spec
    return groups.values()
