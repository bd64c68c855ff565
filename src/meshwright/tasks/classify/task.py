"""An image classifier's loss."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.config.classify import ClassifyConfig
from meshwright.config.load import revised
from meshwright.errors import InputError, require_extra
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import ImageFamily, network_inputs
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.losses import classification_scores, classifier_losses
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task

DEFAULT_BATCH_SIZE = 32


def starting_classifier(config: ClassifyConfig, loader: ModelLoader) -> ImageFamily:
    model = loader.starting_model(ImageFamily, config)  # type: ignore[type-abstract]
    if model.medium != "image":
        raise InputError(f"{model.name} takes clips, and the recipe classify is for images.", "Leave recipe out.")
    return model


class Classification(Task):
    """An example has two labels, of which the first has `shares` of it. `draws` decide which branches it skips."""

    family = ImageFamily
    config: ClassifyConfig
    model: ImageFamily
    scores = ("top1", "top5")
    memory_advice = "Choose a smaller model, lower data.image_size"

    def __init__(self, model: ImageFamily, config: ClassifyConfig, class_weights: np.ndarray | None = None) -> None:
        self.model = model
        self.config = config
        self.title = model.name
        self.preprocessing = model.preprocessing
        self._class_weights = class_weights
        self.blueprint: Any
        self.blueprint, self.buffers = model.description.for_training(config)
        self.trained = {name: spec for name, spec in named(self.blueprint).items() if name not in self.buffers}
        self.trained = self.with_lr_scale("head.", config.model.head_lr_scale)
        is_fixed = config.model.freeze_backbone or config.model.freeze_norms or config.lora.rank
        self.whole_batch = any(map(is_statistic, self.buffers)) and not is_fixed
        self.image_size = self.blueprint.image_size
        self.tokens_per_example = max(1, self.blueprint.multiply_adds // self.num_parameters)
        passes = 1 if config.model.freeze_backbone else 2 if config.lora.rank else 3
        self.flops_per_example = 2.0 * passes * self.blueprint.multiply_adds

    @classmethod
    def abstract(cls, config: ClassifyConfig, loader: ModelLoader) -> Self:
        model = starting_classifier(config, loader)
        count = config.model.num_classes or len(config.data.class_names or ()) or model.description.num_classes or 1000
        config = revised(model.with_lora_chosen(config), {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
        return cls(model.with_classes(list(map(str, range(count))), None, bool(config.data.multi_label)), config)

    @classmethod
    def prepare(cls, config: ClassifyConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        require_extra(*cls.family.extra)
        from meshwright.tasks.classify.setup import prepare

        return prepare(config, loader)

    def blank(self, num_examples: int) -> HostBatch:
        labels: np.ndarray = np.zeros((num_examples, 2), np.int32)
        if self.model.multi_label:
            labels = np.zeros((num_examples, 2, self.model.description.num_classes), bool)
        return self.model.blank_inputs(num_examples) | {
            "labels": labels,
            "shares": np.zeros(num_examples, np.float32),
            "draws": np.zeros((num_examples, self.blueprint.num_blocks, 2), np.float32),
            "mask": np.zeros(num_examples, np.float32),
        }

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        model = fill(self.blueprint, weights)
        inputs = network_inputs(batch, self.preprocessing)
        shares = batch["mask"] * scale
        if key is None:
            logits, _ = model.classify(inputs, execution)
            scores = classification_scores(logits, batch["labels"][:, 0])
            return {name: (each * shares).sum() for name, each in scores.items()}

        kept = None
        if deepest_rate := self.config.model.stochastic_depth:
            rates = np.linspace(0, deepest_rate, model.num_blocks, dtype=np.float32)[None, :, None]
            kept = (batch["draws"] >= rates).astype(jnp.float32) / (1 - rates)
        logits, statistics = model.classify(inputs, execution, batch["mask"] if self.whole_batch else None, kept)
        return {
            "loss": (self._losses(logits, batch) * shares).sum(),
            **{name: each * shares.sum() for name, each in statistics.items()},
        }

    def _losses(self, logits: Float[Array, "batch classes"], batch: Arrays) -> Float[Array, " batch"]:
        config = self.config
        labels = batch["labels"]
        both = labels.astype(jnp.float32) if self.model.multi_label else jax.nn.one_hot(labels, logits.shape[1])
        shares = batch["shares"][:, None]
        targets = shares * both[:, 0] + (1 - shares) * both[:, 1]
        if config.loss == "bce" and config.bce_threshold is not None:
            targets = (targets > config.bce_threshold).astype(jnp.float32)
        return classifier_losses(logits, targets, config.loss == "bce", config.label_smoothing, self._class_weights)

    def summed_values(self, remat: Remat) -> int:
        return self.blueprint.summed_values(remat)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        trains_backbone = not self.config.model.freeze_backbone
        return num_examples * self.blueprint.activation_bytes(
            mesh.model, remat, jnp.dtype(dtype).itemsize, trains_backbone
        )
