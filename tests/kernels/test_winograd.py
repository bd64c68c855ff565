import jax
import numpy as np
import pytest

from meshwright.kernels import winograd


def plain(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@pytest.mark.parametrize(("batch", "side", "inputs", "outputs"), [(1, 2, 1, 3), (3, 10, 24, 16)])
def test_it_is_xlas_convolution_with_its_gradients(batch, side, inputs, outputs):
    random = np.random.default_rng(0)
    shapes = (batch, side, side, inputs), (3, 3, inputs, outputs), (batch, side, side, outputs)

    @jax.jit
    def both(x, kernel, after):
        results = (jax.vjp(each, x, kernel) for each in (winograd.convolve, plain))
        return [(output, *backward(after)) for output, backward in results]

    for found, expected in zip(*both(*(random.standard_normal(each, np.float32) for each in shapes)), strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-6 * np.abs(expected).max())
