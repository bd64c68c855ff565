"""Many LoRA adapters on one linear layer, of which each token takes its own."""

import dataclasses
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.kernels.low_rank import Spans, add_low_rank, add_low_rank_by_expert, in_span
from meshwright.nn.weights import module, static, weight
from meshwright.parallel.sharding import Axis, Execution

T = TypeVar("T")


@module
class AdapterBank:
    down: Float[Array, "*experts ranks inputs"]
    up: Float[Array, "*experts ranks outputs"]  # With each adapter's scale.
    ranks: tuple[int, ...] = static()  # Of each adapter, from 1 on. It is 0 for one that leaves this layer alone.
    chosen: Int[Array, " tokens"] | None = None  # Set for each step, by `choosing`.

    @classmethod
    def blueprint(cls, inputs: Axis, outputs: Axis, experts: tuple[Axis, ...], ranks: tuple[int, ...]) -> Self:
        axis = Axis("rank", sum(ranks))
        return cls(weight(*experts, axis, inputs), weight(*experts, axis, outputs), ranks)

    @property
    def _spans(self) -> Spans:
        spans = [(0, 0)]
        for rank in self.ranks:
            spans.append((spans[-1][1], spans[-1][1] + rank))
        return jnp.array(spans, jnp.int32).at[self.chosen].get(mode="clip")

    @property
    def mask(self) -> jax.Array:
        """The ranks that each token takes."""
        return in_span(self._spans, sum(self.ranks))

    def added(self, y: jax.Array, x: jax.Array, execution: Execution) -> jax.Array:
        """Of the engine's one row of tokens."""
        return add_low_rank(y[0], x[0], self.down, self.up, self._spans, execution)[None]

    def added_by_expert(self, y: jax.Array, rows: jax.Array, counts: jax.Array, execution: Execution) -> jax.Array:
        return add_low_rank_by_expert(y, rows, self.down, self.up, self._spans, counts, execution)


def _is_bank(part: Any) -> bool:
    return isinstance(part, AdapterBank)


def banks(tree: Any) -> list[AdapterBank]:
    return list(filter(_is_bank, jax.tree.leaves(tree, is_leaf=_is_bank)))


def has_banks(tree: Any) -> bool:
    return bool(banks(tree))


def choosing(tree: T, chosen: jax.Array | None) -> T:
    """With each token's adapter set in every bank."""
    return jax.tree.map(
        lambda part: dataclasses.replace(part, chosen=chosen) if _is_bank(part) else part, tree, is_leaf=_is_bank
    )
