"""Language models: a Hugging Face model, a PEFT adapter on one, a run of ours, or a fresh one."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.data.v1.text import V1Tokenizer
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.files import read_json
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.forms import load_in_form
from meshwright.models.decoder.hub_config import read_config
from meshwright.models.decoder.hub_export import write_description
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.multimodal import text_config
from meshwright.models.decoder.peft import PeftFolder, PeftWeights
from meshwright.models.decoder.weight_sources import DecoderRunWeights, HubWeights
from meshwright.models.family import ModelFamily
from meshwright.models.loader import ModelLoader
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, Weights
from meshwright.store.location import Location, tokenizer_folder
from meshwright.store.weight_source import FreshWeights, WeightSource, digest
from meshwright.text.id_tokenizer import IdTokenizer
from meshwright.text.tokenizer import Tokenizer, stored_template


class DecoderModel(ModelFamily):
    recipe = "language"
    what = "a language model"
    example = "sequence"
    commands = "generate, serve, eval, export, finetune and plan"
    first_command = 'generate {} "Once upon"'

    def __init__(self, values: Mapping[str, Any], place: str, folder: Path | None, typed: bool = False) -> None:
        """`values` are its config.json. If the user `typed` them, an unknown key is a slip, and is refused."""
        self.values = text_config(values)
        self.folder = folder  # Of the tokenizer's files.
        self.base_folder: Path | None = None  # Of an adapter: where the config files are that its own folder lacks.
        self.own_template: str | None = None  # Of an adapter, which may have one and no tokenizer.
        account = Account()
        if self.values.get("model_type") != values.get("model_type"):
            account.guess("only its language model is read, and not its encoders of images or sound")
        self.config = self._read_config(place, None if typed else account)
        self.notes = account.notes(place)

    def _read_config(self, place: str, account: Account | None) -> DecoderConfig:
        return read_config(self.values, place, account)

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return location.recipe == cls.recipe if location.recipe else "model_type" in location.description

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        if location.recipe:
            location.checkpoint()  # A run without one may not have written its model's files either.
            file = location.run.model_folder / "config.json"
            model = cls(read_json(file), str(file), file.parent)
            model.weights = DecoderRunWeights(location, model.config, lambda path: model._open_base(path, loader))
            return model

        files = location.files
        if files.is_adapter:
            return cls._open_adapter(PeftFolder(files), loader)
        if not (files.folder / "config.json").exists():
            raise InputError(
                f"{location.reference} has no config.json.", "Name a run folder, or a folder that transformers saved."
            )
        place = f"{location.reference}/config.json"
        model = cls(read_json(files.folder / "config.json"), place, files.folder)
        model.weights = HubWeights(files, model.values, model.config)
        return model

    @classmethod
    def _open_adapter(cls, adapter: PeftFolder, loader: ModelLoader) -> Self:
        reference = adapter.base
        try:
            location = Location(reference)
            if not location.recipe and location.files.is_adapter:
                raise InputError(f"{reference} is an adapter too.")
            base = loader.open(DecoderModel, reference).as_hub()
        except InputError as error:
            raise InputError(
                f"{adapter.place} is an adapter on {reference}, which cannot be opened. {error.problem}",
                f"Point base_model_name_or_path in its adapter_config.json at that model. {error.fix}".strip(),
            ) from error
        folder = adapter.files.folder if (adapter.files.folder / "tokenizer.json").exists() else base.folder
        model = cls({**base.values, **adapter.config_changes(base.values)}, f"{reference}/config.json", folder)
        model.base_folder = base.folder
        model.own_template = stored_template(adapter.files.folder)
        model.weights = PeftWeights(adapter, model.values, model.config, base.weights, base.config)
        return model

    def _open_base(self, path: str, loader: ModelLoader) -> WeightSource:
        """The weights that this run's adapters were trained on."""
        return loader.open(DecoderModel, path).weights

    @classmethod
    def fresh(cls, config: LanguageConfig) -> Self:
        tokenizer_class = V1Tokenizer if config.data.reading == 1 else Tokenizer
        tokenizer = tokenizer_class(tokenizer_folder(str(config.model.tokenizer)))
        implied = {"vocab_size": tokenizer.vocab_size, "bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
        return cls.from_architecture(implied | (config.model.architecture or {}), config.seed)

    @classmethod
    def from_architecture(cls, architecture: Mapping[str, Any], seed: int) -> Self:
        model = cls(architecture, "model.architecture", None, typed=True)
        model.weights = FreshWeights(seed, "random")
        return model

    @property
    def name(self) -> str:
        return self.values["model_type"]

    @property
    def reference(self) -> str:
        return self.weights.reference or "random weights"

    def blueprint(self) -> Decoder:
        return Decoder.blueprint(self.config)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        """In the form that `weights` asks for: as stored, outputs first, or quantised."""
        return load_in_form(self.weights, self.config, weights, mesh, dtype)

    def lacks(self, name: str) -> bool:
        return is_adapter(name)

    def origin(self) -> dict[str, str]:
        return {"model": self.weights.fingerprint(), "architecture": digest(self.values)}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Its own, unless another has been assigned."""
        return self.open_tokenizer()

    def open_tokenizer(self, borrowed: str | Path | None = None, template: str | None = None) -> Tokenizer:
        if borrowed:
            return Tokenizer(tokenizer_folder(borrowed), template)
        if self.folder and (self.folder / "tokenizer.json").exists():
            return Tokenizer(self.folder, template or self.own_template, self.base_folder)
        return self._default_tokenizer(template)

    def _default_tokenizer(self, template: str | None) -> Tokenizer:
        return IdTokenizer(self.config.vocab_size, self.reference)

    def check_reads(self, source: str, highest_id: int) -> None:
        if highest_id >= self.config.vocab_size:
            raise InputError(
                f"{source} holds the token {self.tokenizer.decode([highest_id])!r} (id {highest_id}), "
                f"and the model's vocabulary ends at {self.config.vocab_size - 1}.",
                "Use the tokenizer that the model was made with.",
            )

    def write_files(self, folder: Path) -> None:
        write_description(folder, self.values, self.tokenizer)

    def as_hub(self, tokenizer: Tokenizer | None = None) -> "DecoderModel":
        """The same function as one of transformers' architectures. `tokenizer` is the one that goes with it."""
        return self
