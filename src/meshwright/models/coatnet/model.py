"""CoAtNet (Dai et al. 2021): a convolutional stem, stages of MBConv, then stages of attention."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.kernels.convolution import TAPS, NewPlaces, Places, as_places, convolve
from meshwright.kernels.ordering import finish_gradients_first
from meshwright.kernels.tuning import Tuning
from meshwright.models.coatnet.blocks import ACTIVATIONS, Kept, MBConv, Present, Transformer, lean
from meshwright.models.coatnet.config import CoAtNetConfig
from meshwright.nn.batch_norm import BatchNorm
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import Arrays, module, named, static, weight
from meshwright.parallel.sharding import Axis, Execution, Remat


@module
class CoAtNet:
    stem_first: Float[Array, "3 3 3 hidden"]
    stem_norm: BatchNorm
    stem_second: Float[Array, "3 3 hidden width"]
    blocks: list[MBConv | Transformer]
    final_norm: Norm
    hidden: Linear | None
    head: Linear
    config: CoAtNetConfig = static()
    image_size: int = static()

    @classmethod
    def blueprint(cls, config: CoAtNetConfig, image_size: int, num_classes: int) -> Self:
        first, second = (Axis("features", width) for width in config.stem)
        width = config.widths[-1]
        return cls(
            weight(*TAPS, Axis("colours", 3), first, std=27**-0.5),
            BatchNorm.blueprint(first),
            weight(*TAPS, first, second, std=(9 * first.size) ** -0.5),
            [
                (Transformer if each.is_attention else MBConv).blueprint(each, config)
                for each in config.blocks(image_size)
            ],
            layer_norm(width),
            linear(Axis("embed", width), Axis("features", width)) if config.hidden_head else None,
            Linear.blueprint(Axis("embed", width), Axis("classes", num_classes), bias=True, std=0.01),
            config,
            image_size,
        )

    def __call__(
        self,
        pixels: Float[Array, "batch side side 3"],
        execution: Execution,
        present: Present = None,
        kept: Float[Array, "batch blocks 2"] | None = None,
    ) -> tuple[Float[Array, "batch classes"], Arrays]:
        """The logits, and by name the statistics of the examples that are `present`."""
        x, measured = self.features(pixels, execution, present, kept)
        return self.head(x.astype(jnp.float32), execution)[:, 0], measured

    def classify(
        self, inputs: Arrays, execution: Execution, present: Present = None, kept: jax.Array | None = None
    ) -> tuple[Float[Array, "batch classes"], Arrays]:
        return self(inputs["pixels"], execution, present, kept)

    def outputs(self, inputs: Arrays, execution: Execution) -> Arrays:
        features = self.features(inputs["pixels"], execution)[0].astype(jnp.float32)
        return {"logits": self.head(features, execution)[:, 0], "images": features[:, 0], "features": features[:, 0]}

    def features(
        self, pixels: jax.Array, execution: Execution, present: Present = None, kept: jax.Array | None = None
    ) -> tuple[Float[Array, "batch 1 width"], Arrays]:
        """What the head reads."""
        x = execution.constrain(as_places(pixels.astype(execution.dtype)), "batch", "seq", "features")
        stem = functools.partial(CoAtNet._stem, execution=execution)
        x, stem_measured = (stem if execution.remat == "none" else jax.checkpoint(stem))(self, x, present)
        measured = []
        for index, block in enumerate(self.blocks):
            x, found = _run(block, x, present, None if kept is None else kept[:, index], execution)
            measured.append(found)
        if self.hidden:
            x = jnp.tanh(self.hidden(self.final_norm(x.mean(1, keepdims=True)), execution))
        else:
            x = self.final_norm(x).mean(1, keepdims=True)
        return x, named({"stem_norm": stem_measured, "blocks": measured})

    @jax.named_scope("stem")
    def _stem(self, x: Places, present: Present, execution: Execution) -> tuple[NewPlaces, Arrays]:
        @lean
        def finish(x: Places) -> tuple[NewPlaces, Arrays]:
            x, measured = self.stem_norm(x, present)
            return convolve(ACTIVATIONS[self.config.activation](x), self.stem_second, 1, execution.platform), measured

        x, measured = finish(convolve(x, self.stem_first, 2, execution.platform))
        return execution.constrain(x, "batch", "seq", "features"), measured

    @property
    def multiply_adds(self) -> int:
        """Of one image's forward pass, which is what papers call its FLOPs."""
        stem = (self.image_size // 2) ** 2 * (self.stem_first.size + self.stem_second.size)
        head = sum(each.weight.size for each in (self.hidden, self.head) if each)
        return stem + sum(block.costs()[0] for block in self.blocks) + head

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def summed_values(self, remat: Remat) -> int:
        passes = 3 if remat == "full" else 2
        shapes = [block.shape for block in self.blocks]
        return passes * sum(each.side**2 * each.outputs * (1 + each.is_attention) for each in shapes)

    def activation_bytes(self, model_shards: int, remat: Remat, value_bytes: int, trains_backbone: bool) -> int:
        """Of one image: what every block keeps, and the largest one's backward pass."""
        stem = (self.image_size // 2) ** 2 * self.config.stem[0]
        kept = stem * (remat == "none")
        largest = stem
        for block in self.blocks:
            shape = block.shape
            _, values, inner = block.costs()
            inputs = (shape.side * shape.stride) ** 2 * shape.inputs
            whole = values - inner + inner // model_shards
            kept += {"none": whole, "mlp": values - inner if shape.is_attention else inputs, "full": inputs}[remat]
            largest = max(largest, whole)
        return value_bytes * (kept + 4 * largest if trains_backbone else 2 * largest)

    def images_at_once(self, tuning: Tuning) -> int:
        return tuning.pixels_per_device // self.image_size**2


@functools.partial(jax.jit, static_argnums=4, inline=True)  # Like blocks are traced once.
def _run(block: MBConv | Transformer, x: Places, present: Present, kept: Kept, execution: Execution) -> Any:
    call = functools.partial(type(block).__call__, execution=execution)
    again = execution.remat == "full" or (execution.remat == "mlp" and isinstance(block, MBConv))
    x, block = finish_gradients_first(x, block, execution.platform)
    return (jax.checkpoint(call) if again else call)(block, x, present, kept)
