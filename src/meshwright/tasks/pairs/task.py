"""The contrastive loss between images or clips and their texts."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.load import revised
from meshwright.config.pairs import PairsConfig
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import network_inputs
from meshwright.models.vit.family import DualEncoderModel
from meshwright.nn import encoder_costs
from meshwright.nn.losses import pair_losses
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task, not_yet_done

DEFAULT_BATCH_SIZE = 32


class PairMatching(Task):
    """Examples that share a number in `items` have the same image or clip, and in `texts` the same text."""

    family = DualEncoderModel
    config: PairsConfig
    model: DualEncoderModel
    whole_batch = True
    gradient_cache = True

    def __init__(self, model: DualEncoderModel, config: PairsConfig) -> None:
        self.model = model
        self.config = config
        self.title = model.name
        self.memory_advice = not_yet_done(
            {
                "choose a smaller model": True,
                "add --lora RANK": not (config.lora.rank or config.model.freeze_backbone),
                "set model.freeze_text=true": not config.model.freeze_text,
            }
        )
        self.blueprint, self.buffers = model.description.for_training(config)
        self.trained = {name: spec for name, spec in named(self.blueprint).items() if name not in self.buffers}
        self.image_size = self.blueprint.image_size
        trains = not config.model.freeze_backbone
        self._passes = self.blueprint.passes(trains, trains and not config.model.freeze_text)
        self.tokens_per_example = max(1, self.blueprint.multiply_adds // self.num_parameters)
        when_trained = 2 if config.lora.rank else 3
        self.flops_per_example = sum(
            2.0 * each.multiply_adds * (when_trained if each.trained else 1) for each in self._passes
        )

    @classmethod
    def abstract(cls, config: PairsConfig, loader: ModelLoader) -> Self:
        model = loader.starting_model(DualEncoderModel, config)
        return cls(
            model, revised(model.with_lora_chosen(config), {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
        )

    @classmethod
    def prepare(cls, config: PairsConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        model = loader.starting_model(DualEncoderModel, config)
        model.require_extra()
        from meshwright.tasks.pairs.setup import prepare

        return prepare(model, config)

    def blank(self, num_examples: int) -> HostBatch:
        config = self.model.architecture
        assert config.text is not None
        batch = self.model.blank_inputs(num_examples)
        if config.video:
            batch["pixels"] = np.zeros((num_examples, config.video.frames, *batch["pixels"].shape[1:]), np.uint8)
        return batch | {
            "tokens": np.zeros((num_examples, config.text.length), np.int32),
            "items": np.zeros(num_examples, np.int32),
            "texts": np.zeros(num_examples, np.int32),
            "mask": np.zeros(num_examples, np.float32),
        }

    def encode(self, weights: Arrays, batch: Arrays, training: bool, execution: Execution) -> Arrays:
        model = fill(self.blueprint, weights)
        outputs = model.outputs(network_inputs(batch, self.model.preprocessing), execution)
        outputs["text"] = model.embed_text(batch["tokens"], execution)
        return outputs | {name: batch[name] for name in ("items", "texts", "mask")}

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        logits = fill(self.blueprint, weights).match(batch, batch["text"], execution)
        same_item, same_text = (batch[name][:, None] == batch[name][None] for name in ("items", "texts"))
        losses = pair_losses(logits, same_item | same_text, batch["mask"] > 0, self.model.architecture.is_siglip)
        return {"loss": losses.sum() * scale}

    def summed_values(self, remat: Remat) -> int:
        return encoder_costs.summed_values(self._passes, remat)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        encoders = encoder_costs.activation_bytes(self._passes, mesh.model, remat, jnp.dtype(dtype).itemsize)
        return num_examples * (encoders + 9 * self.blank(1)["pixels"].size)
