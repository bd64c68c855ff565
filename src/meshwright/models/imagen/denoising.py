"""What a stage reads in training and in evaluation, and how far off its prediction is.

Every random choice comes in the batch: the `times` of the image and of its small copy, and the noise's `seeds`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.models.imagen import diffusion
from meshwright.models.imagen.unet import Text, UNet
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


def text_of(vectors: jax.Array, num_words: jax.Array) -> Text:
    return Text(vectors, jnp.arange(vectors.shape[1])[None] < num_words[:, None])


def keys_of(batch: Arrays) -> jax.Array:
    return jax.random.wrap_key_data(batch["seeds"], impl="threefry2x32")


def blank_batch(model: UNet, num_examples: int, num_words: int) -> HostBatch:
    side = model.config.trained_size
    batch: HostBatch = {
        "pixels": np.zeros((num_examples, side, side, 3), np.uint8),
        "text": np.zeros((num_examples, num_words, model.text_in.weight.shape[0]), np.float16),
        "words": np.ones(num_examples, np.int32),
        "times": np.zeros((num_examples, 2), np.float32),
        "seeds": np.zeros((num_examples, 2), np.uint32),
        "mask": np.zeros(num_examples, np.float32),
    }
    if model.config.small_size:
        small_side = side // model.config.factor
        batch["small"] = np.zeros((num_examples, small_side, small_side, 3), np.uint8)
    return batch


def denoising_errors(model: UNet, batch: Arrays, execution: Execution) -> tuple[jax.Array, jax.Array]:
    """Each image's mean squared error, and its log signal-to-noise ratio."""
    config = model.config
    keys = keys_of(batch)
    clean = diffusion.from_bytes(batch["pixels"])
    log_snr = diffusion.log_snr(config.schedule, batch["times"][:, 0])
    noise = diffusion.noise_for(keys, 1, clean.shape)
    small = None
    if config.small_size:
        small = diffusion.small_input(batch["small"], batch["times"][:, 1], keys, config.trained_size)
    text = text_of(batch["text"], batch["words"])
    output = model(diffusion.noised(clean, noise, log_snr), log_snr, text, small, execution)
    target = diffusion.target(config.prediction, clean, noise, log_snr)
    return jnp.square(output - target).mean((1, 2, 3)), log_snr
