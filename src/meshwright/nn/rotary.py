"""Rotary positions (Su et al. 2021), with the ways in which models stretch them for long contexts."""

import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Angles = tuple[Float[Array, "batch seq 1 pairs"], Float[Array, "batch seq 1 pairs"]]


@dataclass(frozen=True)
class Rotary:
    """Turns the first `width` features of each head.

    Scaling slows each frequency by up to `factor`: `linear` slows all of them, while `llama3` and
    `yarn` (Peng et al. 2023) slow fully those that turn fewer than `slow_turns` times within
    `original_length`, keep those that turn more than `fast_turns` times, and blend between. `longrope`
    (Ding et al. 2024) lists a factor for each frequency. `proportional` slows all, and stops those after
    the first `num_turning`.
    """

    width: int
    base: float = 10_000.0
    interleaved: bool = False  # GPT-J pairs neighbouring features; the others pair the two halves.
    scaling: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    amplitude: float = 1.0
    factors: tuple[float, ...] = ()
    whole_bounds: bool = True  # Whether `yarn` rounds the ends of its blend outwards, to whole pairs.
    num_turning: int = 0

    def frequencies(self) -> np.ndarray:
        pairs = np.arange(self.width // 2)
        plain = self.base ** (-2 * pairs / self.width)
        if self.scaling == "longrope":
            return (plain / np.array(self.factors)).astype(np.float32)
        if self.scaling == "proportional":
            return np.where(pairs < self.num_turning, plain / self.factor, 0).astype(np.float32)
        if self.scaling == "llama3":
            turns = self.original_length * plain / (2 * math.pi)
            slowed = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        elif self.scaling == "yarn":
            first = max(self._pair_that_turns(self.fast_turns), 0)
            last = min(self._pair_that_turns(self.slow_turns), self.width - 1)
            if self.whole_bounds:
                first, last = math.floor(first), math.ceil(last)
            slowed = (pairs - first) / max(last - first, 1e-3)
        else:
            slowed = np.ones_like(plain)
        return (plain * (1 + slowed.clip(0, 1) * (1 / self.factor - 1))).astype(np.float32)

    def _pair_that_turns(self, turns: float) -> float:
        return self.width / 2 * math.log(self.original_length / (2 * math.pi * turns), self.base)

    def angles(self, positions: Int[Array, "batch seq"]) -> Angles:
        """Cosines and sines. They stay in float32: bfloat16 cannot tell position 8,191 from 8,192."""
        radians = positions.astype(jnp.float32)[:, :, None, None] * self.frequencies()[None, None, None]
        return jnp.cos(radians) * self.amplitude, jnp.sin(radians) * self.amplitude

    def __call__(self, x: Float[Array, "batch seq heads dim"], angles: Angles) -> Float[Array, "batch seq heads dim"]:
        cos, sin = angles
        turning, still = jnp.split(x, [self.width], axis=-1)
        pair_axis = -1 if self.interleaved else -2
        pairs = turning.reshape(*x.shape[:-1], *((-1, 2) if self.interleaved else (2, -1)))
        a, b = jnp.unstack(pairs.astype(jnp.float32), axis=pair_axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis)
        return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], axis=-1)
