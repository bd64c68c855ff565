"""Samples images with one stage, on any mesh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.diffusion import DiffusionSampling
from meshwright.errors import InputError
from meshwright.io.terminal import counted, progress
from meshwright.kernels.convolution import Grid
from meshwright.kernels.tuning import TUNING
from meshwright.models.batched import batch_size_for, device_batches
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.denoising import keys_of, text_of
from meshwright.models.imagen.text import as_batch, padded_length
from meshwright.models.imagen.unet import UNet
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution


class Method(NamedTuple):
    """One stage's share of `DiffusionSampling`."""

    sampler: str
    steps: int
    guidance: float
    threshold: float
    noise_level: float

    @classmethod
    def of(cls, settings: DiffusionSampling, stage: int) -> "Method":
        steps = settings.steps[:stage][-1]
        guidance = settings.guidance[:stage][-1]
        return cls(settings.sampler, steps, guidance, settings.threshold, settings.noise_level)


def advance(
    denoise: Callable[[Grid, jax.Array], Grid],
    noisy: Grid,
    keys: jax.Array,
    done: jax.Array,
    schedule: str,
    method: Method,
) -> Grid:
    """The step after `done` others. The last gives the clean image itself."""
    now, then = (
        diffusion.log_snr(schedule, jnp.full(len(noisy), 1 - each.astype(jnp.float32) / method.steps))
        for each in (done, done + 1)
    )
    clean = denoise(noisy, now)
    if method.threshold:
        clean = diffusion.thresholded(clean, method.threshold)
    noise = diffusion.noise_for(keys, 2 + done, noisy.shape) if method.sampler == "ddpm" else None
    return jnp.where(done + 1 < method.steps, diffusion.step_back(noisy, clean, now, then, noise), clean)


def denoiser(model: UNet, batch: Arrays, method: Method, execution: Execution) -> Callable[[Grid, jax.Array], Grid]:
    """With classifier-free guidance, each image is followed by a copy that has the `other` text."""
    shape = model.config
    text = text_of(batch["text"], batch["words"])
    small = None
    if shape.small_size:
        times = jnp.full(len(batch["small"]), method.noise_level, jnp.float32)
        small = diffusion.small_input(batch["small"], times, keys_of(batch), shape.image_size)

    def denoise(noisy: Grid, levels: jax.Array) -> Grid:
        if method.guidance == 1:
            return diffusion.denoised(shape.prediction, noisy, model(noisy, levels, text, small, execution), levels)
        other = text_of(batch["other_text"], batch["other_words"])
        inputs: tuple[Any, Any, Any, Any] = jax.tree.map(
            lambda *pair: jnp.stack(pair, 1).reshape(-1, *pair[0].shape[1:]),
            (noisy, levels, text, small),
            (noisy, levels, other, small),
        )
        wanted, unwanted = jnp.unstack(model(*inputs, execution).reshape(len(noisy), 2, *noisy.shape[1:]), axis=1)
        return diffusion.denoised(shape.prediction, noisy, unwanted + method.guidance * (wanted - unwanted), levels)

    return denoise


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=2)
def _step(model: UNet, batch: Arrays, noisy: Grid, done: jax.Array, method: Method, execution: Execution) -> Grid:
    noisy = advance(
        denoiser(model, batch, method, execution), noisy, keys_of(batch), done, model.config.schedule, method
    )
    return execution.constrain(noisy, "batch", "side", "side", "colours")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(batch: Arrays, side: int, execution: Execution) -> Grid:
    noise = diffusion.noise_for(keys_of(batch), 1, (0, side, side, 3))
    return execution.constrain(noise, "batch", "side", "side", "colours")


@functools.partial(jax.jit, static_argnums=1)
def _finish(images: Grid, execution: Execution) -> tuple[jax.Array, jax.Array]:
    results = diffusion.to_bytes(images), jnp.isfinite(images).all()
    return jax.lax.with_sharding_constraint(results, execution.sharding())


def sample_stage(
    model: UNet,
    stage: int,
    vectors: Mapping[str, np.ndarray],
    prompts: Sequence[str],
    seeds: Sequence[int],
    small: np.ndarray | None,
    settings: DiffusionSampling,
    execution: Execution,
) -> np.ndarray:
    """An image, in bytes, for each prompt. Up to rounding it depends on its own prompt, seed and `small` alone."""
    method = Method.of(settings, stage)
    side = model.config.image_size
    count = len(prompts)
    length = padded_length(max(map(len, vectors.values())))
    width = model.text_in.weight.shape[0]
    batch_size = batch_size_for(count, TUNING[execution.platform].diffusion_pixels_per_device // side**2, execution)

    def read(indices: np.ndarray) -> HostBatch:
        other = as_batch([vectors[settings.negative] if settings.negative else None] * len(indices), length, width)
        return {
            **as_batch([vectors[prompts[index]] for index in indices], length, width),
            **{f"other_{name}": each for name, each in other.items()},
            "seeds": np.array([(stage, seeds[index]) for index in indices], np.uint32),
            **({} if small is None else {"small": small[indices]}),
        }

    results = []
    with progress("Sampling", -(-count // batch_size) * method.steps) as update, execution.precision():
        for number, batch in enumerate(device_batches(read, count, batch_size, execution)):
            finished = f"{number * batch_size:,} of {counted(count, 'image')} done"
            noisy = _start(batch, side, execution)
            for done in range(method.steps):
                noisy = _step(model, batch, noisy, np.int32(done), method, execution).block_until_ready()
                update(
                    number * method.steps + done + 1, f"stage {stage}, step {done + 1} of {method.steps}; {finished}"
                )
            images, finite = jax.device_get(_finish(noisy, execution))
            if not finite:
                raise InputError(
                    f"Stage {stage} gave values that are not finite.", "Lower --guidance, or train it again."
                )
            results.append(images)
    return np.concatenate(results)[:count]
