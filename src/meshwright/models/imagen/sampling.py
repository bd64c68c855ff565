"""Samples images with one stage, on any mesh."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.denoising import keys_of, prompt_of
from meshwright.models.imagen.prompts import ReadPrompts
from meshwright.models.imagen.samplers import Course, Move
from meshwright.models.imagen.unet import UNet
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution

_NO_SIGNAL = -14.0
# Told of each move: how many are done, of how many, and a function that gives a guess at the images under way.
Watch = Callable[[int, int, Callable[[], np.ndarray]], None]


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


class Bounds(NamedTuple):
    """What keeps a predicted image in range: a percentile's value, which is `most` at most, or else `most` itself."""

    percentile: float = 0.0
    most: float = np.inf

    @classmethod
    def of(cls, config: UNetConfig, method: Method) -> "Bounds":
        if not config.diffusers:
            return cls(method.threshold)
        scheduler = config.diffusers.scheduler
        if method.threshold:
            most = scheduler.sample_max_value if scheduler.thresholding else np.inf
            return cls(method.threshold if most > 1 else 0.0, most)
        clips = scheduler.clip_sample and method.sampler in ("ddim", "ddpm")
        return cls(0.0, scheduler.clip_sample_range if clips else np.inf)

    def applied(self, images: Grid) -> Grid:
        if self.percentile:
            return diffusion.thresholded(images, self.percentile, self.most)
        return jnp.clip(images, -self.most, self.most)


class Canvas(NamedTuple):
    """An image to start from, at a stage's size."""

    pixels: np.ndarray
    kept: np.ndarray  # Whether each pixel is to stay as it is.
    strength: float


class Progress(NamedTuple):
    noisy: Grid
    last: Grid  # The latest clean image.


class Denoised(NamedTuple):
    clean: Grid
    deviation: jax.Array  # Of the noise to add.


def advance(
    state: Progress,
    predicted: Denoised,
    noise: Grid,
    move: Move,
    bounds: Bounds,
    keep: Callable[[Grid], Grid] = jnp.asarray,
) -> Progress:
    """`keep` puts the pixels that are known into a predicted image. Every sampler then takes those along exactly."""
    clean = keep(bounds.applied(predicted.clean))
    noisy = (
        move.noisy * state.noisy
        + move.clean * clean
        + move.unclipped * keep(predicted.clean)
        + move.last * state.last
        + predicted.deviation * noise
    )
    return Progress(noisy, jnp.where(move.is_remembered > 0, clean, state.last))


def predict(model: UNet, batch: Arrays, state: Progress, move: Move, execution: Execution) -> Denoised:
    """With classifier-free guidance, each image is followed by a copy that has the `other` prompt."""
    config = model.config
    count = len(state.noisy)
    levels = jnp.full(count, move.level)
    small = None
    if config.small_size:
        small = diffusion.small_input(config, batch["small"], batch["noise_level"], keys_of(batch), config.image_size)

    def inputs(prefix: str) -> tuple[Any, ...]:
        noisy = diffusion.network_input(config, state.noisy, levels)
        return noisy, jnp.full(count, move.time), prompt_of(batch, prefix), small, jnp.clip(state.last, -1, 1)

    if "guidance" in batch:
        paired = jax.tree.map(
            lambda *pair: jnp.stack(pair, 1).reshape(-1, *pair[0].shape[1:]), inputs(""), inputs("other_")
        )
        both = model(*paired, execution)  # type: ignore[call-arg]
        wanted, unwanted = jnp.unstack(both.reshape(count, 2, *both.shape[1:]), axis=1)
        output = unwanted + batch["guidance"][:, None, None, None] * (wanted - unwanted)
    else:
        output = wanted = model(*inputs(""), execution)  # type: ignore[call-arg]
    clean = diffusion.denoised(config, state.noisy, output[..., : config.channels], levels)
    return Denoised(clean, _deviation(config, move, wanted[..., config.channels :]))


def _deviation(config: UNetConfig, move: Move, variance: jax.Array) -> jax.Array:
    if not (config.diffusers and config.diffusers.scheduler.learns_variance):
        return jnp.asarray(move.noise)
    if config.diffusers.scheduler.variance_type == "learned":
        learned = jnp.sqrt(jnp.maximum(variance, 0))
    else:  # Nichol and Dhariwal 2021, equation 15.
        share = (variance + 1) / 2
        learned = jnp.exp(share * jnp.log(move.most_noise + 1e-20) + (1 - share) * jnp.log(move.noise + 1e-20))
    return jnp.where(move.most_noise > 0, learned, move.noise)


def _placed(state: Progress, execution: Execution) -> Progress:
    return Progress(*(execution.constrain(each, "batch", "side", "side", "colours") for each in state))


@functools.partial(jax.jit, static_argnames=("percentile", "execution"), donate_argnames="state")
def _step(
    model: UNet,
    batch: Arrays,
    state: Progress,
    row: jax.Array,
    number: jax.Array,
    percentile: float,
    most: float,
    execution: Execution,
) -> Progress:
    def keep(images: Grid) -> Grid:
        return jnp.where(batch["kept"][..., None], diffusion.from_bytes(batch["start"], images.shape[3]), images)

    move = Move(*row)
    bounds = Bounds(percentile, most)
    noise = diffusion.noise_for(keys_of(batch), 2 + number, state.noisy.shape)
    return _placed(advance(state, predict(model, batch, state, move, execution), noise, move, bounds, keep), execution)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _start(batch: Arrays, level: jax.Array, channels: int, execution: Execution) -> Progress:
    start = diffusion.from_bytes(batch["start"], channels)
    noise = diffusion.noise_for(keys_of(batch), 1, start.shape)
    noisy = diffusion.noised(start, noise, jnp.full(len(start), level))
    return _placed(Progress(jnp.where(batch["seen"][..., None], noisy, noise), jnp.zeros_like(noise)), execution)


@functools.partial(jax.jit, static_argnums=1)
def _as_bytes(images: Grid, execution: Execution) -> tuple[jax.Array, jax.Array]:
    results = diffusion.to_bytes(images), jnp.isfinite(images).all()
    return jax.lax.with_sharding_constraint(results, execution.sharding())


def most_at_once(side: int, execution: Execution) -> int:
    """On one device."""
    return max(1, TUNING[execution.platform].diffusion_pixels_per_device // side**2)


def moves_for(config: UNetConfig, stage: int, settings: DiffusionSampling, canvas: Canvas | None) -> list[Move]:
    course = Course(config, settings, Method.of(settings, stage).steps)
    return course.moves(canvas.strength, settings.resample if canvas.kept.any() else 1) if canvas else course.moves()


def caution(config: UNetConfig, stage: int, settings: DiffusionSampling) -> str | None:
    """About settings that do as they do in diffusers, and give poor images."""
    if not config.diffusers:
        return None
    method = Method.of(settings, stage)
    first = moves_for(config, stage, settings, None)[0]
    count = config.diffusers.scheduler.num_train_timesteps
    if method.steps >= 20 and first.time < 0.9 * count and method.sampler in ("ddim", "ddpm"):
        return (
            f"{method.steps:,} steps start at timestep {first.time:,.0f} of {count:,}. Choose a number that divides it."
        )
    if method.sampler == "ddpm" and config.diffusers.scheduler.has_large_variance and method.steps < min(50, count):
        return f"{method.steps} steps of ddpm leave noise in the images. Take 100 or more, or use --sampler dpm++"
    if first.level < _NO_SIGNAL and config.prediction == "noise" and Bounds.of(config, method) == Bounds():
        return f"On this schedule, {method.sampler} magnifies the first step's error. Add --set samples.threshold=95"
    return None


@dataclass(frozen=True)
class StageSampler:
    model: UNet
    stage: int
    read_prompts: ReadPrompts
    settings: DiffusionSampling
    execution: Execution

    def sample(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        small: np.ndarray | None = None,
        canvas: Canvas | None = None,
        batch_size: int | None = None,
        watch: Watch | None = None,
    ) -> np.ndarray:
        """An image, in bytes, for each prompt. Up to rounding it depends on its own prompt, seed and `small` alone."""
        config = self.model.config
        execution = self.execution
        count = len(prompts)
        batch_size = batch_size or batch_size_for(count, most_at_once(config.image_size, execution), execution)
        bounds = Bounds.of(config, Method.of(self.settings, self.stage))
        moves = np.array(moves_for(config, self.stage, self.settings, canvas), np.float32)
        total = -(-count // batch_size) * len(moves)
        read = functools.partial(self._batch, prompts, seeds, small, canvas)

        results: list[np.ndarray] = []

        def so_far() -> np.ndarray:
            return np.concatenate([*results, jax.device_get(_as_bytes(state.last, execution)[0])])[:count]

        with progress("Sampling", total, quiet=watch is not None) as update, execution.precision():
            for batch in device_batches(read, count, batch_size, execution):
                finished = f"{len(results) * batch_size:,} of {counted(count, 'image')} done"
                state = _start(batch, moves[0, 0], config.channels, execution)
                for number, row in enumerate(moves):
                    state = _step(self.model, batch, state, row, np.int32(number), *bounds, execution)
                    state.noisy.block_until_ready()
                    done = len(results) * len(moves) + number + 1
                    update(done, f"stage {self.stage}, step {number + 1} of {len(moves)}; {finished}")
                    if watch:
                        watch(done, total, so_far)
                images, finite = jax.device_get(_as_bytes(state.noisy, execution))
                if not finite:
                    raise InputError(
                        f"Stage {self.stage} gave values that are not finite.", "Lower --guidance, or train it again."
                    )
                results.append(images)
        return np.concatenate(results)[:count]

    def _batch(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        small: np.ndarray | None,
        canvas: Canvas | None,
        indices: np.ndarray,
    ) -> HostBatch:
        """Its form is the same with and without a canvas, so one program serves both."""
        method = Method.of(self.settings, self.stage)
        side = self.model.config.image_size
        count = len(indices)
        canvas = canvas or Canvas(np.zeros((side, side, 3), np.uint8), np.zeros((side, side), bool), 1.0)
        batch = self.read_prompts([prompts[index] for index in indices])
        if batch and method.guidance != 1:
            other = self.read_prompts([self.settings.negative or None] * count)
            batch |= {f"other_{name}": each for name, each in other.items()}
            batch["guidance"] = np.full(count, method.guidance, np.float32)
        if small is not None:
            batch["small"] = small[indices]
            batch["noise_level"] = np.full(count, method.noise_level, np.float32)
        return batch | {
            "seeds": np.array([(self.stage, seeds[index]) for index in indices], np.uint32),
            "start": np.stack([canvas.pixels] * count),
            "kept": np.stack([canvas.kept] * count),
            "seen": np.stack([canvas.kept | (canvas.strength < 1)] * count),
        }
