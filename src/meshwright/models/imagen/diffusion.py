"""Adding noise to images, and what a U-Net predicts of them. Images run from -1 to 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, Num, UInt8

from meshwright.kernels.convolution import Grid
from meshwright.models.imagen.conditioning import Small
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.schedules import Levels, log_snr, timestep_levels

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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


def from_bytes(pixels: Num[Array, "batch side side 3"], channels: int = 3) -> Grid:
    if pixels.dtype != jnp.uint8:
        raise TypeError(f"pixels are {pixels.dtype}, and only bytes have a known range")
    images = pixels.astype(jnp.float32) / 127.5 - 1
    return images if channels == 3 else (images * _LUMA[None, None, None]).sum(3, keepdims=True)


def to_bytes(images: Grid) -> UInt8[Array, "batch side side 3"]:
    pixels = jnp.round((jnp.clip(images, -1, 1) + 1) * 127.5).astype(jnp.uint8)
    return jnp.broadcast_to(pixels, (*pixels.shape[:3], 3))


def small_input(
    config: UNetConfig,
    pixels: UInt8[Array, "batch small small 3"],
    shares: Float[Array, " batch"],
    keys: Key[Array, " batch"],
    side: int,
) -> Small:
    """Noise-conditioning augmentation. Training and sampling both come through here.

    Imagen noises the small image and then enlarges it. DeepFloyd IF enlarges it first, corner to corner.
    """
    small = from_bytes(pixels, config.channels)
    shape = (len(small), side, side, config.channels)
    if config.diffusers and config.diffusers.small_scheduler:
        levels, timesteps = timestep_levels(config.diffusers.small_scheduler, shares)
        corners = np.arange(small.shape[1])
        places = np.linspace(0, corners[-1], side)
        weights = np.maximum(1 - np.abs(places[:, None] - corners[None]), 0).astype(np.float32)
        large = jnp.einsum("ih,jw,bhwc->bijc", weights, weights, small, precision="highest")
        return Small(noised(large, noise_for(keys, 0, shape), levels), timesteps)
    levels = log_snr("linear", shares)
    return Small(jax.image.resize(noised(small, noise_for(keys, 0, small.shape), levels), shape, "bilinear"), levels)


def _edm_scales(config: UNetConfig, levels: Levels) -> tuple[jax.Array, jax.Array, jax.Array]:
    """c_in, c_skip and c_out of Karras et al. 2022, table 1, for a noisy image that has been scaled by alpha."""
    alpha, sigma = scales(levels)
    data = config.edm.sigma_data
    spread = jnp.sqrt(jnp.square(alpha * data) + jnp.square(sigma))
    return 1 / spread, alpha * data**2 / jnp.square(spread), sigma * data / spread


def network_input(config: UNetConfig, noisy: Grid, levels: Levels) -> Grid:
    return noisy * _edm_scales(config, levels)[0] if config.schedule == "edm" else noisy


def target(config: UNetConfig, images: Grid, noise: Grid, levels: Levels) -> Grid:
    alpha, sigma = scales(levels)
    if config.schedule == "edm":  # (images - c_skip * noisy) / c_out, in a form that loses no digits.
        data = config.edm.sigma_data
        return (sigma / data * images - alpha * data * noise) * _edm_scales(config, levels)[0]
    return {"noise": noise, "v": alpha * noise - sigma * images, "image": images}[config.prediction]


def denoised(config: UNetConfig, noisy: Grid, output: Grid, levels: Levels) -> Grid:
    if config.schedule == "edm":
        _, of_noisy, of_output = _edm_scales(config, levels)
        return of_noisy * noisy + of_output * output
    alpha, sigma = scales(levels)
    if config.prediction == "image":
        return output
    return alpha * noisy - sigma * output if config.prediction == "v" else (noisy - sigma * output) / alpha


def thresholded(images: Grid, percentile: float, most: float = np.inf) -> Grid:
    """Dynamic thresholding. Sorting is slow, and only the largest values matter."""
    sizes = jnp.abs(images).reshape(len(images), -1)
    below, share = divmod((1 - percentile / 100) * (sizes.shape[1] - 1), 1)
    largest = jax.lax.top_k(sizes, min(int(below) + 2, sizes.shape[1]))[0]
    limit = jnp.clip((1 - share) * largest[:, int(below)] + share * largest[:, -1], 1, most)[:, None, None, None]
    return jnp.clip(images, -limit, limit) / limit
