"""Each fast kernel against the plain one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.kernels.attention import attend, blockwise, cudnn, plain, splash
from meshwright.kernels.attention.plain import Pattern
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution

KERNELS = {
    "plain": plain.attend,
    "blockwise in turn": functools.partial(blockwise.attend, in_turn=True),
    "blockwise at once": functools.partial(blockwise.attend, in_turn=False),
    "cudnn's call, unfused": functools.partial(cudnn.attend, implementation="xla"),
    "splash, interpreted": functools.partial(splash.attend, interpret=True),
}


def inputs(seq, dim, batch=2, heads=4, kv_heads=2, dtype=np.float32):
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal((batch, seq, each, dim)) for each in (heads, kv_heads, kv_heads, heads)]
    arrays[0] *= dim**-0.5
    return [each.astype(dtype) for each in arrays], (generator.random((batch, seq)) < 0.02).cumsum(1, dtype=np.int32)


def with_gradients(kernel, arrays, segments, pattern):
    def run(query, key, value, cotangent):
        out, pull = jax.vjp(lambda *each: kernel(*each, jnp.asarray(segments), pattern), query, key, value)
        return out, *pull(cotangent)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # JAX's own kernels rely on both.
        return [np.asarray(each, np.float32) for each in jax.jit(run)(*arrays)]


def assert_like_plain(kernel, arrays, segments, pattern, tolerance=1e-4):
    expected = with_gradients(plain.attend, [each.astype(np.float32) for each in arrays], segments, pattern)
    for got, wanted in zip(with_gradients(kernel, arrays, segments, pattern), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "seq", "dim", "pattern"),
    [
        ("blockwise in turn", 301, 8, Pattern()),
        ("blockwise in turn", 301, 8, Pattern(window=40, soft_cap=1.5)),
        ("blockwise at once", 301, 8, Pattern(window=130)),
        ("cudnn's call, unfused", 64, 8, Pattern(window=9)),
        ("splash, interpreted", 256, 256, Pattern()),
        ("splash, interpreted", 256, 64, Pattern(window=40, soft_cap=1.5)),
    ],
)
def test_values_and_gradients(name, seq, dim, pattern):
    assert_like_plain(KERNELS[name], *inputs(seq, dim), pattern)


@pytest.mark.parametrize("name", ["blockwise in turn", "splash, interpreted"])
def test_sinks_and_their_gradients(name):
    (query, key, value, pull), segments = inputs(128, 64)

    def run(kernel):
        def total(query, key, value, sinks):
            return (kernel(query, key, value, jnp.asarray(segments), Pattern(window=9), sinks=sinks) * pull).sum()

        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jax.jit(jax.grad(total, (0, 1, 2, 3)))(query, key, value, np.float32([-3, 0, 1, 4]))

    for found, expected in zip(run(KERNELS[name]), run(plain.attend), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", KERNELS)
def test_a_window_of_four_shows_four_keys(name):
    # With equal scores and one-hot values, a query's output marks the keys that it sees.
    zeros, values = np.zeros((1, 256, 1, 256), np.float32), np.eye(256, dtype=np.float32)[None, :, None]
    seen = with_gradients(
        KERNELS[name], [zeros, zeros, values, zeros], np.zeros((1, 256), np.int32), Pattern(window=4)
    )[0]
    np.testing.assert_array_equal(seen[0, :, 0] > 0, np.tri(256) - np.tri(256, k=-4))


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (6, 3), (4, 1)])
def test_heads_that_do_not_divide_over_the_mesh(heads, kv_heads):
    execution = Execution(build_mesh(MeshShape(2, 2, 2), jax.devices("cpu")))
    assert_like_plain(functools.partial(attend, execution=execution), *inputs(24, 8, 4, heads, kv_heads), Pattern())


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "pattern"), [(64, Pattern()), (128, Pattern(window=40))])
def test_cudnn(dim, pattern):
    assert_like_plain(cudnn.attend, *inputs(256, dim, dtype=jnp.bfloat16), pattern, tolerance=0.08)
