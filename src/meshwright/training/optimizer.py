"""AdamW, LAMB, Adafactor and Muon, with clipping and a schedule.

The state is a flat mapping such as `mu.embedding`, so that checkpoints do not depend on how Optax
nests its own.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.config.run import OptimizerConfig
from meshwright.kernels import native
from meshwright.nn.weights import Arrays, Copies, Weight, Weights
from meshwright.parallel.sharding import Axis
from meshwright.training import muon
from meshwright.training.moments import narrowed, stored_as, widened


def learning_rate(config: OptimizerConfig, done: int, num_steps: int) -> float:
    """For the step after `done` finished ones. Warm-up starts above zero, so that no step is wasted."""
    assert config.lr is not None and config.warmup_steps is not None
    progress = max(0, done - config.warmup_steps) / max(1, num_steps - 1 - config.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[config.schedule]
    warm = min(1, (done + 1) / max(1, config.warmup_steps))
    return config.lr * warm * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left)


def update_ema(average: Arrays, live: Arrays, decay: float, done: jax.Array) -> Arrays:
    """A short run's average must forget its random start, so the decay only grows towards the one that is set."""
    steps = done.astype(jnp.float32)
    share = 1 - jnp.minimum(decay, (1 + steps) / (10 + steps))
    return {name: each + share * (live[name] - each) for name, each in average.items()}


def _trust(weight: jax.Array, direction: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """LAMB (You et al. 2020) moves each layer by a share of its own length."""
    length, stride = (jnp.sqrt(jnp.square(each).sum(axes, keepdims=True)) for each in (weight, direction))
    return jnp.where((length > 0) & (stride > 0), length / jnp.where(stride > 0, stride, 1), 1)


class Optimizer:
    def __init__(self, config: OptimizerConfig, weights: Weights, earlier_steps: int = 0) -> None:
        """The moments have taken `earlier_steps` more than the run counts."""
        self._config = config
        self._weights = weights
        self._earlier_steps = earlier_steps
        self.ema_decay = config.average_decay
        self._by_muon = {name for name, spec in weights.items() if config.name == "muon" and muon.suits(name, spec)}
        usual = {spec: self._moments(spec) for spec in set(weights.values())}
        self._stored = {
            name: stored_as({"mu": Weight(spec.axes)} if name in self._by_muon else usual[spec], spec, config.moments)
            for name, spec in weights.items()
        }
        self.state = {f"{field}.{name}": each for name, own in self._stored.items() for field, each in own.items()}

    @property
    def identity(self) -> Any:
        """All that `update` reads beside its arguments. The schedule is no part of it."""
        schedule = {"lr", "schedule", "warmup_steps", "warmup_fraction", "final_lr_ratio"}
        return self._config.model_dump_json(exclude=schedule), tuple(self._weights.items()), self._earlier_steps

    def _scaling(self, share: float = 1.0) -> Any:
        """Adam treats a share of the gradient as it treats the whole, but for epsilon."""
        import optax  # Only training pays for this import.

        config = self._config
        if config.name != "adafactor":
            return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon / share)
        return optax.scale_by_factored_rms(min_dim_size_to_factor=1)

    def norm(self, gradients: Arrays) -> jax.Array:
        squares = []
        for name, gradient in gradients.items():
            copies = self._weights[name].copies
            squares.append(jnp.square(gradient.astype(jnp.float32)).sum() * (copies.count * copies.share**2))
        return jnp.sqrt(sum(squares))

    def _moments(self, spec: Weight) -> dict[str, Weight]:
        """A moment is sharded as its weight is. Adafactor's row and column means are small, and replicated."""
        layers = spec.axes[: spec.num_leading]
        shape = spec.shape[spec.num_leading :]
        blank = jax.eval_shape(self._scaling().init, jax.ShapeDtypeStruct(shape, jnp.float32))
        return {
            field: Weight(
                spec.axes if moment.shape == shape else (*layers, *(Axis("mean", size) for size in moment.shape))
            )
            for field, moment in blank._asdict().items()
            if field != "count"
        }

    @jax.named_scope("optimizer")
    def update(
        self, weights: Arrays, state: Arrays, gradients: Arrays, step: jax.Array, rate: jax.Array, fused: bool = False
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The new weights, the new state, and figures to log. With `fused`, AdamW is the CPU's native kernel."""
        norm = self.norm(gradients)
        step = step + self._earlier_steps
        clip = jnp.minimum(1.0, self._config.clip_norm / (norm + 1e-6)) if self._config.clip_norm else jnp.float32(1)
        is_plain_adamw = (self._config.name, self._config.moments) == ("adamw", "float32")
        method = self._fused_adamw if fused and is_plain_adamw else self._update_one
        usual = jax.jit(method, static_argnums=0)  # Traced once for each shape.
        by_muon = jax.jit(functools.partial(self._update_one, by_muon=True), static_argnums=0)
        new_weights = {}
        new_state = {}
        for name, spec in self._weights.items():
            moments = {field: state[f"{field}.{name}"] for field in self._stored[name]}
            update_one = by_muon if name in self._by_muon else usual
            new_weights[name], moments = update_one(spec, weights[name], gradients[name], moments, step, rate, clip)
            new_state.update({f"{field}.{name}": moment for field, moment in moments.items()})
        return new_weights, new_state, {"grad_norm": norm, "learning_rate": rate}

    def _update_one(
        self,
        spec: Weight,
        weight: jax.Array,
        gradient: jax.Array,
        stored: Arrays,
        step: Any,
        rate: Any,
        clip: Any,
        by_muon: bool = False,
    ) -> tuple[jax.Array, Arrays]:
        if by_muon:
            direct: Any = functools.partial(muon.direction, spec)
        else:
            direct = functools.partial(self._direction, spec.copies, step)
            for _ in range(spec.num_leading):
                direct = jax.vmap(direct)
        direction, moments = direct(gradient.astype(jnp.float32) * clip, widened(stored))
        if spec.is_matrix and spec.decayed:
            if self._config.weight_decay:
                direction += self._config.weight_decay * weight
            if self._config.name == "lamb":
                direction *= _trust(weight, direction, tuple(range(spec.num_leading, weight.ndim)))
        return weight - rate * direction, narrowed(moments, stored, step)

    def _fused_adamw(
        self, spec: Weight, weight: jax.Array, gradient: jax.Array, moments: Arrays, step: Any, rate: Any, clip: Any
    ) -> tuple[jax.Array, Arrays]:
        config = self._config
        count = (step + 1).astype(jnp.float32)
        # In the order of the fields in `native/adam.h`.
        settings = [
            *(clip, config.beta1, 1 - config.beta1, config.beta2, 1 - config.beta2),
            *(1 - config.beta1**count, 1 - config.beta2**count, config.epsilon / spec.copies.share),
            *(spec.copies.pace, config.weight_decay if spec.is_matrix and spec.decayed else 0.0, rate),
        ]
        arrays = weight, moments["mu"], moments["nu"]
        inputs = *arrays, gradient.astype(jnp.float32), jnp.array(settings, jnp.float32)
        weight, mu, nu = native.call("adam", arrays, *inputs, in_place={0: 0, 1: 1, 2: 2})
        return weight, {"mu": mu, "nu": nu}

    def _direction(
        self, copies: Copies, step: jax.Array, gradient: jax.Array, moments: Arrays
    ) -> tuple[jax.Array, Arrays]:
        state = type(jax.eval_shape(self._scaling().init, gradient))(count=step, **moments)
        with jax.numpy_dtype_promotion("standard"):  # Optax raises floats to the power of its integer count.
            direction, state = self._scaling(copies.share).update(gradient, state, gradient)
        if self._config.name == "adafactor":
            direction /= jnp.maximum(1.0, jnp.sqrt(jnp.square(direction).mean()))
        return copies.pace * direction, {field: getattr(state, field) for field in moments}
