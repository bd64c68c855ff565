"""The arithmetic of diffusion, against cases whose answer is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from meshwright.config.load import load_config
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.blocks import GroupNorm
from meshwright.models.imagen.frechet import frechet_distance
from meshwright.models.imagen.sampling import Method, advance, denoiser
from meshwright.models.imagen.unet import Text
from meshwright.training.planner import Planner
from tests.support.references import require
from tests.support.setups import abstract_task
from tests.support.steps import cpus

WEIGHTS, MEANS, VARIANCES = np.array([[0.2, 0.5, 0.3], [-5, 1, 7], [0.64, 1, 0.81]], np.float32)


def exact(noisy, levels):
    """The mean of the clean value, given the noisy one, where each value is drawn from the mixture."""
    with jax.numpy_rank_promotion("allow"):
        noisy, alpha, sigma = (each[..., None] for each in (noisy, *diffusion.scales(levels)))
        spread, offset = alpha**2 * VARIANCES + sigma**2, noisy - alpha * MEANS
        shares = jax.nn.softmax(np.log(WEIGHTS) - offset**2 / spread / 2 - jnp.log(spread) / 2)
        return (shares * (MEANS + alpha * VARIANCES / spread * offset)).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
@pytest.mark.parametrize(("schedule", "prediction"), [("cosine", "noise"), ("linear", "v")])
def test_each_sampler_recovers_a_gaussian_mixture(sampler, schedule, prediction, record_property):
    def denoise(noisy, levels):  # By way of what a network would put out.
        clean, (alpha, sigma) = exact(noisy, levels), diffusion.scales(levels)
        output = diffusion.target(prediction, clean, (noisy - alpha * clean) / sigma, levels)
        return diffusion.denoised(prediction, noisy, output, levels)

    keys, method = jax.random.split(jax.random.key(0), 16), Method(sampler, 250, 1, 0, 0)
    # DDPM's own step loses up to 3.9% of a variance, so it takes many values to keep chance within the rest.
    start = diffusion.noise_for(keys, 1, (16, 96, 96, 3))
    values = np.ravel(
        jax.lax.fori_loop(
            0, 250, lambda done, x: advance(denoise, x, keys, done, schedule, method), start, unroll=False
        )
    )
    weights, means, variances = WEIGHTS, MEANS, VARIANCES
    for _ in range(20):  # Expectation and maximisation.
        shares = weights * np.exp(-((values[:, None] - means) ** 2) / variances / 2) / variances**0.5
        shares /= shares.sum(1, keepdims=True)
        weights, means = shares.mean(0), values @ shares / shares.sum(0)
        variances = (shares * (values[:, None] - means) ** 2).sum(0) / shares.sum(0)
    errors = np.abs(np.array([weights / WEIGHTS, means / MEANS, variances / VARIANCES]) - 1).max(1)
    record_property("errors", errors.tolist())
    assert errors.max() < 0.05


@given(st.integers(0, 100), st.sampled_from([50, 95, 99.5, 100]), st.floats(0.1, 5))
def test_thresholding_divides_by_numpys_percentile(seed, percentile, spread):
    images = np.random.default_rng(seed).normal(0, spread, (2, 4, 4, 3)).astype(np.float32)
    limit = np.maximum(np.percentile(np.abs(images), percentile, (1, 2, 3), keepdims=True), 1)
    found = jax.jit(diffusion.thresholded, static_argnums=1)(images, percentile)
    np.testing.assert_allclose(found, np.clip(images, -limit, limit) / limit, atol=1e-5)


def test_the_linear_schedule_is_ddpms_and_the_cosine_stays_finite():
    alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    np.testing.assert_allclose(
        jax.nn.sigmoid(diffusion.log_snr("linear", jnp.arange(1.0, 1001) / 1000)), alphas, atol=0.012
    )
    np.testing.assert_allclose(diffusion.log_snr("cosine", jnp.array([0, 0.496, 1])), [8.77, 0, -15], atol=0.01)


class Echo:
    """Stands for a U-Net, and puts out the mean of its text."""

    config = abstract_task(load_config("imagen-tiny", {"data.path": "d"})).blueprint.config

    def __call__(self, noisy, levels, text: Text, small, execution):
        return noisy * 0 + text.vectors.mean((1, 2))[:, None, None, None]


def test_guidance_extrapolates_from_the_other_text():
    batch = {"text": jnp.array([[[1.0]], [[2.0]]]), "other_text": jnp.array([[[0.5]], [[-1.0]]])}
    batch |= dict.fromkeys(("words", "other_words"), jnp.ones(2, jnp.int32))
    clean = denoiser(Echo(), batch, Method("ddim", 1, 3, 0, 0), None)(jnp.zeros((2, 1, 1, 3)), jnp.zeros(2))
    np.testing.assert_allclose(clean[:, 0, 0, 0] / -(0.5**0.5), [3 * 1 - 2 * 0.5, 3 * 2 + 2], rtol=1e-5)


@pytest.mark.parametrize(("width", "groups"), [(24, 2), (128, 32)])
def test_group_norm_is_torchs(width, groups):
    torch, random = require("torch"), np.random.default_rng(0)
    x, scale, shift, change = (
        random.normal(1, 1, shape).astype(np.float32) for shape in ((2, 9, width), width, width, (2, 1, 2 * width))
    )
    normed = torch.nn.functional.group_norm(
        torch.tensor(x).mT, groups, torch.tensor(scale), torch.tensor(shift)
    ).mT.numpy()
    found = jax.jit(GroupNorm.__call__)(GroupNorm(scale, shift), x, change)
    np.testing.assert_allclose(found, normed * (1 + change[..., :width]) + change[..., width:], atol=1e-4)


def test_the_frechet_distance_is_the_usual_formulas():
    random = np.random.default_rng(0)
    one, other = random.normal(size=(50, 6)), random.normal(1, 1, (40, 6)) @ random.normal(size=(6, 6))
    first, second = np.cov(one.T), np.cov(other.T)
    spreads = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert frechet_distance(one, other) == pytest.approx(np.square(one.mean(0) - other.mean(0)).sum() + spreads)
    assert frechet_distance(one[:3], one[:3]) == pytest.approx(0, abs=1e-9)


def test_the_base_model_has_the_papers_two_billion_parameters():
    assert abstract_task(load_config("imagen-64", {"data.path": "d"})).num_parameters // 10**9 == 2


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("preset", ["imagen-64", "imagen-256", "imagen-1024"])
def test_the_papers_models_lower_for_accelerators(preset, platform):
    settings = {"data.path": "d", "mesh": "fsdp=4,model=2", "compute.dtype": "bfloat16"}
    task = abstract_task(load_config(preset, settings))
    planner = Planner(task, dataclasses.replace(cpus(8, 2**36), platform=platform.replace("cuda", "gpu")))
    assert "x128x4096xf16" in planner.program(planner.surest()).lower(platform).as_text()
