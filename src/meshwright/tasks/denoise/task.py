"""A stage's denoising loss, with what it costs in arithmetic and memory."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config import DiffusionConfig
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.unet import Text, UNet
from meshwright.nn.weights import Arrays, Weight, fill, named
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.training.setup import PlainObjective
from meshwright.training.task import HostBatch


def text_of(vectors: jax.Array, words: jax.Array) -> Text:
    return Text(vectors, jnp.arange(vectors.shape[1])[None] < words[:, None])


def keys_of(batch: Arrays) -> jax.Array:
    return jax.random.wrap_key_data(batch["seeds"], impl="threefry2x32")


class Denoising(PlainObjective):
    """Every random choice comes in the batch: the `times` of the picture and of its small copy, and noise's `seeds`."""

    lighter = "Choose a smaller model.architecture, use a lighter optimiser (optimizer.name=adafactor)"

    def __init__(self, blueprint: UNet, config: DiffusionConfig, num_words: int) -> None:
        self.blueprint, self._gamma, self.num_words = blueprint, config.min_snr_gamma, num_words
        self.image_size = blueprint.config.trained_size
        self.trained: Mapping[str, Weight] = named(blueprint)
        self.num_parameters = sum(spec.size for spec in self.trained.values())
        self._costs = list(blueprint.costs(blueprint.config.trained_size, num_words))
        forward = sum(each[0] for each in self._costs)
        self.tokens_per_example, self.flops_per_example = max(1, forward // self.num_parameters), 6.0 * forward

    def blank(self, num_examples: int) -> HostBatch:
        shape = self.blueprint.config
        sides = {"pixels": shape.trained_size} | (
            {"small": shape.trained_size // shape.factor} if shape.small_size else {}
        )
        return {
            **{name: np.zeros((num_examples, side, side, 3), np.uint8) for name, side in sides.items()},
            "text": np.zeros((num_examples, self.num_words, self.blueprint.text_in.weight.shape[0]), np.float16),
            "words": np.ones(num_examples, np.int32),
            "times": np.zeros((num_examples, 2), np.float32),
            "seeds": np.zeros((num_examples, 2), np.uint32),
            "weights": np.zeros(num_examples, np.float32),
        }

    def errors(self, weights: Arrays, batch: Arrays, execution: Execution) -> tuple[jax.Array, jax.Array]:
        """Each picture's mean squared error, and its level of noise."""
        model, shape, keys = fill(self.blueprint, weights), self.blueprint.config, keys_of(batch)
        pictures, levels = (
            diffusion.from_bytes(batch["pixels"]),
            diffusion.log_snr(shape.schedule, batch["times"][:, 0]),
        )
        noise, small = diffusion.noise_for(keys, 1, pictures.shape), None
        if shape.small_size:
            small = diffusion.small_input(batch["small"], batch["times"][:, 1], keys, shape.trained_size)
        text = text_of(batch["text"], batch["words"])
        output = model(diffusion.noised(pictures, noise, levels), levels, text, small, execution)
        return jnp.square(output - diffusion.target(shape.prediction, pictures, noise, levels)).mean((1, 2, 3)), levels

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        errors, levels = self.errors(weights, batch, execution)
        if self._gamma and key is not None:  # Hang et al. 2023.
            ratio = jnp.exp(levels)
            errors *= jnp.minimum(ratio, self._gamma) / (ratio + float(self.blueprint.config.prediction == "v"))
        return {"loss": (errors * batch["weights"]).sum() * scale}

    def summed_values(self, remat: Remat) -> int:
        return (3 if remat == "full" else 2) * sum(given for _, given, _ in self._costs)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """A layer keeps its input, or without remat about six times that. One layer's work comes on top."""
        size = jnp.dtype(dtype).itemsize
        kept = sum(
            given * (6 if remat == "none" or (remat == "mlp" and scores) else 1) for _, given, scores in self._costs
        )
        work = max(10 * size * given + 12 * scores // mesh.model for _, given, scores in self._costs)
        return num_examples * (size * kept + work)
