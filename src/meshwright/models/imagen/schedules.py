"""How much noise there is at each time.

A noisy image is `alpha * image + sigma * noise`, with squares that sum to 1. Every level is a log signal-to-noise
ratio. Our own schedules run in continuous time, from 0 (clean) to 1; diffusers' have a table of timesteps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.models.imagen.conditioning import Times
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.hub_config import Scheduler

Levels = Float[Array, " batch"]
_LOWEST = -15.0  # The cosine's signal is zero at time 1, and a noise prediction is divided by it.
_LEAST_SIGNAL = 2.0**-24  # The same for a table that ends at zero, as diffusers' DPM-Solver has it.


def log_snr(schedule: str, times: Any) -> Any:
    """Of NumPy's or JAX's arrays."""
    xp = times.__array_namespace__()
    if schedule == "linear":
        return -xp.log(xp.expm1(1e-4 + 10 * xp.square(times)))
    angle = xp.pi / 2 * (times + 0.008) / 1.008
    return xp.maximum(2 * xp.log(xp.maximum(xp.cos(angle), 1e-9) / xp.sin(angle)), _LOWEST)


def _betas(scheduler: Scheduler) -> np.ndarray:
    count = scheduler.num_train_timesteps
    first = scheduler.beta_start
    last = scheduler.beta_end
    if scheduler.trained_betas:
        return np.array(scheduler.trained_betas)
    if scheduler.beta_schedule == "linear":
        return np.linspace(first, last, count)
    if scheduler.beta_schedule == "scaled_linear":
        return np.linspace(first**0.5, last**0.5, count) ** 2
    if scheduler.beta_schedule == "sigmoid":
        return first + (last - first) / (1 + np.exp(-np.linspace(-6, 6, count)))
    signal = np.cos(np.pi / 2 * (np.arange(count + 1) / count + 0.008) / 1.008) ** 2
    return np.minimum(1 - signal[1:] / signal[:-1], 0.999)


@functools.lru_cache(maxsize=16)
def level_table(scheduler: Scheduler) -> np.ndarray:
    """By timestep. Each factor is rounded to float32 first, as in diffusers."""
    signal = np.cumprod(1 - _betas(scheduler).astype(np.float32), dtype=np.float64)
    if scheduler.rescale_betas_zero_snr:  # Lin et al. 2023.
        alphas = signal**0.5
        signal = np.maximum(((alphas - alphas[-1]) * alphas[0] / (alphas[0] - alphas[-1])) ** 2, _LEAST_SIGNAL)
    return np.log(signal / (1 - signal))


def timestep_levels(scheduler: Scheduler, shares: Float[Array, " batch"]) -> tuple[Levels, Times]:
    """The timesteps that lie these shares of the way through the table, and their levels."""
    count = scheduler.num_train_timesteps
    timesteps = jnp.minimum(jnp.floor(shares * count + 1e-3), count - 1)  # 0.29 of 100 is 29, in any rounding.
    return jnp.asarray(level_table(scheduler), jnp.float32)[timesteps.astype(jnp.int32)], timesteps


def training_levels(config: UNetConfig, shares: Float[Array, " batch"]) -> tuple[Levels, Times]:
    """From uniform random numbers: the levels to train at, and what the U-Net is told of them."""
    if config.diffusers:
        return timestep_levels(config.diffusers.scheduler, shares)
    if config.schedule == "edm":
        normal = jax.scipy.special.ndtri(jnp.clip(shares, 1e-6, 1 - 1e-6))
        levels = -2 * (config.edm.log_sigma_mean + config.edm.log_sigma_std * normal)
    else:
        levels = log_snr(config.schedule, shares)
    return levels, levels
