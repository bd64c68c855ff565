"""What a stage reads in training and in evaluation, and how far off its prediction is.

Every random choice comes in the batch: the `times` of the image and of its small copy, and the noise's `seeds`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.kernels.convolution import Grid
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.conditioning import Prompt, Text, Times
from meshwright.models.imagen.hub_config import Scheduler
from meshwright.models.imagen.schedules import Levels, level_table, training_levels
from meshwright.models.imagen.unet import UNet
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution

_BOUND_WEIGHT = 0.001  # Nichol and Dhariwal 2021, equation 16.


class Errors(NamedTuple):
    """Each has a value for each image."""

    squared: jax.Array
    of_variance: jax.Array  # Zero unless the variance is learned.
    levels: Levels


def prompt_of(batch: Arrays, prefix: str = "") -> Prompt:
    if f"{prefix}text" not in batch:
        return batch.get(f"{prefix}classes")
    vectors = batch[f"{prefix}text"]
    return Text(vectors, jnp.arange(vectors.shape[1])[None] < batch[f"{prefix}words"][:, None])


def keys_of(batch: Arrays) -> jax.Array:
    return jax.random.wrap_key_data(batch["seeds"], impl="threefry2x32")


def blank_batch(model: UNet, num_examples: int, num_words: int) -> HostBatch:
    side = model.config.trained_size
    batch: HostBatch = {
        "pixels": np.zeros((num_examples, side, side, 3), np.uint8),
        "times": np.zeros((num_examples, 2), np.float32),
        "seeds": np.zeros((num_examples, 2), np.uint32),
        "mask": np.zeros(num_examples, np.float32),
    }
    if model.text_width:
        batch["text"] = np.zeros((num_examples, num_words, model.text_width), np.float16)
        batch["words"] = np.ones(num_examples, np.int32)
    if model.config.num_classes:
        batch["classes"] = np.zeros(num_examples, np.int32)
    if model.config.small_size:
        small_side = side // model.config.factor
        batch["small"] = np.zeros((num_examples, small_side, small_side, 3), np.uint8)
    return batch


def denoising_errors(model: UNet, batch: Arrays, execution: Execution) -> Errors:
    config = model.config
    keys = keys_of(batch)
    clean = diffusion.from_bytes(batch["pixels"], config.channels)
    levels, times = training_levels(config, batch["times"][:, 0])
    noise = diffusion.noise_for(keys, 1, clean.shape)
    noisy = diffusion.noised(clean, noise, levels)
    small = None
    if config.small_size:
        small = diffusion.small_input(config, batch["small"], batch["times"][:, 1], keys, config.trained_size)

    def predict(network: UNet, estimate: Grid | None) -> jax.Array:
        inputs = diffusion.network_input(config, noisy, levels)
        return network(inputs, times, prompt_of(batch), small, estimate, execution)

    estimate = None
    if config.self_conditioning:  # Chen et al. 2022: half the images come with a first guess, and half with zeros.
        guess = diffusion.denoised(config, noisy, predict(jax.lax.stop_gradient(model), jnp.zeros_like(noisy)), levels)
        estimate = jnp.where(diffusion.noise_for(keys, 2, (0, 1, 1, 1)) > 0, jnp.clip(guess, -1, 1), 0)
    output, variance = jnp.split(predict(model, estimate), [config.channels], 3)
    squared = jnp.square(output - diffusion.target(config, clean, noise, levels)).mean((1, 2, 3))

    if not (config.diffusers and config.diffusers.scheduler.learns_variance):
        return Errors(squared, jnp.zeros_like(squared), levels)
    scheduler = config.diffusers.scheduler
    miss = jax.lax.stop_gradient(diffusion.denoised(config, noisy, output, levels)) - clean
    bound = scheduler.num_train_timesteps * _bound_term(scheduler, times, clean, miss, variance)
    return Errors(squared, _BOUND_WEIGHT * bound, levels)


def _bound_term(scheduler: Scheduler, timesteps: Times, clean: Grid, miss: Grid, variance: Grid) -> jax.Array:
    """A timestep's term of the variational bound, in nats for each value. `miss` is the predicted image's error."""
    signal = 1 / (1 + np.exp(-level_table(scheduler)))
    before = np.append(1, signal[:-1])
    betas = 1 - signal / before
    posterior = betas * (1 - before) / (1 - signal)
    posterior[0] = posterior[1]  # It is zero there.
    tables = np.stack([np.log(posterior), np.log(betas), before**0.5 * betas / (1 - signal)]).astype(np.float32)
    least, most, share_of_clean = jnp.asarray(tables)[:, timesteps.astype(jnp.int32), None, None, None]

    log_variance = least + (variance + 1) / 2 * (most - least)
    if scheduler.variance_type == "learned":
        log_variance = jnp.log(jnp.maximum(variance, jnp.exp(least) / 100))
    precision = jnp.exp(-log_variance)
    divergence = (log_variance - least - 1 + (jnp.exp(least) + jnp.square(share_of_clean * miss)) * precision) / 2

    # The last step gives bytes (Ho et al. 2020, equation 13). The darkest and the brightest take in the tails.
    upper = jax.scipy.special.ndtr((1 / 255 - miss) * jnp.sqrt(precision))
    lower = jax.scipy.special.ndtr((-1 / 255 - miss) * jnp.sqrt(precision))
    chance = jnp.where(clean > 0.999, 1, upper) - jnp.where(clean < -0.999, 0, lower)
    surprise = -jnp.log(jnp.maximum(chance, 1e-12))
    return jnp.where(timesteps[:, None, None, None] == 0, surprise, divergence).mean((1, 2, 3))


def min_snr_weights(model: UNet, levels: Levels, gamma: float) -> jax.Array:
    """Hang et al. 2023: the error in the clean image counts `min(SNR, gamma)` times."""
    snr = jnp.exp(levels)
    config = model.config
    if config.schedule == "edm":
        return jnp.minimum(snr, gamma) / (snr + config.edm.sigma_data**-2)
    return jnp.minimum(snr, gamma) / {"noise": snr, "v": snr + 1, "image": jnp.ones_like(snr)}[config.prediction]
