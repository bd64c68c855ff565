"""A mesh-transformer-jax checkpoint as a model, and any model seen as the GPT-J of the other format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.compat.mtj.config import MtjArchitecture, MtjConfig
from meshwright.compat.mtj.files import find_checkpoint
from meshwright.compat.mtj.gptj import as_gptj, from_gptj
from meshwright.compat.mtj.weights import MtjWeights
from meshwright.config import read_mtj_config
from meshwright.errors import InputError
from meshwright.io.buckets import locate
from meshwright.models.decoder.family import ModelSource, zeros
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import Arrays, Weight, layer_name, named, stacked_name
from meshwright.parallel.sharding import sharding_for


class MtjModel(ModelSource):
    mtj: MtjConfig

    def __init__(self, reference: str | Path, config: MtjConfig | None) -> None:
        """Without a config, takes the config.json beside the checkpoint."""
        self.files, path = find_checkpoint(reference), locate(reference)
        beside, tokenizer = self.files.beside("config.json"), self.files.beside("tokenizer.json")
        if not (config or beside):
            raise InputError(
                f"{reference} is a mesh-transformer-jax checkpoint, whose files do not say what model they hold.",
                "Add --config with the JSON that it was trained with.",
            )
        self.mtj = config or read_mtj_config(str(beside))
        exact = path if path.is_file() else self.files.folder
        super().__init__(str(exact), tokenizer and tokenizer.parent, self.mtj.described, "The config")
        self._weights = MtjWeights(self.files.folder, self.mtj)
        self.num_shards, self.adam_count = self._weights.num_shards, self._weights.adam_count
        # After --tune-model-path the state's own counter runs on from the base model's, and the folder's restarts.
        self.step = self._weights.step if self.files.step is None else self.files.step

    def fingerprint(self) -> str:
        return self._weights.fingerprint

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return {name: self._placed(name, "weight", spec, mesh, dtype) for name, spec in weights.items()}

    def load_moment(self, moment: str, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        if self.adam_count is None:
            return super().load_moment(moment, weights, mesh)
        return {name: self._placed(name, moment, spec, mesh, jnp.float32) for name, spec in weights.items()}

    def _placed(self, name: str, part: str, spec: Weight, mesh: Mesh, dtype: Any) -> jax.Array:
        whole = np.zeros(spec.shape, dtype)
        for layer, target in enumerate(whole if spec.stacked else [whole]):
            self._weights.read_into(target, layer_name(name, layer) if spec.stacked else name, part)
        sharding = sharding_for(spec.axes, mesh)
        return jax.make_array_from_callback(spec.shape, sharding, whole.__getitem__).block_until_ready()


class _Recast(ModelSource):
    """The same function under another description. A bias that the source lacks is zero."""

    def __init__(self, source: ModelSource, values: Mapping[str, Any]) -> None:
        super().__init__(source.reference, source.folder, values, source.reference)
        self._source, self._held = source, named(Decoder.blueprint(source.config, scan=True))
        self.step, self.adam_count, self.stacked = source.step, source.adam_count, source.stacked

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _held_of(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        return {name: spec for name, spec in weights.items() if stacked_name(name)[0] in self._held}

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        arrays = self._source.load(self._held_of(weights), mesh, dtype)
        if "head_weight" in weights and self._source.config.tied_head:
            arrays["head_weight"] = self._source.load({"embedding": weights["head_weight"]}, mesh, dtype)["embedding"]
        if "embedding" in weights and "embedding_bias" in self._held and not self.config.embedding_bias:
            bias = self._source.load({"embedding_bias": self._held["embedding_bias"]}, mesh, dtype)["embedding_bias"]
            arrays["embedding"] += bias[None]
        return arrays | zeros({name: spec for name, spec in weights.items() if name not in arrays}, mesh, dtype)

    def load_moment(self, moment: str, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        arrays = self._source.load_moment(moment, self._held_of(weights), mesh)
        return arrays | zeros({name: spec for name, spec in weights.items() if name not in arrays}, mesh, jnp.float32)


def as_hub(source: ModelSource) -> ModelSource:
    return _Recast(source, as_gptj(source.architecture, source.reference)) if source.architecture else source


def as_mtj(source: ModelSource, wanted: MtjArchitecture | None = None) -> ModelSource:
    """Refuses a model that is not the `wanted` one. Only learned positions tie a model to its `seq`."""
    found = source.architecture or from_gptj(source.config, source.reference)
    ours, theirs = found.described, (wanted or found).described
    if keys := [key for key in ours if ours[key] != theirs[key] and (key != "seq" or found.pe == "fixed")]:
        raise InputError(
            f"The config does not match the weights in {source.reference}: they have {keys[0]} = {ours[keys[0]]!r}, "
            f"and the config says {theirs[keys[0]]!r}.",
            "Use the config that the model was trained with.",
        )
    return source if source.values == theirs else _Recast(source, theirs)
