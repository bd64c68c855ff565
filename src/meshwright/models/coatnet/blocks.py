"""CoAtNet's two blocks: MBConv, and attention with a learnt bias for each offset."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshwright.kernels.attention.bidirectional import attend_all
from meshwright.kernels.convolution import TAPS, NewPlaces, Places, depthwise, halve
from meshwright.models.coatnet.config import BlockShape, CoAtNetConfig
from meshwright.nn.batch_norm import SUMMARY, BatchNorm
from meshwright.nn.encoder import gelu, scaled
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.weights import Weight, module, static, weight
from meshwright.parallel.sharding import Axis, Execution

Present = Float[Array, " batch"] | None
Kept = Float[Array, "batch 2"] | None  # Stochastic depth's factor for each of a block's branches.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
# For norms and activations followed by one product: the backward pass keeps only their input, and repeats no product.
lean = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(SUMMARY))


def _shortcut(shape: BlockShape, bias: bool) -> Linear | None:
    wider = linear(Axis("embed", shape.inputs), Axis("features", shape.outputs), bias)
    return wider if shape.inputs != shape.outputs else None


def _bypass(block: "MBConv | Transformer", x: Places, execution: Execution) -> NewPlaces:
    x = halve(x, block.config.pool) if block.shape.stride == 2 else x
    return block.shortcut(x, execution) if block.shortcut else x


def _branch(y: Places, kept: Kept, index: int) -> Places:
    return y if kept is None else y * kept[:, index, None, None].astype(y.dtype)


@module
class MBConv:
    shortcut: Linear | None
    pre_norm: BatchNorm
    expand: Linear
    expand_norm: BatchNorm
    depthwise: Float[Array, "3 3 inner"]
    depthwise_norm: BatchNorm
    squeeze: Linear
    excite: Linear
    project: Linear
    shape: BlockShape = static()
    config: CoAtNetConfig = static()

    @classmethod
    def blueprint(cls, shape: BlockShape, config: CoAtNetConfig) -> Self:
        inner = Axis("mlp", 4 * (shape.outputs if config.widen_first else shape.inputs))
        squeezed = Axis("features", (shape.outputs if config.widen_first else inner.size) // 4)
        return cls(
            _shortcut(shape, config.convolution_bias),
            BatchNorm.blueprint(Axis("features", shape.inputs)),
            linear(Axis("embed", shape.inputs), inner, bias=False),
            BatchNorm.blueprint(inner),
            weight(*TAPS, inner, std=1 / 3),
            BatchNorm.blueprint(inner),
            linear(inner, squeezed),
            linear(squeezed, inner),
            linear(inner, Axis("embed", shape.outputs), config.convolution_bias),
            shape,
            config,
        )

    @jax.named_scope("mbconv")
    def __call__(self, x: Places, present: Present, kept: Kept, execution: Execution) -> tuple[NewPlaces, Any]:
        config = self.config
        measured = {}
        activate = ACTIVATIONS[config.activation]
        stride_in = config.stride_in if self.shape.stride == 2 else None

        def widen(y: Places) -> tuple[NewPlaces, Any]:
            y, found = self.pre_norm(y, present)
            y = activate(y) if config.pre_activation else y
            if stride_in in ("1x1", "pool"):
                y = halve(y, "skip" if stride_in == "1x1" else "average")
            return self.expand(y, execution), found

        def mix(y: Places) -> tuple[NewPlaces, Any]:
            y, found = self.expand_norm(y, present)
            return depthwise(
                activate(y), self.depthwise, 2 if stride_in == "depthwise" else 1, execution.platform
            ), found

        def narrow(y: Places) -> tuple[NewPlaces, Any]:
            y, found = self.depthwise_norm(self._gated(y, execution) if config.excite_early else y, present)
            y = activate(y) if config.excite_early else self._gated(activate(y), execution)
            return self.project(y, execution), found

        y = x
        for name, part in (("pre_norm", widen), ("expand_norm", mix), ("depthwise_norm", narrow)):
            y, measured[name] = lean(part)(y)
        return _bypass(self, x, execution) + _branch(y, kept, 0), measured

    def _gated(self, x: Places, execution: Execution) -> Places:
        summary = self.squeeze(checkpoint_name(x.mean(1, keepdims=True), SUMMARY), execution)
        return x * jax.nn.sigmoid(self.excite(ACTIVATIONS[self.config.excite_activation](summary), execution))

    def costs(self) -> tuple[int, int, int]:
        """For one image: multiply-adds, values kept for the backward pass, and those of them that are inner ones."""
        after = self.shape.side**2
        shape = self.shape
        before = after * shape.stride**2
        widened = before if self.config.stride_in == "depthwise" else after
        inner = self.expand.axes[1].size
        products = widened * shape.inputs * inner + after * inner * (9 + shape.outputs) + 2 * self.excite.weight.size
        inside = inner * (widened + after)
        return products + after * _size(self.shortcut), inside + before * shape.inputs, inside


def _size(layer: Linear | None) -> int:
    return layer.weight.size if layer else 0


@module
class OffsetMlp:
    """Gives each offset's bias from the logarithms of its two distances, so it serves any size of image."""

    hidden: Linear
    bias: Linear

    def __call__(self, side: int) -> Float[Array, "heads rows columns"]:
        steps = np.arange(1 - side, side, dtype=np.float32)
        places = np.stack(np.meshgrid(*[np.sign(steps) * np.log1p(np.abs(steps))] * 2, indexing="ij"), 2)

        def apply(layer: Any, x: Any) -> jax.Array:
            return jnp.matmul(x, layer.weight.astype(jnp.float32), precision="highest") + layer.bias[None, None]

        return apply(self.bias, jax.nn.relu(apply(self.hidden, places))).transpose(2, 0, 1)


@module
class Transformer:
    shortcut: Linear | None
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    offsets: Float[Array, "heads rows columns"] | OffsetMlp  # By the query's place minus the key's.
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    attention_gain: Float[Array, " embed"] | None
    mlp_gain: Float[Array, " embed"] | None
    shape: BlockShape = static()
    config: CoAtNetConfig = static()

    @classmethod
    def blueprint(cls, shape: BlockShape, config: CoAtNetConfig) -> Self:
        inputs = Axis("embed", shape.inputs)
        outputs = Axis("embed", shape.outputs)
        heads = Axis("heads", (outputs if config.widen_first else inputs).size // config.head_width, config.head_width)
        reach = Axis("offsets", 2 * shape.side - 1)
        hidden = Axis("mlp", 4 * shape.outputs)
        offsets: Any = Weight((heads._replace(width=1), reach, reach), std=0.02, decayed=False)
        if config.offset_mlp:
            inner = Axis("features", config.offset_mlp)
            offsets = OffsetMlp(linear(Axis("offsets", 2), inner), linear(inner, heads._replace(width=1), gain=0.02))
        gain = weight(Axis("features", shape.outputs), mean=1e-6) if config.layer_scale else None
        return cls(
            _shortcut(shape, config.attention_shortcut_bias),
            layer_norm(shape.inputs),
            linear(inputs, heads),
            linear(inputs, heads),
            linear(inputs, heads),
            offsets,
            linear(heads, outputs, gain=0.5),
            layer_norm(shape.outputs),
            linear(outputs, hidden),
            linear(hidden, outputs, gain=0.5),
            gain,
            gain,
            shape,
            config,
        )

    def __call__(self, x: Places, present: Present, kept: Kept, execution: Execution) -> tuple[NewPlaces, Any]:
        y = self.attention_norm(x)
        y = halve(y, self.config.pool) if self.shape.stride == 2 else y
        x = _bypass(self, x, execution) + _branch(scaled(self._attend(y, execution), self.attention_gain), kept, 0)
        mlp = functools.partial(Transformer._mlp, execution=execution)
        mixed = (jax.checkpoint(mlp) if execution.remat == "mlp" else mlp)(self, x)
        return x + _branch(scaled(mixed, self.mlp_gain), kept, 1), {}

    @jax.named_scope("mlp")
    def _mlp(self, x: Places, execution: Execution) -> Places:
        return lean(lambda y: self.down(ACTIVATIONS["gelu"](y), execution))(self.up(self.mlp_norm(x), execution))

    @jax.named_scope("attention")
    def _attend(self, x: Places, execution: Execution) -> NewPlaces:
        query, key, value = (layer(x, execution) for layer in (self.query, self.key, self.value))
        attended = attend_all(query, key, value, self.query.axes[1].units, bias=self._bias(), kept_scores=math.inf)
        return self.output(attended, execution)

    def _bias(self) -> Float[Array, "heads queries keys"]:
        """Looks the offsets up by two products, as the gradient of a gather is a slow scatter."""
        side = self.shape.side
        places = np.arange(side)
        chosen = np.eye(2 * side - 1, dtype=np.float32)[places[:, None] - places[None] + side - 1]
        table = self.offsets(side) if isinstance(self.offsets, OffsetMlp) else self.offsets.astype(jnp.float32)
        bias = jnp.einsum("hrc,ikr,jlc->hijkl", table, chosen, chosen, precision="highest")
        return bias.reshape(-1, side**2, side**2)

    def costs(self) -> tuple[int, int, int]:
        """As `MBConv.costs`."""
        places = self.shape.side**2
        heads = self.query.axes[1]
        shape = self.shape
        layers = (self.shortcut, self.query, self.key, self.value, self.output, self.up, self.down)
        hidden = places * 4 * shape.outputs
        kept = places * (2 * shape.stride**2 * shape.inputs + 3 * shape.outputs + 4 * heads.size + places * heads.units)
        return places * sum(map(_size, layers)) + 2 * places**2 * heads.size, kept + hidden, hidden
