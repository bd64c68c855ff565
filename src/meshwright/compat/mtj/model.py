"""mesh-transformer-jax's model as a family of ours, and any GPT-J seen as one of its models."""

from typing import Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.compat.mtj.config import MTJ_FAMILY, MtjArchitecture, MtjConfig
from meshwright.compat.mtj.files import find_checkpoint, holds_checkpoint
from meshwright.compat.mtj.gptj import as_gptj, from_gptj
from meshwright.compat.mtj.layout import decoder_config, with_original_start
from meshwright.compat.mtj.weight_sources import CheckpointWeights, RecastWeights
from meshwright.config.language import LanguageConfig
from meshwright.config.load import read_mtj_config, validated
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import names_in
from meshwright.io.terminal import warn
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays, Weights
from meshwright.store.location import Location, tokenizer_folder
from meshwright.store.tensor_map import SafetensorsWeights
from meshwright.store.weight_source import FreshWeights, WeightSource
from meshwright.text.tokenizer import Tokenizer

_GPT2 = "openai-community/gpt2"
_GPT2_TOKENS = 50257


class MtjModel(DecoderModel):
    architecture: MtjArchitecture
    settings: MtjConfig | None = None  # The config that came with an original checkpoint.

    def _read_config(self, place: str, account: Account | None) -> DecoderConfig:
        sizes = {key: value for key, value in self.values.items() if key != "model_type"}
        self.architecture = validated(MtjArchitecture, sizes, place)
        return decoder_config(self.architecture)

    @classmethod
    def recognises(cls, location: Location) -> bool:
        if _is_original(location):
            return True
        if location.config is not None:
            read_mtj_config(location.config)  # Nothing else will read it, and a bad one is refused all the same.
        if location.description.get("model_type") == MTJ_FAMILY:
            return True
        # With --config the user expects one of its checkpoints, and `open` says what that would look like.
        return location.config is not None and location.is_folder and "config.json" not in names_in(location.path)

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        """Without a config, it takes the config.json beside the checkpoint."""
        reference = location.reference
        if not _is_original(location):
            if location.recipe:
                return super().open(location, loader)
            if location.description:  # A run's model/ folder describes the model, and holds no weights.
                model = cls(location.description, f"{reference}/config.json", location.path)
                model.weights = SafetensorsWeights(location.files, [], order=[], not_weights="")
                return model
            raise InputError(
                f"{reference} holds no model, run or mesh-transformer-jax checkpoint.",
                "Name a run, a step_N folder, the folder with meta.json, or a .tar.zstd archive.",
            )
        given = None if location.config is None else read_mtj_config(location.config)
        files = find_checkpoint(reference)
        beside = files.beside("config.json")
        if not (given or beside):
            raise InputError(
                f"{reference} is a mesh-transformer-jax checkpoint, whose files do not say what model they hold.",
                "Add --config with the JSON that it was trained with.",
            )
        settings = given or read_mtj_config(str(beside))
        tokenizer = files.beside("tokenizer.json")
        model = cls(settings.described, "The config", tokenizer and tokenizer.parent)
        model.settings = settings
        exact = location.path if location.path.is_file() else files.folder
        model.weights = CheckpointWeights(str(exact), files, settings)
        return model

    def _open_base(self, path: str, loader: ModelLoader) -> WeightSource:
        return as_mtj(loader.open(DecoderModel, path, self.architecture.model_dump()), self.architecture).weights

    @classmethod
    def builds(cls, config: LanguageConfig) -> bool:
        return (config.model.architecture or {}).get("model_type") == MTJ_FAMILY

    @classmethod
    def fresh(cls, config: LanguageConfig) -> Self:
        return cls.from_architecture(config.model.architecture or {}, config.seed)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        if isinstance(self.weights, FreshWeights):
            return self.weights.load(with_original_start(weights, self.config), mesh, dtype)
        return super().load(weights, mesh, dtype)

    def _default_tokenizer(self, template: str | None) -> Tokenizer:
        """The original stores none, and all its scripts use GPT-2's."""
        if self.config.vocab_size >= _GPT2_TOKENS:
            try:
                return Tokenizer(tokenizer_folder(_GPT2), template)
            except InputError as error:
                warn(f"Going on without GPT-2's tokenizer. {error.problem}")
        return super()._default_tokenizer(template)

    def as_hub(self, tokenizer: Tokenizer | None = None) -> DecoderModel:
        eos = tokenizer.eos if tokenizer and tokenizer.folder else None
        values = as_gptj(self.architecture, self.reference) | {"bos_token_id": eos, "eos_token_id": eos}
        model = DecoderModel(values, self.reference, self.folder)
        model.weights = RecastWeights(self, model.config)
        return model


def _is_original(location: Location) -> bool:
    """A run of ours may share the original's folder. It takes over once it has a checkpoint."""
    if location.recipe and (location.step is not None or location.run.checkpoints.latest() is not None):
        return False
    return holds_checkpoint(location.reference)


def as_mtj(model: DecoderModel, wanted: MtjArchitecture | None = None) -> MtjModel:
    """Refuses a model that is not the `wanted` one. Only learned positions tie a model to its `seq`."""
    found = model.architecture if isinstance(model, MtjModel) else from_gptj(model.config, model.reference)
    ours = found.described
    theirs = (wanted or found).described
    if keys := [key for key in ours if ours[key] != theirs[key] and (key != "seq" or found.pe == "fixed")]:
        raise InputError(
            f"The config does not match the weights in {model.reference}: they have {keys[0]} = {ours[keys[0]]!r}, "
            f"and the config says {theirs[keys[0]]!r}.",
            "Use the config that the model was trained with.",
        )
    if isinstance(model, MtjModel) and model.values == theirs:
        return model
    recast = MtjModel(theirs, model.reference, model.folder)
    recast.weights = RecastWeights(model, recast.config)
    return recast
