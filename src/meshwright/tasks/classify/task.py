"""A classifier's loss, with what it costs in arithmetic and memory."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.config.classify import ClassifyConfig
from meshwright.config.load import revised
from meshwright.errors import require_extra
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.coatnet.model import CoAtNet, normalised
from meshwright.models.loader import ModelLoader
from meshwright.nn.losses import classification_scores
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task

DEFAULT_BATCH_SIZE = 32


class Classification(Task):
    """An example has two labels, of which the first has `shares` of it. `draws` decide which branches it skips."""

    family = CoAtNetModel
    config: ClassifyConfig
    model: CoAtNetModel
    scores = ("top1", "top5")
    memory_advice = "Choose a smaller model, lower data.image_size"

    def __init__(self, model: CoAtNetModel, config: ClassifyConfig) -> None:
        self.model = model
        self.config = config
        self.title = model.name
        self.blueprint: CoAtNet = model.blueprint()
        self.preprocessing = model.description.preprocessing
        self.buffers = model.description.untrained(config.model)
        self.trained = {name: spec for name, spec in named(self.blueprint).items() if name not in self.buffers}
        self.whole_batch = not (config.model.freeze_backbone or config.model.freeze_norms)
        self.image_size = self.blueprint.image_size
        self.tokens_per_example = max(1, self.blueprint.multiply_adds // self.num_parameters)
        self.flops_per_example = (2.0 if config.model.freeze_backbone else 6.0) * self.blueprint.multiply_adds

    @classmethod
    def abstract(cls, config: ClassifyConfig, loader: ModelLoader) -> Self:
        model = loader.starting_model(CoAtNetModel, config)
        num_classes = config.model.num_classes or len(config.data.class_names or ()) or model.description.num_classes
        config = revised(config, {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
        return cls(model.changed(num_classes=num_classes, class_names=None), config)

    @classmethod
    def prepare(cls, config: ClassifyConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        require_extra(*cls.family.extra)
        from meshwright.tasks.classify.setup import prepare

        return prepare(config, loader)

    def blank(self, num_examples: int) -> HostBatch:
        side = self.blueprint.image_size
        return {
            "pixels": np.zeros((num_examples, side, side, 3), np.uint8),
            "labels": np.zeros((num_examples, 2), np.int32),
            "shares": np.zeros(num_examples, np.float32),
            "draws": np.zeros((num_examples, len(self.blueprint.blocks), 2), np.float32),
            "mask": np.zeros(num_examples, np.float32),
        }

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        model = fill(self.blueprint, weights)
        pixels = normalised(batch["pixels"], self.preprocessing)
        shares = batch["mask"] * scale
        if key is None:
            logits, _ = model(pixels, execution)
            scores = classification_scores(logits, batch["labels"][:, 0])
            return {name: (each * shares).sum() for name, each in scores.items()}

        kept = None
        if deepest_rate := self.config.model.stochastic_depth:
            rates = np.linspace(0, deepest_rate, len(model.blocks), dtype=np.float32)[None, :, None]
            kept = (batch["draws"] >= rates).astype(jnp.float32) / (1 - rates)
        logits, statistics = model(pixels, execution, batch["mask"] if self.whole_batch else None, kept)
        return {
            "loss": (self._losses(logits, batch) * shares).sum(),
            **{name: each * shares.sum() for name, each in statistics.items()},
        }

    def _losses(self, logits: Float[Array, "batch classes"], batch: Arrays) -> Float[Array, " batch"]:
        config = self.config
        num_classes = logits.shape[1]
        shares = batch["shares"][:, None]
        first, second = (jax.nn.one_hot(batch["labels"][:, each], num_classes) for each in range(2))
        targets = shares * first + (1 - shares) * second
        if config.loss == "bce" and config.bce_threshold is not None:
            targets = (targets > config.bce_threshold).astype(jnp.float32)
        targets = (1 - config.label_smoothing) * targets + config.label_smoothing / num_classes
        if config.loss == "bce":
            return (jax.nn.softplus(logits) - targets * logits).mean(1)
        return -(targets * jax.nn.log_softmax(logits)).sum(1)

    def summed_values(self, remat: Remat) -> int:
        passes = 3 if remat == "full" else 2
        shapes = [block.shape for block in self.blueprint.blocks]
        return passes * sum(each.side**2 * each.outputs * (1 + each.is_attention) for each in shapes)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """What every block keeps, and the largest one's backward pass."""
        model = self.blueprint
        stem = (model.image_size // 2) ** 2 * model.config.stem[0]
        kept = stem * (remat == "none")
        largest = stem
        for block in model.blocks:
            shape = block.shape
            _, values, inner = block.costs()
            inputs = (shape.side * shape.stride) ** 2 * shape.inputs
            whole = values - inner + inner // mesh.model
            kept += {"none": whole, "mlp": values - inner if shape.is_attention else inputs, "full": inputs}[remat]
            largest = max(largest, whole)
        values = 2 * largest if self.config.model.freeze_backbone else kept + 4 * largest
        return num_examples * values * jnp.dtype(dtype).itemsize
