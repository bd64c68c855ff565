"""Diffusion in continuous time, from 0 (clean) to 1 (noise). Images run from -1 to 1.

A noisy image is `alpha * image + sigma * noise`. Every level is a log signal-to-noise ratio, one for each image.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, Num, UInt8

from meshwright.kernels.convolution import Grid
from meshwright.models.imagen.unet import Small

Levels = Float[Array, " batch"]
_LOWEST = -15.0  # The cosine's signal is zero at time 1, and a noise prediction is divided by it.


def log_snr(schedule: str, times: Levels) -> Levels:
    if schedule == "linear":
        return -jnp.log(jnp.expm1(1e-4 + 10 * jnp.square(times)))
    angle = jnp.pi / 2 * (times + 0.008) / 1.008
    return jnp.maximum(2 * jnp.log(jnp.maximum(jnp.cos(angle), 1e-9) / jnp.sin(angle)), _LOWEST)


def scales(levels: Levels) -> tuple[jax.Array, jax.Array]:
    """Alpha and sigma, shaped to multiply images."""
    levels = levels[:, None, None, None]
    return jnp.sqrt(jax.nn.sigmoid(levels)), jnp.sqrt(jax.nn.sigmoid(-levels))


def noise_for(keys: Key[Array, " batch"], purpose: int | jax.Array, shape: tuple[int, ...]) -> Grid:
    """Each image has a key of its own, so no mesh or batch changes its noise."""
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, purpose), shape[1:]))(keys)


def noised(images: Grid, noise: Grid, levels: Levels) -> Grid:
    alpha, sigma = scales(levels)
    return alpha * images + sigma * noise


def from_bytes(pixels: Num[Array, "batch side side 3"]) -> Grid:
    if pixels.dtype != jnp.uint8:
        raise TypeError(f"pixels are {pixels.dtype}, and only bytes have a known range")
    return pixels.astype(jnp.float32) / 127.5 - 1


def to_bytes(images: Grid) -> UInt8[Array, "batch side side 3"]:
    return jnp.round((jnp.clip(images, -1, 1) + 1) * 127.5).astype(jnp.uint8)


def small_input(
    pixels: UInt8[Array, "batch small small 3"], times: Levels, keys: Key[Array, " batch"], side: int
) -> Small:
    """Noise-conditioning augmentation. Training and sampling both come through here."""
    levels = log_snr("linear", times)
    small = noised(from_bytes(pixels), noise_for(keys, 0, pixels.shape), levels)
    return Small(jax.image.resize(small, (len(small), side, side, 3), "bilinear"), levels)


def target(prediction: str, images: Grid, noise: Grid, levels: Levels) -> Grid:
    alpha, sigma = scales(levels)
    return alpha * noise - sigma * images if prediction == "v" else noise


def denoised(prediction: str, noisy: Grid, output: Grid, levels: Levels) -> Grid:
    alpha, sigma = scales(levels)
    return alpha * noisy - sigma * output if prediction == "v" else (noisy - sigma * output) / alpha


def thresholded(images: Grid, percentile: float) -> Grid:
    """Dynamic thresholding. Sorting is slow, and only the largest values matter."""
    sizes = jnp.abs(images).reshape(len(images), -1)
    below, share = divmod((1 - percentile / 100) * (sizes.shape[1] - 1), 1)
    largest = jax.lax.top_k(sizes, min(int(below) + 2, sizes.shape[1]))[0]
    limit = jnp.maximum((1 - share) * largest[:, int(below)] + share * largest[:, -1], 1)[:, None, None, None]
    return jnp.clip(images, -limit, limit) / limit


def step_back(noisy: Grid, clean: Grid, now: Levels, then: Levels, noise: Grid | None) -> Grid:
    """From the level `now` to the cleaner `then`: DDPM's step with `noise`, and DDIM's without."""
    alpha_now, sigma_now = scales(now)
    alpha, sigma = scales(then)
    left = (noisy - alpha_now * clean) / sigma_now
    if noise is None:
        return alpha * clean + sigma * left
    fresh = -jnp.expm1(now - then)[:, None, None, None]
    return alpha * clean + sigma * (jnp.sqrt(1 - fresh) * left + jnp.sqrt(fresh) * noise)
