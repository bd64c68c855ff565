"""What can be asked of a model wherever it is kept, and the two plain kinds: a Hugging Face model, and a fresh one."""

import abc
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from meshwright.compat.mtj import layout
from meshwright.compat.mtj.config import MTJ_FAMILY, MtjArchitecture, MtjConfig
from meshwright.config.load import validated
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.files import read_json
from meshwright.models.decoder.hub_config import read_config, text_config
from meshwright.nn.weights import Arrays, Weight, initialise
from meshwright.store.model_files import ModelFiles
from meshwright.store.tensor_map import HubWeights
from meshwright.text.tokenizer import Tokenizer


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class ModelSource(abc.ABC):
    step = 0
    adam_count: int | None = None  # The steps that Adam's moments have taken, if there are any.
    stacked = False  # Whether reading one layer of a weight costs as much as reading all.
    mtj: MtjConfig | None = None  # The mesh-transformer-jax config that came with it.
    is_typed = False  # Whether the user wrote its config, so that an unknown key is a slip.

    def __init__(self, reference: str, folder: Path | None, values: Mapping[str, Any], place: str) -> None:
        self.reference = reference
        self.folder = folder  # Of the tokenizer's files.
        self.values = text_config(values)
        self.architecture: MtjArchitecture | None = None
        if self.values.get("model_type") == MTJ_FAMILY:
            sizes = {key: value for key, value in self.values.items() if key != "model_type"}
            self.architecture = validated(MtjArchitecture, sizes, place)
        account = Account()
        if self.architecture:
            self.config = layout.decoder_config(self.architecture)
        else:
            self.config = read_config(self.values, place, None if self.is_typed else account)
        self.notes = account.notes(place)
        self.family: str = self.values["model_type"]

    def check_local_files(self) -> None:  # noqa: B027
        """Whatever can be checked without a download."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Of the weights."""

    @abc.abstractmethod
    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        """Any of the model's weights, stacked or a layer at a time."""

    def load_moment(self, moment: str, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        """Adam's `mu` or `nu` of these weights."""
        return zeros(weights, mesh, jnp.float32)


def zeros(weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
    blank = initialise({name: Weight(spec.axes) for name, spec in weights.items()}, mesh, 0)
    return {name: array.astype(dtype) for name, array in blank.items()}


class FreshModel(ModelSource):
    is_typed = True

    def __init__(self, architecture: Mapping[str, Any], tokenizer: Tokenizer, seed: int) -> None:
        from_tokenizer = {
            "vocab_size": tokenizer.vocab_size,
            "bos_token_id": tokenizer.bos,
            "eos_token_id": tokenizer.eos,
        }
        values = (
            dict(architecture) if architecture.get("model_type") == MTJ_FAMILY else from_tokenizer | dict(architecture)
        )
        super().__init__("random weights", tokenizer.folder, values, "model.architecture")
        self._seed = seed

    def fingerprint(self) -> str:
        return "random"

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        if self.architecture:
            weights = layout.with_original_start(weights, self.config)
        return {name: array.astype(dtype) for name, array in initialise(weights, mesh, self._seed).items()}


class HubModel(ModelSource):
    def __init__(self, files: ModelFiles, name: str) -> None:
        if not (files.folder / "config.json").exists():
            is_adapter = (files.folder / "adapter_config.json").exists()
            raise InputError(
                f"{name} is a PEFT adapter, not a whole model." if is_adapter else f"{name} has no config.json.",
                "Name the run that made it, or merge it into its base with PEFT's merge_and_unload."
                if is_adapter
                else "Name a run folder, or a folder that transformers saved.",
            )
        super().__init__(files.reference, files.folder, read_json(files.folder / "config.json"), f"{name}/config.json")
        self._files = files

    @functools.cached_property
    def _weights(self) -> HubWeights:
        return HubWeights(self._files.weight_files(), self.family, self.config)

    def check_local_files(self) -> None:
        if not self._files.repository:
            self.fingerprint()

    def fingerprint(self) -> str:
        return self._weights.fingerprint

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return self._weights.load(weights, mesh, dtype)
