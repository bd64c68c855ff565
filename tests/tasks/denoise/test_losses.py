"""Each loss, against its paper's equations in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from meshwright.models.imagen import diffusion
from meshwright.models.imagen.config import CASCADES, FromDiffusers, UNetConfig
from meshwright.models.imagen.denoising import denoising_errors, keys_of, min_snr_weights
from meshwright.models.imagen.hub_config import DiffusersUNet, Scheduler
from tests.support import pipelines

RANDOM = np.random.default_rng(0)
BATCH = {
    "pixels": RANDOM.choice(np.array([0, 40, 128, 255], np.uint8), (12, 4, 4, 3)),
    "times": np.stack([np.append(2e-4, np.linspace(0.03, 0.97, 11))] * 2, 1).astype(np.float32),
    "seeds": RANDOM.integers(2**32, size=(12, 2), dtype=np.uint32),
}
IMAGES = BATCH["pixels"] / 127.5 - 1
NOISE = np.float64(diffusion.noise_for(keys_of(BATCH), 1, IMAGES.shape))
TIMES = np.float64(BATCH["times"][:, :1, None, None])


def network(x, told, estimate=0, gain=0.8, xp=np):
    return gain * xp.sin(x + told / 7 + 2 * estimate)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StandIn:
    config: UNetConfig = dataclasses.field(metadata={"static": True})
    gain: float = 0.8

    def __call__(self, x, told, prompt, small, estimate, execution):
        output = network(x, told[:, None, None, None], 0 if estimate is None else estimate, self.gain, jnp)
        return jnp.concatenate([output, jnp.cos(x)], 3) if self.config.diffusers else output


def stand_in(**changes):
    return StandIn(UNetConfig(**CASCADES["imagen-tiny"][0] | changes))


def mean(values):
    return values.mean((1, 2, 3))


def test_the_edm_loss():
    """Karras et al. 2022: equations 7 and 8, and table 1. Our U-Net is told -8 times their c_noise."""
    sigma, data = np.exp(-1.0 + 1.4 * norm.ppf(TIMES)), 0.6
    x = IMAGES + sigma * NOISE
    c_skip = data**2 / (sigma**2 + data**2)
    c_out = sigma * data / np.sqrt(sigma**2 + data**2)
    c_in = 1 / np.sqrt(sigma**2 + data**2)
    denoised = c_skip * x + c_out * network(c_in * x, -8 * np.log(sigma) / 4)
    wanted = mean((sigma**2 + data**2) / (sigma * data) ** 2 * (denoised - IMAGES) ** 2)
    model = stand_in(schedule="edm", edm={"sigma_data": data, "log_sigma_mean": -1.0, "log_sigma_std": 1.4})
    np.testing.assert_allclose(denoising_errors(model, BATCH, None).squared, wanted, rtol=1e-5)


ALPHA = np.cos(np.pi / 2 * (TIMES + 0.008) / 1.008)
SIGMA = np.sqrt(1 - ALPHA**2)
NOISY = ALPHA * IMAGES + SIGMA * NOISE
LEVELS = np.log(ALPHA**2 / SIGMA**2)


@pytest.mark.parametrize("prediction", ["noise", "v", "image"])
def test_min_snr_weighs_the_clean_images_error(prediction):
    """Hang et al. 2023, section 3.4."""
    output = network(NOISY, LEVELS)
    clean = {"noise": (NOISY - SIGMA * output) / ALPHA, "v": ALPHA * NOISY - SIGMA * output, "image": output}
    wanted = mean(np.minimum(np.exp(LEVELS), 5) * (clean[prediction] - IMAGES) ** 2)
    model = stand_in(prediction=prediction)
    errors = denoising_errors(model, BATCH, None)
    np.testing.assert_allclose(errors.squared * min_snr_weights(model, errors.levels, 5), wanted, rtol=1e-5)


def test_self_conditioning():
    """Chen et al. 2022, algorithm 1: half the images get a first estimate, through which no gradient flows."""

    def losses(gain):
        estimate = np.clip(network(NOISY, LEVELS), -1, 1)
        return np.stack([mean((network(NOISY, LEVELS, each, gain) - IMAGES) ** 2) for each in (0, estimate)])

    model = stand_in(prediction="image", self_conditioning=True)
    errors = np.abs(losses(0.8) - np.float64(denoising_errors(model, BATCH, None).squared))
    chosen = errors.argmin(0)
    assert (errors.min(0).max() < 1e-5, 3 <= chosen.sum() <= 9) == (True, True)
    slopes = np.choose(chosen, (losses(0.801) - losses(0.799)) / 0.002)
    gradient = jax.grad(lambda model: denoising_errors(model, BATCH, None).squared.sum())(model).gain
    assert gradient == pytest.approx(slopes.sum(), rel=1e-4)


def test_the_hybrid_loss_of_a_learned_variance():
    """Nichol and Dhariwal 2021, equations 10 to 16, with the decoder of Ho et al. 2020, equation 13."""
    betas = np.linspace(0.01, 0.2, 100)
    t = (TIMES * 100 + 1e-3).astype(int)
    signals = np.cumprod(1 - betas)
    before = np.append(1, signals[:-1])
    posterior = betas * (1 - before) / (1 - signals)
    noisy = signals[t] ** 0.5 * IMAGES + (1 - signals[t]) ** 0.5 * NOISE
    predicted, share = network(noisy, t), (np.cos(noisy) + 1) / 2
    variance = np.exp(share * np.log(betas[t]) + (1 - share) * np.log(posterior[np.maximum(t, 1)]))
    model_mean = (noisy - betas[t] / (1 - signals[t]) ** 0.5 * predicted) / (1 - betas[t]) ** 0.5
    true_mean = (before[t] ** 0.5 * betas[t] * IMAGES + (1 - betas[t]) ** 0.5 * (1 - before[t]) * noisy) / (
        1 - signals[t]
    )
    true_variance = posterior[np.maximum(t, 1)]
    divergence = (
        np.log(variance / true_variance) / 2 + (true_variance + (true_mean - model_mean) ** 2) / variance / 2 - 0.5
    )
    edges = np.where(IMAGES == -1, -np.inf, IMAGES - 1 / 255), np.where(IMAGES == 1, np.inf, IMAGES + 1 / 255)
    lower, upper = (norm.cdf(each, model_mean, variance**0.5) for each in edges)
    bound = 100 * mean(np.where(t == 0, -np.log(np.maximum(upper - lower, 1e-12)), divergence))

    scheduler = Scheduler(num_train_timesteps=100, beta_start=0.01, beta_end=0.2, variance_type="learned_range")
    hub = FromDiffusers(unet=DiffusersUNet(**pipelines.UNETS["if-1"]), scheduler=scheduler)
    model = stand_in(prediction="noise", diffusers=hub)
    errors = denoising_errors(model, BATCH, None)
    np.testing.assert_allclose(errors.squared, mean((predicted - NOISE) ** 2), rtol=1e-5)
    np.testing.assert_allclose(errors.of_variance, 0.001 * bound, rtol=2e-3, atol=1e-6)
    assert jax.grad(lambda model: denoising_errors(model, BATCH, None).of_variance.sum())(model).gain == 0
