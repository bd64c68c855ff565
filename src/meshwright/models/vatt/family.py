"""VATT models: a run of ours, one of the original's checkpoints, or a fresh one, perhaps with a head start."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from pydantic import model_validator

from meshwright.config.contrastive import ClipColumns, ClipFormat, ClipTaskName, ContrastiveConfig, VattSettings
from meshwright.config.fields import Whole
from meshwright.config.load import validated, with_changes
from meshwright.data.clips.words import Vocabulary, words_of
from meshwright.errors import InputError, suggest
from meshwright.models.family import ModelDescription
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import CLIP_EXTRA, READING_SETTINGS, Graph, MediaFamily, Medium
from meshwright.models.vatt.config import ARCHITECTURES, TINY_CLIP, HeadStart, VattConfig
from meshwright.models.vatt.graphs import clip_recipe, tower_graphs
from meshwright.models.vatt.head_start import HeadStartWeights, open_image_model, open_text_model
from meshwright.models.vatt.model import Modality, Vatt
from meshwright.models.vatt.original import OriginalWeights, index_at
from meshwright.models.vit.family import copy_tokenizer
from meshwright.models.vit.positions import resized_positions
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Arrays, Weights, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import Execution, sharding_for
from meshwright.store.location import Location
from meshwright.store.weight_source import FreshWeights
from meshwright.text.sentences import SentenceTokenizer

if TYPE_CHECKING:
    from meshwright.models.media.encoder import MediaEncoder

ONLY_TOWER: dict[str, Modality] = {"action": "video", "sound": "audio"}  # What a classifier keeps, by its task.
_FILTERS = "towers.audio.tokeniser.weight"


class VattDescription(ModelDescription):
    task: ClipTaskName = "pretrain"
    architecture: VattConfig
    clip: ClipFormat
    num_classes: Whole = 0
    class_names: list[str] = []
    words: list[str] = []
    multi_label: bool = False

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        for key, unit_size in zip(("frames", "image_size"), self.architecture.video_patch, strict=True):
            if (size := getattr(self.clip, key)) % unit_size:
                example = size + -size % unit_size
                raise ValueError(f"takes data.{key} in multiples of {unit_size}, such as {example}, not {size}")
        encoder = self.architecture.head_start.text
        if encoder and encoder.text and self.clip.words != encoder.text.length:
            raise ValueError(f"has a text encoder that takes data.words={encoder.text.length} alone")
        return self

    def blueprint(self) -> Vatt:
        return Vatt.blueprint(self.architecture, self.clip, ONLY_TOWER.get(self.task), self.num_classes)

    def identity(self) -> tuple[str, str]:
        defaults = {"exact_gelu": False, "head_start": HeadStart()}
        later = {key for key, default in defaults.items() if getattr(self.architecture, key) == default}
        fields = self.model_dump_json(include={"architecture", "class_names", "words"}, exclude={"architecture": later})
        return "architecture, vocabulary or class list", fields

    @property
    def probe_weight(self) -> str:
        return "spaces.audio.bias" if self.task == "pretrain" else "head.bias"

    def untrained(self, settings: VattSettings) -> Weights:
        def is_frozen(name: str) -> bool:
            if settings.freeze_backbone:
                return not name.startswith("head.")
            return is_statistic(name) or name.startswith("towers.text.encoder.")

        return {name: spec for name, spec in named(self.blueprint()).items() if is_frozen(name)}


class VattModel(MediaFamily[VattDescription]):
    recipe = "contrastive"
    extra = CLIP_EXTRA
    architectures = ARCHITECTURES
    what = "a VATT model"
    example = "clip"
    commands = "predict, eval, finetune, export, serve and plan"
    first_command = "predict {} CLIPS"
    interpolation = "cubic"
    settings = (
        *ClipFormat.model_fields,
        "views",
        "subtitles",
        *READING_SETTINGS,
        *(f"columns.{each}" for each in ClipColumns.model_fields),
    )

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return super().recognises(location) or bool(index_at(location))

    @classmethod
    def open(cls, location: Location, loader: ModelLoader) -> Self:
        if location.recipe:
            return cls.from_run(location, VattDescription, folder=location.run.model_folder)
        index = index_at(location)
        if index is None:
            raise InputError(
                f"{location.reference} is not a run, and no trained VATT comes with Meshwright.",
                "Name a run, or pretrain one: meshwright train vatt-tiny data.path=VIDEOS --out RUN",
            )
        weights = OriginalWeights(index)
        description = validated(VattDescription, weights.description(), location.reference)
        model = cls(description, weights, description)
        held = {name: spec for name, spec in named(model.blueprint()).items() if not model.lacks(name)}
        return cls(description, weights, description, notes=tuple(weights.notes(held)))

    @classmethod
    def fresh(cls, config: ContrastiveConfig) -> Self:
        settings = config.model
        name = settings.name
        if name not in ARCHITECTURES:
            raise InputError(f"There is no model {name!r}.", suggest(str(name), ARCHITECTURES))
        values = {
            "name": name,
            "architecture": with_changes(ARCHITECTURES[name], settings.architecture),
            "clip": TINY_CLIP if name == "vatt-tiny" else {},
        }
        description = validated(VattDescription, values, "The model")
        fresh = FreshWeights(config.seed)
        if not (settings.video_from or settings.text_from):
            return cls(description, fresh)
        image = open_image_model(settings.video_from) if settings.video_from else None
        text = open_text_model(settings.text_from) if settings.text_from else None
        weights = HeadStartWeights(fresh, image, text)
        architecture, clip = weights.changes(description.architecture.model_dump())
        return cls(description, weights, folder=weights.tokenizer_folder).changed(architecture=architecture, clip=clip)

    @property
    def provenance(self) -> str:
        if not isinstance(self.weights, HeadStartWeights):
            return super().provenance
        video, text = (each or "scratch" for each in self.weights.references.values())
        return f"with video from {video} and text from {text}"

    def for_run(self, config: ContrastiveConfig) -> Self:
        return self.changed(clip=config.data.model_dump(include=set(ClipFormat.model_fields), exclude_none=True))

    @property
    def has_towers_only(self) -> bool:
        return isinstance(self.weights, OriginalWeights)

    def lacks(self, name: str) -> bool:
        if isinstance(self.weights, OriginalWeights):
            return not name.startswith(tuple(f"towers.{each}." for each in self.weights.towers))
        return super().lacks(name)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        arrays = super().load(weights, mesh, dtype)
        if self.stored is None and (spec := weights.get(_FILTERS)):
            arrays[_FILTERS] = everywhere(_filter_bank(*spec.shape), sharding_for(spec.axes, mesh))
        return arrays

    def resized(self, name: str, table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        image = self.description.architecture.head_start.video
        if image and name == "towers.video.image.positions":
            return resized_positions(table, shape[0], image.num_leading)
        return super().resized(name, table, shape)

    def check_serves(self, task: str) -> None:
        if isinstance(self.weights, OriginalWeights) and ONLY_TOWER.get(task, "video") not in self.weights.towers:
            raise InputError(f"{self.weights.reference} has no tower for the task {task}.", "Set task to another.")
        if self.stored and self.stored.task not in ("pretrain", task):
            raise InputError(
                f"{self.weights.reference} kept only the tower for {self.stored.task}, and the task is {task}.",
                "Start from the pretraining run.",
            )

    def _check_whole(self) -> None:
        if self.has_towers_only:
            raise InputError(
                f"Only the video and audio towers of {self.weights.reference} are read, so it needs fine-tuning.",
                f"meshwright finetune {self.weights.reference} CLIPS --out RUN",
            )

    def write_files(self, folder: Path) -> None:
        super().write_files(folder)
        if self.has_text_encoder:
            copy_tokenizer(self.folder, folder)

    @property
    def medium(self) -> Medium:
        return "clip"

    @property
    def head_dims(self) -> list[int]:
        config = self.description.architecture
        return [shape.width // shape.heads for shape in (config.video, config.audio, config.text)]

    @property
    def classes(self) -> list[str]:
        return self.description.class_names

    @property
    def clip_towers(self) -> list[Modality]:
        return [ONLY_TOWER[self.description.task]] if self.has_head else ["video", "audio"]

    @property
    def reads_text(self) -> bool:
        return self.description.task == "pretrain"

    @property
    def has_text_encoder(self) -> bool:
        return self.reads_text and self.description.architecture.head_start.has_text

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.description.words, self.description.clip.words)

    @functools.cached_property
    def _tokenizer(self) -> SentenceTokenizer:
        start = self.description.architecture.head_start
        shape = start.text.text if start.text else start.t5
        assert shape is not None
        return SentenceTokenizer(self.folder, self.description.clip.words, shape.vocab_size)

    @property
    def witness_sentence(self) -> str:
        return " ".join(self.description.words[:4]) or super().witness_sentence

    def tokens(self, sentences: Sequence[str]) -> np.ndarray:
        if not self.has_text_encoder:
            return np.stack([self._vocabulary.encode(each) for each in sentences])
        is_masked = self.description.architecture.head_start.t5 is not None
        return self._tokenizer.encode(sentences, pad_id=-1 if is_masked else None) + 1

    def check_sentences(self, sentences: Sequence[str]) -> list[str]:
        if self.has_text_encoder:
            return self._tokenizer.notes(sentences)
        words = self.description.words
        unknown = []
        for sentence in sentences:
            own = self._vocabulary.unknown(sentence)
            unknown += own
            if len(own) == len(words_of(sentence)):
                fix = (
                    f"It knows words such as {', '.join(words[:12])}."
                    if words
                    else "Pretrain it on clips with subtitles."
                )
                raise InputError(f"The model knows no word of {sentence[:80]!r}.", fix)
        some = ", ".join(map(repr, list(dict.fromkeys(unknown))[:8]))
        return [f"The model does not know {some}, and goes by the other words."] if unknown else []

    def encoder(self, execution: Execution, data: Any, network: Any = None) -> "MediaEncoder":
        if network is None:
            self._check_whole()
        self.require_extra()
        from meshwright.models.vatt.encoding import VattEncoder

        return VattEncoder(self, execution, data, network)

    def graphs(self, network: Vatt, execution: Execution) -> dict[str, Graph]:
        self._check_whole()
        return tower_graphs(network, self.description.clip, ONLY_TOWER.get(self.description.task), execution)

    def input_recipe(self) -> dict[str, Any]:
        clip = self.description.clip
        recipe = clip_recipe(clip, self.clip_towers)
        if self.has_text_encoder:
            padding = {"pad_id": -1} if self.description.architecture.head_start.t5 else {}
            recipe["text"] = self._tokenizer.recipe() | padding | {"add_to_each_id": 1}
        elif self.reads_text:
            words = self.description.words
            recipe["text"] = {"lower_case": True, "length": clip.words, "pad_id": 0, "words_from_1": words}
        return recipe


def _filter_bank(length: int, width: int) -> np.ndarray:
    """Windowed sines and cosines, mel-spaced. From random filters, a model takes long to start hearing pitch."""
    pair, phase = np.divmod(np.arange(width), 2)
    cycles = 0.0875 * ((1 + 0.5 / 0.0875) ** ((pair + 1) / (pair[-1] + 2)) - 1)  # A sample, up to a half.
    window = np.hanning(length + 2)[1:-1, None]
    waves = np.cos(2 * np.pi * np.outer(np.arange(length), cycles) + phase * np.pi / 2) * window
    return (waves * (1 + 16 * cycles) * 8 / length**0.5).astype(np.float32)
