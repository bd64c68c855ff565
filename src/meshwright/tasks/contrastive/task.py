"""VATT's two losses, with what they cost in arithmetic and memory."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config import ContrastiveConfig
from meshwright.kernels.attention.bidirectional import KEPT_SCORES
from meshwright.models.vatt.backbone import Dropout, multiply_adds
from meshwright.models.vatt.family import untrained
from meshwright.models.vatt.model import MODALITIES, Modality, Vatt, shape_of, token_grid
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.colour import jitter
from meshwright.nn.losses import nce
from meshwright.nn.weights import Arrays, Weight, fill, named
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.tasks.classify.task import judged
from meshwright.training.setup import PlainObjective
from meshwright.training.task import HostBatch


def pixels_of(frames: jax.Array, colours: jax.Array | None = None) -> jax.Array:
    """From bytes to the range from -1 to 1."""
    pixels = frames.astype(jnp.float32) / 255
    if colours is not None:
        pixels = jitter(pixels.reshape(*frames.shape[:2], -1, 3), colours).reshape(frames.shape)
    return 2 * pixels - 1


class OnClips(PlainObjective):
    """Every random choice comes in the batch: `kept_*` are DropToken's, and `seeds` are dropout's."""

    lighter = "Choose a smaller model, lower data.frames or data.image_size, raise model.drop_tokens"

    def __init__(self, blueprint: Vatt, config: ContrastiveConfig) -> None:
        self.blueprint, self._config, weights = blueprint, config, named(blueprint)
        self.buffers, self.image_size = untrained(weights, config.model), blueprint.clip.image_size
        self.trained: Mapping[str, Weight] = {name: spec for name, spec in weights.items() if name not in self.buffers}
        self.num_parameters = sum(spec.size for name, spec in weights.items() if not is_statistic(name))
        self.tokens: dict[Modality, int] = {
            each: math.prod(token_grid(each, blueprint.config, blueprint.clip))
            for each in MODALITIES
            if each in blueprint.towers
        }
        share = 1 - (config.model.drop_tokens or 0)
        self.kept: dict[Modality, int] = {
            each: max(1, round(share * count)) for each, count in self.tokens.items() if each != "text" and share < 1
        }
        # Each backbone's shape, the length of its sequences, and how many of them a clip has.
        self._passes = [
            (
                shape_of(each, blueprint.config),
                self.kept.get(each, count) + 1,
                config.data.narrations ** (each == "text"),
            )
            for each, count in self.tokens.items()
        ]
        forward = sum(
            count * (multiply_adds(shape, length) + length * blueprint.towers[modality].tokeniser.weight.size)
            for modality, (shape, length, count) in zip(self.tokens, self._passes, strict=True)
        )
        self.tokens_per_example = max(1, forward // self.num_parameters)
        self.flops_per_example = (2.0 if config.model.freeze_backbone else 6.0) * forward

    def blank(self, num_examples: int) -> HostBatch:
        clip = self.blueprint.clip
        shapes = {
            "video": ((clip.frames, clip.image_size, clip.image_size, 3), "uint8"),
            "audio": ((clip.samples,), "float32"),
            "text": ((self._config.data.narrations, clip.words), "int32"),
        }
        fields: dict[str, tuple[tuple[int, ...], str]] = {
            **{each: shapes[each] for each in self.tokens},
            **{f"kept_{each}": ((count,), "int32") for each, count in self.kept.items()},
            **dict.fromkeys(("weights", "has_audio", "unreadable"), ((), "float32")),
            "labels": ((), "int32"),
            "colours": ((4,), "float32"),
            "seeds": ((2,), "uint32"),
        }
        return {name: np.zeros((num_examples, *shape), dtype) for name, (shape, dtype) in fields.items()}

    def _features(self, model: Vatt, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        """`[batch, count, width]` from each tower."""
        rate, augment, features = self._config.model.dropout * training, self._config.augment, Arrays()
        keys = jax.random.wrap_key_data(batch["seeds"], impl="threefry2x32") if rate else None
        jittered = training and any((augment.brightness, augment.saturation, augment.hue, augment.contrast))
        for modality in self.tokens:
            x, own = batch[modality], keys
            if modality == "video":
                x = pixels_of(x, batch["colours"] if jittered else None)
            if modality == "text":
                own = (
                    None if keys is None else jax.vmap(lambda key, n=x.shape[1]: jax.random.split(key, n))(keys).ravel()
                )
                x = x.reshape(-1, x.shape[2])
            kept = batch.get(f"kept_{modality}") if training else None
            found = model.encode(modality, x, execution, kept, Dropout(own, rate))
            found = found.reshape(len(batch["weights"]), -1, found.shape[2])
            features[modality] = execution.constrain(found, "batch", "seq", "features")
        return features

    def summed_values(self, remat: Remat) -> int:
        passes = 3 if remat == "full" else 2
        return passes * sum(2 * shape.layers * shape.width * length * count for shape, length, count in self._passes)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """What the backward pass keeps of each layer, one layer's work, and the clip in float32."""
        size, kept, largest = jnp.dtype(dtype).itemsize, 0, 0
        for shape, length, count in self._passes:
            scores = 4 * shape.heads * length**2 // mesh.model
            attention = size * length * (4 * shape.width + 4 * shape.width // mesh.model)
            attention += scores * (length**2 <= KEPT_SCORES)
            mlp = size * length * 3 * shape.mlp // mesh.model
            layer = {"none": attention + mlp, "mlp": attention, "full": size * length * shape.width}[remat]
            kept += count * shape.layers * layer * (not self._config.model.freeze_backbone)
            largest = max(largest, count * (attention + mlp + 3 * scores))
        given = sum(math.prod(each.shape[1:]) for each in self.blank(0).values())
        return num_examples * (kept + largest + 9 * given)


class Contrast(OnClips):
    whole_batch = True
    scores = ("audio_loss", "text_loss")

    def encode(self, weights: Arrays, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        features = self._features(fill(self.blueprint, weights), batch, training, execution)
        flags = {name: batch[name] for name in ("weights", "has_audio", "unreadable")}
        return features | flags | {"has_text": batch["text"][:, :, 0] > 0}

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        spaces, config = fill(self.blueprint, weights).spaces, self._config
        assert spaces is not None
        wide, narrow, measured = spaces.video(batch["video"], None if key is None else batch["weights"], execution)
        audio, text = (
            nce(videos[:, 0], others, batch["weights"] > 0, has, config.temperature, config.loss == "symmetric_nce")
            for videos, others, has in (
                (wide, spaces.audio(batch["audio"], execution), batch["has_audio"][:, None] > 0),
                (narrow, spaces.text(batch["text"], execution), batch["has_text"]),
            )
        )
        loss = (audio + config.text_weight * text) / (1 + config.text_weight)
        means = {"loss": loss, "audio_loss": audio, "text_loss": text, **measured}
        share = self.count(batch) * scale
        return {name: each * share for name, each in means.items()} | {"unreadable_clips": batch["unreadable"].sum()}


class ClipClassification(OnClips):
    scores = ("top1", "top5")

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        model = fill(self.blueprint, weights)
        assert model.head is not None
        (features,) = self._features(model, batch, key is not None, execution).values()
        logits, smoothing = model.head(features, execution)[:, 0], self._config.label_smoothing
        figures = judged(logits, batch["labels"])
        if key is not None:
            figures = {"loss": (1 - smoothing) * figures["loss"] - smoothing * jax.nn.log_softmax(logits).mean(1)}
        sums = {name: (each * batch["weights"] * scale).sum() for name, each in figures.items()}
        return sums | {"unreadable_clips": batch["unreadable"].sum()}


def objective_for(blueprint: Vatt, config: ContrastiveConfig) -> Contrast | ClipClassification:
    return (ClipClassification if blueprint.head else Contrast)(blueprint, config)
