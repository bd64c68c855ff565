"""Weights in mesh-transformer-jax's checkpoints, weights seen as another GPT-J's, and Adam's state beside either."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.compat.mtj.config import MtjArchitecture
from meshwright.compat.mtj.files import StepFiles
from meshwright.compat.mtj.weights import ShardedState
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.weight_sources import DecoderRunWeights
from meshwright.nn.weights import Arrays, Weight, Weights, layer_names, named, without_layer
from meshwright.parallel.sharding import sharding_for
from meshwright.store.run_weights import RunWeights
from meshwright.store.weight_source import FreshWeights, WeightSource


class CheckpointWeights(WeightSource):
    def __init__(self, reference: str, files: StepFiles, model: MtjArchitecture) -> None:
        self.reference = reference
        self.files = files
        self.state = ShardedState(files.folder, model)

    def fingerprint(self) -> str:
        return self.state.fingerprint

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32, part: str = "weight") -> Arrays:
        arrays = {}
        for name, spec in weights.items():
            whole = np.zeros(spec.shape, jnp.dtype(dtype))
            for layer, target in zip(layer_names(name, spec), whole if spec.stacked else [whole], strict=True):
                self.state.read_into(target, layer, part)
            array = jax.make_array_from_callback(spec.shape, sharding_for(spec.axes, mesh), whole.__getitem__)
            arrays[name] = array.block_until_ready()
        return arrays


class RecastWeights(WeightSource):
    """The same function under another description. A bias that the source lacks is zero."""

    def __init__(self, model: DecoderModel, wanted: DecoderConfig) -> None:
        self.source = model.weights
        self.reference = self.source.reference
        self.stacked = self.source.stacked
        self._held = named(Decoder.blueprint(model.config, scan=True))
        self._unties_head = model.config.tied_head
        self._folds_bias = model.config.embedding_bias and not wanted.embedding_bias

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def held_of(self, weights: Weights) -> Weights:
        return {name: spec for name, spec in weights.items() if without_layer(name) in self._held}

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        arrays = self.source.load(self.held_of(weights), mesh, dtype)
        if "head_weight" in weights and self._unties_head:
            arrays["head_weight"] = self.source.load({"embedding": weights["head_weight"]}, mesh, dtype)["embedding"]
        if "embedding" in weights and self._folds_bias:
            bias = self.source.load({"embedding_bias": self._held["embedding_bias"]}, mesh, dtype)["embedding_bias"]
            arrays["embedding"] += bias[None]
        return _or_zeros(arrays, weights, mesh, dtype)


def load_moment(source: WeightSource, moment: str, weights: Weights, mesh: Mesh) -> Arrays:
    """Adam's `mu` or `nu` of these weights. A source that has none gives zeros."""
    stored = as_stored(source)
    held = source.held_of(weights) if isinstance(source, RecastWeights) else weights
    arrays: Arrays = {}
    if adam_count(stored) is not None:
        if isinstance(stored, CheckpointWeights):
            arrays = stored.load(held, mesh, part=moment)
        elif isinstance(stored, RunWeights):
            arrays = stored.read(held, mesh, moment=moment)
    return _or_zeros(arrays, weights, mesh, jnp.float32)


def _or_zeros(arrays: Arrays, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
    missing = {name: Weight(spec.axes) for name, spec in weights.items() if name not in arrays}
    return arrays | FreshWeights(0).load(missing, mesh, dtype)


def as_stored(source: WeightSource) -> WeightSource:
    return as_stored(source.source) if isinstance(source, RecastWeights) else source


def step_of(source: WeightSource) -> int:
    stored = as_stored(source)
    if isinstance(stored, CheckpointWeights):
        # After --tune-model-path the state's own counter runs on from the base model's, and the folder's restarts.
        return stored.state.step if stored.files.step is None else stored.files.step
    return stored.step if isinstance(stored, RunWeights) else 0


def adam_count(source: WeightSource) -> int | None:
    """The steps that Adam's moments have taken, if there are any."""
    stored = as_stored(source)
    if isinstance(stored, CheckpointWeights):
        return stored.state.adam_count
    if (
        isinstance(stored, DecoderRunWeights)
        and (stored.config.optimizer.name, stored.config.optimizer.moments) == ("adamw", "float32")
        and not stored.config.lora.rank
    ):
        return stored.step + stored.config.earlier_steps
    return None
