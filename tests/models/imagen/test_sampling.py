"""The arithmetic of diffusion, against cases whose answer is known."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from meshwright.config.diffusion import DiffusionSampling
from meshwright.config.load import load_config
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.blocks import GroupNorm
from meshwright.models.imagen.config import CASCADES, UNetConfig
from meshwright.models.imagen.distances import frechet_distance, kernel_distance
from meshwright.models.imagen.samplers import Course, Move
from meshwright.models.imagen.sampling import Bounds, Progress, advance, predict
from meshwright.models.imagen.schedules import log_snr
from meshwright.training.planner import Planner
from tests.support.native import executions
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


def architecture(**changes):
    return UNetConfig(**CASCADES["imagen-tiny"][0] | changes)


@dataclasses.dataclass
class Exact:
    """Stands for a U-Net, and puts out what a perfect one would."""

    config: UNetConfig

    def __call__(self, given, levels, *_):
        noisy = given / diffusion.network_input(self.config, jnp.ones_like(given), levels)
        clean, (alpha, sigma) = exact(noisy, levels), diffusion.scales(levels)
        return diffusion.target(self.config, clean, (noisy - alpha * clean) / sigma, levels)


def sampled(model, moves, start, keep=jnp.asarray):
    keys = jax.random.split(jax.random.key(1), len(start))

    def step(state, numbered):
        move, noise = Move(*numbered[1]), diffusion.noise_for(keys, numbered[0], start.shape)
        return advance(state, predict(model, {}, state, move, None), noise, move, Bounds(), keep), None

    rows = (jnp.arange(len(moves)), np.array(moves, np.float32))
    return jax.lax.scan(step, Progress(start, 0 * start), rows)[0].noisy


COSINE, LINEAR = architecture(prediction="noise"), architecture(schedule="linear")
EDM = architecture(schedule="edm", edm={"sigma_max": 400, "sigma_data": 4})  # The mixture is wider than an image.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings", "steps", "repeats"),
    [
        *((config, {"sampler": sampler}, 250, 1) for config in (COSINE, LINEAR) for sampler in ("ddim", "ddpm")),
        (architecture(prediction="image"), {"sampler": "dpm++"}, 60, 1),
        (EDM, {"sampler": "dpm++"}, 60, 1),
        (EDM, {"sampler": "edm"}, 40, 1),
        (EDM, {"sampler": "edm", "churn": 20, "churn_noise": 1}, 100, 1),
        (LINEAR, {"sampler": "edm"}, 40, 1),
        (LINEAR, {"sampler": "ddim"}, 500, 2),
    ],
)
def test_each_sampler_recovers_a_gaussian_mixture(config, settings, steps, repeats, record_property):
    # DDPM's own step loses up to 3.9% of a variance, so it takes many values to keep chance within the rest.
    start = jax.random.normal(jax.random.key(0), (16, 96, 96, 3))
    moves = Course(config, DiffusionSampling(**settings), steps).moves(repeats=repeats)
    optimised = {"xla_backend_optimization_level": 3}  # Unlike most tests, this one runs longer than it compiles.
    values = np.ravel(jax.jit(lambda start: sampled(Exact(config), moves, start), compiler_options=optimised)(start))
    weights, means, variances = WEIGHTS, MEANS, VARIANCES
    for _ in range(20):  # Expectation and maximisation.
        shares = weights * np.exp(-((values[:, None] - means) ** 2) / variances / 2) / variances**0.5
        shares /= shares.sum(1, keepdims=True)
        weights, means = shares.mean(0), values @ shares / shares.sum(0)
        variances = (shares * (values[:, None] - means) ** 2).sum(0) / shares.sum(0)
    errors = np.abs(np.array([weights / WEIGHTS, means / MEANS, variances / VARIANCES]) - 1).max(1)
    record_property("errors", errors.tolist())
    assert errors.max() < 0.05


@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "dpm++", "edm"])
@pytest.mark.parametrize("steps", [1, 2, 10_000])
def test_any_number_of_steps_gives_finite_moves(sampler, steps):
    assert np.isfinite(Course(COSINE, DiffusionSampling(sampler=sampler), steps).moves(repeats=2)).all()


def test_the_edm_sampler_is_the_papers_second_algorithm():
    def denoise(x, sigma):
        return np.asarray(exact(jnp.float32(x / (1 + sigma**2) ** 0.5), jnp.full(1, -2 * np.log(sigma), jnp.float32)))

    start = jax.random.normal(jax.random.key(0), (1, 8, 8, 3))
    sigmas = [*np.linspace(400 ** (1 / 7), 0.002 ** (1 / 7), 10) ** 7, 0]
    x = np.float64(start) * (1 + 400**2) ** 0.5
    for index, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        raised = sigma * (1.3 if 0.05 <= sigma <= 50 else 1)
        noise = diffusion.noise_for(jax.random.split(jax.random.key(1), 1), max(0, 2 * index - 1), start.shape)
        x = x + (raised**2 - sigma**2) ** 0.5 * 1.1 * np.float64(noise)
        slope = (x - denoise(x, raised)) / raised
        euler = x + (following - raised) * slope
        x = (
            x + (following - raised) * (slope + (euler - denoise(euler, following)) / following) / 2
            if following
            else euler
        )
    moves = Course(EDM, DiffusionSampling(sampler="edm", churn=3, churn_noise=1.1), 10).moves()
    np.testing.assert_allclose(sampled(Exact(EDM), moves, start), x, atol=2e-3)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "dpm++", "edm"])
def test_known_pixels_stay_on_their_forward_process(sampler):
    """Halfway through, they are as noisy as the level says, so the U-Net sees nothing odd in them."""
    moves = Course(LINEAR, DiffusionSampling(sampler=sampler, churn=5, churn_noise=1), 10).moves(0.8, repeats=2)
    known = jnp.full((1, 128, 128, 3), 0.7)
    levels = [jnp.full(1, moves[index].level, jnp.float32) for index in (0, 9)]
    start = diffusion.noised(known, jax.random.normal(jax.random.key(0), known.shape), levels[0])
    halfway = sampled(Exact(LINEAR), moves[:9], start, lambda _: known)
    alpha, sigma = (each.item() for each in diffusion.scales(levels[1]))
    assert (halfway.mean(), halfway.std()) == pytest.approx((0.7 * alpha, sigma), abs=0.015)


@given(st.integers(0, 100), st.sampled_from([50, 95, 99.5, 100]), st.floats(0.1, 5))
def test_thresholding_divides_by_numpys_percentile(seed, percentile, spread):
    images = np.random.default_rng(seed).normal(0, spread, (2, 4, 4, 3)).astype(np.float32)
    limit = np.maximum(np.percentile(np.abs(images), percentile, (1, 2, 3), keepdims=True), 1)
    found = jax.jit(diffusion.thresholded, static_argnums=1)(images, percentile)
    np.testing.assert_allclose(found, np.clip(images, -limit, limit) / limit, atol=1e-5)


def test_the_linear_schedule_is_ddpms_and_the_cosine_stays_finite():
    alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    np.testing.assert_allclose(jax.nn.sigmoid(log_snr("linear", jnp.arange(1.0, 1001) / 1000)), alphas, atol=0.012)
    np.testing.assert_allclose(log_snr("cosine", jnp.array([0, 0.496, 1])), [8.77, 0, -15], atol=0.01)


class Echo:
    """Stands for a U-Net, and puts out the mean of its text."""

    config = architecture()

    def __call__(self, noisy, levels, text, *_):
        return noisy * 0 + text.vectors.mean((1, 2))[:, None, None, None]


def test_guidance_extrapolates_from_the_other_text():
    batch = {"text": jnp.array([[[1.0]], [[2.0]]]), "other_text": jnp.array([[[0.5]], [[-1.0]]])}
    batch |= dict.fromkeys(("words", "other_words"), jnp.ones(2, jnp.int32))
    state = Progress(*jnp.zeros((2, 2, 1, 1, 3)))
    clean = predict(Echo(), batch | {"guidance": jnp.full(2, 3.0)}, state, Move(0.0, 0.0, 0, 0), None).clean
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
    norm = dataclasses.replace(GroupNorm.blueprint(width, activation=None), weight=scale, bias=shift)
    for execution in executions():
        found = jax.jit(GroupNorm.__call__, static_argnums=2)(norm, x, execution, change)
        np.testing.assert_allclose(found, normed * (1 + change[..., :width]) + change[..., width:], atol=1e-4)


def test_the_frechet_distance_is_the_usual_formulas():
    random = np.random.default_rng(0)
    one, other = random.normal(size=(50, 6)), random.normal(1, 1, (40, 6)) @ random.normal(size=(6, 6))
    first, second = np.cov(one.T), np.cov(other.T)
    spreads = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert frechet_distance(one, other) == pytest.approx(np.square(one.mean(0) - other.mean(0)).sum() + spreads)
    assert frechet_distance(one[:3], one[:3]) == pytest.approx(0, abs=1e-9)


def test_the_kernel_distance_is_the_unbiased_estimate():
    kernel = require("sklearn.metrics.pairwise").polynomial_kernel
    random = np.random.default_rng(0)
    one, other = random.normal(size=(2100, 6)), random.normal(0.5, 1, (40, 6))
    within = sum(kernel(each)[~np.eye(len(each), dtype=bool)].mean() for each in (one, other))
    assert kernel_distance(one, other) == pytest.approx(within - 2 * kernel(one, other).mean())
    assert abs(kernel_distance(one[:1000], one[1000:])) < 0.02 < kernel_distance(one, other) / 10


@pytest.mark.parametrize(
    ("preset", "stage", "size"),
    [("imagen-64", 1, 2e9), *((f"imagen-{size}m", stage, size * 1e6) for size in (30, 300) for stage in (1, 2))],
)
def test_the_presets_have_about_their_parameters(preset, stage, size):
    task = abstract_task(load_config(preset, {"data.path": "d", "stage": stage}))
    assert task.num_parameters == pytest.approx(size, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("preset", ["imagen-64", "imagen-256", "imagen-1024"])
def test_the_papers_models_lower_for_accelerators(preset, platform):
    settings = {"data.path": "d", "mesh": "fsdp=4,model=2", "compute.dtype": "bfloat16"}
    task = abstract_task(load_config(preset, settings))
    planner = Planner(task, dataclasses.replace(cpus(8, 2**36), platform=platform.replace("cuda", "gpu")))
    assert "x128x4096xf16" in planner.program(planner.surest()).lower(platform).as_text()


@pytest.mark.slow
def test_splash_attention_lowers_for_a_tpu():
    task = abstract_task(load_config("imagen-30m", {"data.path": "d", "mesh": "fsdp=4,model=2"}))
    planner = Planner(task, dataclasses.replace(cpus(8, 2**36), platform="tpu", kind="TPU v4"))
    assert "tpu_custom_call" in planner.program(planner.surest()).lower("tpu").as_text()
