"""VATT's two losses, with what they cost in arithmetic and memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.contrastive import ContrastiveConfig
from meshwright.config.load import flattened, revised
from meshwright.errors import InputError, require_extra
from meshwright.models.loader import ModelLoader
from meshwright.models.vatt.family import VattModel
from meshwright.models.vatt.model import MODALITIES, Modality, Vatt, pixels_of, shape_of, token_grid
from meshwright.models.vatt.pretrained_towers import InflatedTower
from meshwright.nn import encoder_costs
from meshwright.nn.encoder import Dropout
from meshwright.nn.encoder_costs import EncoderPass
from meshwright.nn.losses import classification_scores, classifier_losses, nce
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task

DEFAULT_BATCH_SIZE = 32


class ClipTask(Task):
    """Every random choice comes in the batch: `kept_*` are DropToken's, and `seeds` are dropout's."""

    family = VattModel
    config: ContrastiveConfig
    model: VattModel
    memory_advice = "Choose a smaller model, lower data.frames or data.image_size, raise model.drop_tokens"

    def __init__(self, model: VattModel, config: ContrastiveConfig, class_weights: np.ndarray | None) -> None:
        blueprint: Vatt = model.blueprint()
        self.model = model
        self.config = config
        self.title = model.name
        self.blueprint = blueprint
        self.buffers = model.description.untrained(config.model)
        self.trained = {name: spec for name, spec in named(blueprint).items() if name not in self.buffers}
        # Of a tower with a head start, the weights of the moments are new, and learn at the full rate.
        slowed = "towers.video.image." if model.description.architecture.head_start.video else "towers.video."
        self.trained = self.with_lr_scale(slowed, config.model.video_lr_scale)
        self.image_size = blueprint.clip.image_size
        self._class_weights = class_weights

        self.tokens: dict[Modality, int] = {
            modality: math.prod(token_grid(modality, blueprint.config, blueprint.clip))
            for modality in MODALITIES
            if modality in blueprint.towers
        }
        share = 1 - (config.model.drop_tokens or 0)
        self.kept: dict[Modality, int] = {
            each: max(1, round(share * count)) for each, count in self.tokens.items() if each != "text" and share < 1
        }
        self._passes = []
        forward = 0
        self.flops_per_example = 0.0
        for modality, num_tokens in self.tokens.items():
            shape = shape_of(modality, blueprint.config)
            tower = blueprint.towers[modality]
            moments = tower.times.shape[0] if isinstance(tower, InflatedTower) else 1
            length = self.kept.get(modality, num_tokens) // moments + 1
            count = config.data.narrations if modality == "text" else moments
            is_trained = any(name.startswith(f"towers.{modality}.") for name in self.trained)
            self._passes.append(EncoderPass(shape, length, count, first_only=True, trained=is_trained))
            own = self._passes[-1].multiply_adds + count * length * tower.tokenising_size
            forward += own
            self.flops_per_example += (6.0 if is_trained else 2.0) * own
        self.tokens_per_example = max(1, forward // self.num_parameters)

    @staticmethod
    def for_model(model: VattModel, config: ContrastiveConfig, class_weights: np.ndarray | None = None) -> "ClipTask":
        """Pretraining or classifying, as the model is described."""
        description = model.description
        pretraining = description.task == "pretrain"
        if pretraining and config.model.freeze_backbone:
            raise InputError(
                "model.freeze_backbone is for classifying, and this run would pretrain.",
                "Give it clips with labels, and task=action or task=sound.",
            )
        if pretraining and config.class_weights:
            raise InputError("class_weights is for classifying, and this run would pretrain.", "Leave it out.")
        choices = {"task": description.task, **flattened(description.clip.model_dump(), "data.")}
        if config.model.drop_tokens is None:
            choices["model.drop_tokens"] = 0.5 if pretraining else 0.0
        return (Contrast if pretraining else ClipClassification)(model, revised(config, choices), class_weights)

    @classmethod
    def abstract(cls, config: ContrastiveConfig, loader: ModelLoader) -> "ClipTask":
        model = loader.starting_model(VattModel, config)
        num_classes = config.model.num_classes or model.description.num_classes or 1000
        model = model.changed(task=config.task or model.description.task, num_classes=num_classes)
        return cls.for_model(model, revised(config, {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE}))

    @classmethod
    def prepare(cls, config: ContrastiveConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        require_extra(*cls.family.extra)
        from meshwright.tasks.contrastive.setup import prepare

        return prepare(config, loader, run)

    def blank(self, num_examples: int) -> HostBatch:
        clip = self.blueprint.clip
        shapes = {
            "video": ((clip.frames, clip.image_size, clip.image_size, 3), "uint8"),
            "audio": ((clip.samples,), "float32"),
            "text": ((self.config.data.narrations, clip.words), "int32"),
        }
        fields: dict[str, tuple[tuple[int, ...], str]] = {
            **{each: shapes[each] for each in self.tokens},
            **{f"kept_{each}": ((count,), "int32") for each, count in self.kept.items()},
            **dict.fromkeys(("mask", "has_audio", "unreadable"), ((), "float32")),
            "labels": ((self.model.description.num_classes,), "bool") if self.model.multi_label else ((), "int32"),
            "colours": ((4,), "float32"),
            "seeds": ((2,), "uint32"),
        }
        return {name: np.zeros((num_examples, *shape), dtype) for name, (shape, dtype) in fields.items()}

    def _features(self, model: Vatt, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        """`[batch, count, width]` from each tower."""
        augment = self.config.augment
        jittered = training and any((augment.brightness, augment.saturation, augment.hue, augment.contrast))
        rate = self.config.model.dropout if training else 0.0
        features: Arrays = {}
        for modality in self.tokens:
            x = batch[modality]
            keys = jax.random.wrap_key_data(batch["seeds"], impl="threefry2x32") if rate else None
            if modality == "video":
                x = pixels_of(x, batch["colours"] if jittered else None)
            if modality == "text":  # Each narration is a sequence of its own.
                if keys is not None:
                    keys = jax.vmap(functools.partial(jax.random.split, num=x.shape[1]))(keys).ravel()
                x = x.reshape(-1, x.shape[2])
            kept = batch.get(f"kept_{modality}") if training else None
            encoded = model.encode(modality, x, execution, kept, Dropout(keys, rate))
            encoded = encoded.reshape(len(batch["mask"]), -1, encoded.shape[2])
            features[modality] = execution.constrain(encoded, "batch", "seq", "features")
        return features

    def summed_values(self, remat: Remat) -> int:
        return encoder_costs.summed_values(self._passes, remat)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """The towers', and the clip in float32."""
        towers = encoder_costs.activation_bytes(self._passes, mesh.model, remat, jnp.dtype(dtype).itemsize)
        given = sum(math.prod(each.shape[1:]) for each in self.blank(0).values())
        return num_examples * (towers + 9 * given)


class Contrast(ClipTask):
    whole_batch = True
    gradient_cache = True
    scores = ("audio_loss", "text_loss")

    def encode(self, weights: Arrays, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        features = self._features(fill(self.blueprint, weights), batch, training, execution)
        flags = {name: batch[name] for name in ("mask", "has_audio", "unreadable")}
        return features | flags | {"has_text": batch["text"][:, :, 0] > 0}

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        spaces = fill(self.blueprint, weights).spaces
        config = self.config
        assert spaces is not None
        wide, narrow, measured = spaces.video(batch["video"], None if key is None else batch["mask"], execution)
        with_text = None if key is None else jnp.where(batch["has_text"], batch["mask"][:, None], 0)
        sentences, of_sentences = spaces.sentences(batch["text"], with_text, execution)
        audio, text = (
            nce(videos[:, 0], others, batch["mask"] > 0, has, config.temperature, config.loss == "symmetric_nce")
            for videos, others, has in (
                (wide, spaces.audio(batch["audio"], execution), batch["has_audio"][:, None] > 0),
                (narrow, sentences, batch["has_text"]),
            )
        )
        loss = (audio + config.text_weight * text) / (1 + config.text_weight)
        means = {"loss": loss, "audio_loss": audio, "text_loss": text, **measured, **of_sentences}
        share = self.count(batch) * scale
        return {name: each * share for name, each in means.items()} | {"unreadable_clips": batch["unreadable"].sum()}


class ClipClassification(ClipTask):
    scores = ("top1", "top5")

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        model = fill(self.blueprint, weights)
        assert model.head is not None
        (features,) = self._features(model, batch, key is not None, execution).values()
        logits = model.head(features, execution)[:, 0]
        labels = batch["labels"]
        figures = classification_scores(logits, labels)
        if key is not None:
            several = self.model.multi_label
            targets = labels.astype(jnp.float32) if several else jax.nn.one_hot(labels, logits.shape[1])
            smoothing = self.config.label_smoothing
            figures = {"loss": classifier_losses(logits, targets, several, smoothing, self._class_weights)}
        sums = {name: (each * batch["mask"] * scale).sum() for name, each in figures.items()}
        return sums | {"unreadable_clips": batch["unreadable"].sum()}
