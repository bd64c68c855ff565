"""A classifier's loss, with what it costs in arithmetic and memory."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from meshwright.config import ClassifyConfig
from meshwright.config.classify import ClassifierModel, Preprocessing
from meshwright.models.coatnet.model import CoAtNet
from meshwright.nn.batch_norm import is_statistic
from meshwright.nn.weights import Arrays, Weight, fill, named
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.training.setup import PlainObjective
from meshwright.training.task import HostBatch


def divide(weights: Mapping[str, Weight], model: ClassifierModel) -> tuple[dict[str, Weight], dict[str, Weight]]:
    """Those that are trained, and those that are only saved."""

    def is_trained(name: str) -> bool:
        if model.freeze_backbone:
            return name.startswith("head.")
        return not is_statistic(name) and not (model.freeze_norms and f"{name.rpartition('.')[0]}.variance" in weights)

    trained = {name: spec for name, spec in weights.items() if is_trained(name)}
    return trained, {name: spec for name, spec in weights.items() if name not in trained}


def normalised(pixels: UInt8[Array, "batch side side 3"], preprocessing: Preprocessing) -> jax.Array:
    mean, std = (np.array(each, np.float32)[None, None, None] for each in (preprocessing.mean, preprocessing.std))
    return (pixels.astype(jnp.float32) / 255 - mean) / std


def judged(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Arrays:
    """Each example's cross-entropy, and whether it is right. Of equal logits the first wins, and NaN never does."""
    own, classes = jnp.take_along_axis(logits, labels[:, None], 1), jnp.arange(logits.shape[1])[None]
    rank = jnp.where(classes < labels[:, None], ~(logits < own), ~(logits <= own)).sum(1)
    scores = {f"top{count}": (rank < count).astype(jnp.float32) for count in (1, 5)}
    return {"loss": jax.nn.logsumexp(logits, 1) - own[:, 0], **scores}


class Classification(PlainObjective):
    """An example has two labels, of which the first has `shares` of it. `draws` decide which branches it skips."""

    scores = ("top1", "top5")
    lighter = "Choose a smaller model, lower data.image_size"

    def __init__(self, blueprint: CoAtNet, preprocessing: Preprocessing, config: ClassifyConfig) -> None:
        self.blueprint, self._preprocessing, self._config = blueprint, preprocessing, config
        self.image_size = blueprint.image_size
        self.trained: Mapping[str, Weight]
        weights, model = named(blueprint), config.model
        self.trained, self.buffers = divide(weights, model)
        self.num_parameters = sum(spec.size for name, spec in weights.items() if not is_statistic(name))
        self.whole_batch = not (model.freeze_backbone or model.freeze_norms)
        self.tokens_per_example = max(1, blueprint.multiply_adds // self.num_parameters)
        self.flops_per_example = (2.0 if model.freeze_backbone else 6.0) * blueprint.multiply_adds

    def blank(self, num_examples: int) -> HostBatch:
        side = self.blueprint.image_size
        return {
            "pixels": np.zeros((num_examples, side, side, 3), np.uint8),
            "labels": np.zeros((num_examples, 2), np.int32),
            "shares": np.zeros(num_examples, np.float32),
            "draws": np.zeros((num_examples, len(self.blueprint.blocks), 2), np.float32),
            "weights": np.zeros(num_examples, np.float32),
        }

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        model, pixels = fill(self.blueprint, weights), normalised(batch["pixels"], self._preprocessing)
        counted = batch["weights"] * scale
        if key is None:
            figures = judged(model(pixels, execution)[0], batch["labels"][:, 0])
            return {name: (each * counted).sum() for name, each in figures.items()}
        kept = None
        if self._config.model.stochastic_depth:
            odds = np.linspace(0, self._config.model.stochastic_depth, len(model.blocks), dtype=np.float32)[
                None, :, None
            ]
            kept = (batch["draws"] >= odds).astype(jnp.float32) / (1 - odds)
        logits, measured = model(pixels, execution, batch["weights"] if self.whole_batch else None, kept)
        return {
            "loss": (self._losses(logits, batch) * counted).sum(),
            **{name: each * counted.sum() for name, each in measured.items()},
        }

    def _losses(self, logits: Float[Array, "batch classes"], batch: Arrays) -> Float[Array, " batch"]:
        config, num_classes, shares = self._config, logits.shape[1], batch["shares"][:, None]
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
        kept, largest = stem * (remat == "none"), stem
        for block in model.blocks:
            (_, whole, inner), shape = block.costs(), block.shape
            given, whole = (shape.side * shape.stride) ** 2 * shape.inputs, whole - inner + inner // mesh.model
            lighter = whole - inner // mesh.model if shape.is_attention else given
            kept, largest = kept + {"none": whole, "mlp": lighter, "full": given}[remat], max(largest, whole)
        values = 2 * largest if self._config.model.freeze_backbone else kept + 4 * largest
        return num_examples * values * jnp.dtype(dtype).itemsize
