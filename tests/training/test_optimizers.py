"""Muon, and moments in 16 and 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.config.run import OptimizerConfig
from meshwright.nn.weights import Weight, bytes_per_device, initialise
from meshwright.parallel.sharding import Axis
from meshwright.store.weight_source import one_device_mesh
from meshwright.training.moments import widened
from meshwright.training.optimizer import Optimizer
from tests.support.references import require

MATRIX = Weight((Axis("embed", 24), Axis("mlp", 128)))


def descend(specs, gradient_at, num_steps, **settings):
    """The weights, from zero, and the state."""
    optimizer = Optimizer(OptimizerConfig(clip_norm=0, **settings), specs)

    def step(done, both):
        return optimizer.update(*both, gradient_at(done), done, jnp.float32(0.01))[:2]

    start = tuple(initialise(each, one_device_mesh(), 0) for each in (specs, optimizer.state))
    return jax.device_get(jax.lax.fori_loop(0, num_steps, step, start))


def noise(done, shape=MATRIX.shape):
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), done), shape)


def test_muon_follows_torch_for_each_experts_matrix_and_leaves_tables_to_adam():
    torch = require("torch")
    specs = {
        "experts": Weight((Axis("experts", 2), Axis("embed", 20), Axis("mlp", 7))),
        "embedding": Weight((Axis("vocab", 9), Axis("embed", 7)), table=True),
    }
    weights, state = descend(specs, lambda done: {k: noise(done, v.shape) for k, v in specs.items()}, 5, name="muon")
    assert state.keys() == {"mu.experts", "mu.embedding", "nu.embedding"}

    def follow(kind, shape, pick, **options):
        parameter = torch.zeros(shape)[pick].clone()
        peer = kind([parameter], lr=0.01, weight_decay=0, **options)
        for done in range(5):
            parameter.grad = torch.tensor(np.array(noise(done, shape)[pick]))
            peer.step()
        return parameter.numpy()

    np.testing.assert_allclose(weights["embedding"], follow(torch.optim.AdamW, (9, 7), ...), atol=1e-6)
    theirs = follow(torch.optim.Muon, (2, 20, 7), 1, adjust_lr_fn="match_rms_adamw")  # It computes in bfloat16.
    assert np.linalg.norm(weights["experts"][1] - theirs) < 0.03 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "moments", "bound"), [("adamw", "bfloat16", 0.03), ("adamw", "int8", 0.1), ("muon", "int8", 0.08)]
)
def test_narrow_moments_follow_float32_for_gradients_of_any_size(name, moments, bound):
    sizes = 10 ** np.linspace(-6, 0, 128, dtype=np.float32)[None] if name == "adamw" else 1.0

    def gradient_at(done):
        return {"w": (noise(done) + 0.3) * sizes}

    (exact, _), (narrow, _) = (
        descend({"w": MATRIX}, gradient_at, 300, name=name, moments=each) for each in ("float32", moments)
    )
    errors = np.linalg.norm(narrow["w"] - exact["w"], axis=0) / np.linalg.norm(exact["w"], axis=0)
    assert errors[-40:].max() < bound  # Within a hundredth of their block's largest.
    assert errors.max() < 10 * bound


@pytest.mark.parametrize("moments", ["bfloat16", "int8"])
def test_the_second_moment_decays_by_steps_that_rounding_to_the_nearest_would_undo(moments):
    def gradient_at(done):
        return {"w": jnp.where(done == 0, noise(done), 0).at[:, 0].set(1)}  # One column keeps each block's scale up.

    _, state = descend({"w": MATRIX}, gradient_at, 1001, moments=moments)
    nu = widened({name.removesuffix(".w"): jnp.asarray(each) for name, each in state.items()})["nu"]
    assert nu[:, 1:].mean() == pytest.approx(1e-3 * 0.999**1000 * np.square(noise(0))[:, 1:].mean(), rel=0.05)


def test_the_state_takes_a_half_and_about_a_quarter():
    def size(**settings):
        return (
            bytes_per_device(Optimizer(OptimizerConfig(**settings), {"w": MATRIX}).state, {}, "float32") / MATRIX.size
        )

    assert [size(), size(moments="bfloat16"), size(moments="int8"), size(name="muon")] == [8, 4, 2.0625, 4]
