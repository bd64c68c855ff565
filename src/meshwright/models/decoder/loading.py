"""Loads a model's weights in the form that a blueprint asks for: as stored, transposed, or in int8."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from meshwright.models.decoder.family import ModelSource
from meshwright.models.decoder.model import Decoder
from meshwright.nn.linear import quantize
from meshwright.nn.weights import Arrays, Weight, named, stacked_name
from meshwright.parallel.sharding import sharding_for


def load_weights(source: ModelSource, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
    """Changes a few weights at a time, so that a model which fits only in int8 is never held whole in floats."""
    stored = named(Decoder.blueprint(source.config)) | named(Decoder.blueprint(source.config, scan=True))
    changed = [name for name in weights if name in stored and weights[name] != stored[name]]
    same = {name: spec for name, spec in weights.items() if name in stored and name not in changed}
    arrays = source.load(same, mesh, dtype) if same else {}
    groups = defaultdict(list)
    for name in changed:
        kind, layer = stacked_name(name)
        groups[kind if source.stacked or layer is None else layer].append(name)
    for names in groups.values():
        wanted = {name: stored[name] for name in names}
        int8 = any(weights[name].dtype == "int8" for name in wanted)
        for name, matrix in source.load(wanted, mesh, jnp.float32 if int8 else dtype).items():
            forms = {name: matrix}
            if int8:
                forms[name], forms[name.removesuffix("weight") + "int8_scale"] = quantize(matrix)
            if weights[name].axes != stored[name].axes:
                forms[name] = forms[name].T
            for each, array in forms.items():
                arrays[each] = jax.device_put(array, sharding_for(weights[each].axes, mesh)).block_until_ready()
    return arrays
