import jax.numpy as jnp
import numpy as np

from meshwright.nn.rotary import Rotary


def test_bfloat16_keeps_position_8191():
    rotary = Rotary(64)
    x = jnp.asarray(np.repeat([1.0, 0.0], 32).reshape(1, 1, 1, 64), jnp.bfloat16)
    turned = rotary(x, rotary.angles(jnp.array([[8191]])))
    radians = 8191 * 10_000.0 ** (-np.arange(32) / 32)
    assert turned.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        np.asarray(turned, np.float64).ravel(), np.r_[np.cos(radians), np.sin(radians)], atol=5e-3
    )
