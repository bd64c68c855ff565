"""A loss that the user writes, in place of the cross-entropy."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from meshwright.errors import InputError
from meshwright.io.user_functions import described, load_function, short_name


class TokenScores(NamedTuple):
    """Each array has the shape [batch, seq]. A row holds several examples, end to end."""

    logprobs: jax.Array  # The model's, of each target. Gradients flow through these.
    targets: jax.Array  # Token ids.
    positions: jax.Array  # Within each example.
    mask: jax.Array  # 1 where a target is trained, and 0 in prompts and padding.


class Loss(Protocol):
    def __call__(self, tokens: TokenScores, /) -> jax.Array | Mapping[str, jax.Array]:
        """A loss for each token; or that as `loss`, with other figures to log. It must be written in `jax.numpy`.

        Each is averaged over the trained tokens of the whole step.
        """


class CustomLoss:
    def __init__(self, reference: str, seq_len: int) -> None:
        """Tries the function on shapes alone, so that a mistake shows before any long work."""
        self.name = short_name(reference)
        self._function: Loss = load_function(reference)
        floats, integers = (jax.ShapeDtypeStruct((2, seq_len), each) for each in (jnp.float32, jnp.int32))
        jax.eval_shape(self._by_token, TokenScores._make((floats, integers, integers, floats)))

    def __call__(self, tokens: TokenScores, shares: jax.Array) -> dict[str, jax.Array]:
        return {
            name if name == "loss" else f"loss/{name}": (
                jnp.where(shares > 0, values.astype(jnp.float32), 0) * shares
            ).sum()
            for name, values in self._by_token(tokens).items()
        }

    def _by_token(self, tokens: TokenScores) -> Mapping[str, jax.Array]:
        try:
            returned = self._function(tokens)
        except Exception as error:
            fix = "It takes a meshwright.TokenScores, and JAX traces it: use jax.numpy, and jnp.where for if."
            raise InputError(f"The loss {self.name} raised {described(error)}.", fix) from error
        terms = returned if isinstance(returned, Mapping) else {"loss": returned}
        for name in ("loss", *terms):
            if getattr(terms.get(name), "shape", None) != tokens.mask.shape:
                raise InputError(
                    f"The loss {self.name} does not give {name!r} as an array with a value for each token.",
                    "Give the shape of tokens.logprobs, and take no sum or mean.",
                )
        return terms
