"""A stage's denoising loss, with what it costs in arithmetic and memory."""

from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

from meshwright.config.diffusion import DiffusionConfig
from meshwright.config.load import flattened, revised
from meshwright.errors import require_extra
from meshwright.kernels.attention.across import choose_unet_kernel
from meshwright.models.imagen.denoising import blank_batch, denoising_errors, min_snr_weights
from meshwright.models.imagen.family import UNET_LAYERS, ImagenModel
from meshwright.models.imagen.text import encoder_dtype
from meshwright.models.loader import ModelLoader
from meshwright.nn.adapters import adapter_targets
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.store.bucket_run import open_run
from meshwright.store.run_folder import RunFolder, stage_folder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task, not_yet_done

DEFAULT_BATCH_SIZE = 32
_CLASS_LR_SCALE = 10.0  # A table of classes starts at zero, and each row sees only its own class's images.


def with_lora_chosen(model: ImagenModel, config: DiffusionConfig) -> DiffusionConfig:
    lora = config.lora
    if not lora.rank:
        return config
    targets = adapter_targets(model.blueprint(), lora.targets, UNET_LAYERS)
    return revised(config, {"lora.targets": targets, "lora.alpha": lora.alpha or lora.rank})


class Denoising(Task):
    family = ImagenModel
    config: DiffusionConfig
    model: ImagenModel

    def __init__(self, model: ImagenModel, config: DiffusionConfig, num_words: int) -> None:
        self.model = model
        self.config = config
        self.title = f"{model.name}, stage {config.stage}"
        self.memory_advice = not_yet_done(
            {
                "choose a smaller model": True,
                "add --lora RANK": config.model.path and not config.lora.rank,
                "use a lighter optimiser (optimizer.name=adafactor)": (
                    not config.lora.rank and config.optimizer.name != "adafactor"
                ),
            }
        )
        self.num_words = num_words
        self.blueprint, self.frozen = model.description.for_training(config)
        self.trained = {name: spec for name, spec in named(self.blueprint).items() if name not in self.frozen}
        self.trained = self.with_lr_scale("classes", _CLASS_LR_SCALE)
        self.image_size = self.blueprint.config.trained_size
        self._costs = list(self.blueprint.costs(self.image_size, num_words))
        forward = sum(multiply_adds for multiply_adds, _, _ in self._costs)
        self.tokens_per_example = max(1, forward // self.num_parameters)
        passes = 2 if config.lora.rank else 3  # Frozen weights need no gradient of their own.
        self.flops_per_example = 2.0 * passes * forward

    @classmethod
    def abstract(cls, config: DiffusionConfig, loader: ModelLoader) -> Self:
        model = loader.starting_model(ImagenModel, config)
        config = revised(with_lora_chosen(model, config), {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
        return cls(model, config, config.data.max_tokens if model.reads_text else 0)

    @classmethod
    def with_implied_settings(cls, config: DiffusionConfig, loader: ModelLoader) -> DiffusionConfig:
        given = flattened(config.model_dump(exclude_unset=True))
        if config.model.path and "stage" not in given:
            config = revised(config, {"stage": loader.open(ImagenModel, config.model.path).description.stage})
        implied = loader.starting_model(ImagenModel, config).implied_settings()
        return revised(config, {key: value for key, value in implied.items() if key not in given})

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
        """Validation gives the plain squared error."""
        errors = denoising_errors(fill(self.blueprint, weights), batch, execution)
        losses = errors.squared
        if key is not None:
            gamma = self.config.min_snr_gamma
            losses = (
                losses * (min_snr_weights(self.blueprint, errors.levels, gamma) if gamma else 1) + errors.of_variance
            )
        return {"loss": (losses * batch["mask"]).sum() * scale}

    def attention_kernel(self, hardware: Hardware, dtype: str) -> AttentionKernel:
        return choose_unet_kernel(self.config.compute.attention, hardware, dtype, self.model.head_dims)

    def encoder_size(self, platform: str) -> tuple[int, int]:
        count = self.model.encoder_parameters
        return count, count * encoder_dtype(count, platform).itemsize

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
