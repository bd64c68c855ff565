"""Random changes of colour, for images from 0 to 1 with red, green and blue last."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def jitter(
    pixels: Float[Array, "batch frames places 3"], changes: Float[Array, "batch 4"]
) -> Float[Array, "batch frames places 3"]:
    """Adds brightness, scales saturation, turns the hue, and scales contrast, by each clip's four changes."""
    brightness, saturation, turn, contrast = (changes[:, each, None, None] for each in range(4))
    red, green, blue = (jnp.clip(each + brightness, 0, 1) for each in jnp.unstack(pixels, axis=3))
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    rising = jnp.where(
        value == red, green - blue, jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = rising / jnp.maximum(chroma, 1e-9) + 6 * turn  # In sixths of the circle.
    chroma = jnp.minimum(chroma * (1 + saturation), value)

    def channel(offset: np.float32) -> jax.Array:
        sector = hue + offset
        sector -= 6 * jnp.floor(sector / 6)
        level = value - chroma * jnp.clip(jnp.minimum(sector, 4 - sector), 0, 1)
        return jnp.clip(level + contrast * (level - level.mean(2, keepdims=True)), 0, 1)

    return jnp.stack([channel(each) for each in np.array([5, 3, 1], np.float32)], 3)
