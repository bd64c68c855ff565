"""Rows in which several sequences share their first tokens. `data/text/replies.py` lays them out."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from meshwright.parallel.sharding import Execution


class SharedPrefixes(NamedTuple):
    """Attention runs on a longer row, in which each sequence is whole."""

    segments: Int[Array, "batch spread"]
    sources: Int[Array, "batch spread"]  # The token that stands at each place of that row.
    places: Int[Array, "batch seq"]  # And a place at which each token stands.


def taken(
    x: Float[Array, "batch seq heads dim"], indices: Int[Array, "batch taken"], execution: Execution
) -> Float[Array, "batch taken heads dim"]:
    rows = jax.vmap(lambda row, own: row.at[own].get(mode="promise_in_bounds"))(x, indices)
    return execution.constrain(rows, "batch", "seq", "heads", "dim")
