"""A stage's denoising loss, with what it costs in arithmetic and memory."""

from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

from meshwright.config.diffusion import DiffusionConfig
from meshwright.config.load import revised
from meshwright.errors import require_extra
from meshwright.models.imagen.denoising import blank_batch, denoising_errors
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.unet import UNet
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.bucket_run import open_run
from meshwright.store.run_folder import RunFolder, stage_folder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task

DEFAULT_BATCH_SIZE = 32


class Denoising(Task):
    family = ImagenModel
    config: DiffusionConfig
    model: ImagenModel
    memory_advice = "Choose a smaller model.architecture, use a lighter optimiser (optimizer.name=adafactor)"

    def __init__(self, model: ImagenModel, config: DiffusionConfig, num_words: int) -> None:
        self.model = model
        self.config = config
        self.title = f"{model.name}, stage {config.stage}"
        self.num_words = num_words
        self.blueprint: UNet = model.blueprint()
        self.trained = named(self.blueprint)
        self.image_size = self.blueprint.config.trained_size
        self._costs = list(self.blueprint.costs(self.image_size, num_words))
        forward = sum(multiply_adds for multiply_adds, _, _ in self._costs)
        self.tokens_per_example = max(1, forward // self.num_parameters)
        self.flops_per_example = 6.0 * forward

    @classmethod
    def abstract(cls, config: DiffusionConfig, loader: ModelLoader) -> Self:
        config = revised(config, {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
        return cls(loader.starting_model(ImagenModel, config), config, config.data.max_tokens)

    @classmethod
    def prepare(cls, config: DiffusionConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        require_extra(*cls.family.extra)
        from meshwright.tasks.denoise.setup import prepare

        return prepare(config, loader)

    @classmethod
    def find_run(cls, config: DiffusionConfig, out: str | Path | None) -> RunFolder:
        """A cascade's folder is the run of its first stage, and holds those of the others."""
        cascade = super().find_run(config, out)
        return open_run(stage_folder(cascade.location, config.stage)) if config.stage > 1 else cascade

    def blank(self, num_examples: int) -> HostBatch:
        return blank_batch(self.blueprint, num_examples, self.num_words)

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        errors, log_snr = denoising_errors(fill(self.blueprint, weights), batch, execution)
        if self.config.min_snr_gamma and key is not None:  # Hang et al. 2023.
            snr = jnp.exp(log_snr)
            errors *= jnp.minimum(snr, self.config.min_snr_gamma) / (
                snr + float(self.blueprint.config.prediction == "v")
            )
        return {"loss": (errors * batch["mask"]).sum() * scale}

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
