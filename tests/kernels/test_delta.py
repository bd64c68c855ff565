"""The recurrent layers' kernels: the delta rule against its definition, and the native convolution against XLA's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.kernels import delta, taps
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Axis, Execution
from tests.support.native import executions

HEADS, KEY, VALUE, LENGTH = 3, 7, 70, 150


def one_device():
    return Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]))


def random_tokens():
    random = np.random.default_rng(0)
    query, key, value = (random.standard_normal((LENGTH, HEADS, each), np.float32) for each in (KEY, KEY, VALUE))
    gates = random.random((2, LENGTH, HEADS, 1), np.float32)
    rates = np.array([0.01, 0.3, 30], np.float32)[:, None]  # From a long memory to none.
    return delta.DeltaInputs(
        query, key / np.linalg.norm(key, axis=-1, keepdims=True), value, -rates * gates[0], gates[1]
    )


@jax.jit
def by_token(tokens, starts):
    def step(state, inputs):
        return delta.token_step(jnp.where(inputs[1], 0, state), inputs[0])

    return jax.lax.scan(step, jnp.zeros((HEADS, KEY, VALUE)), (tokens, starts))[1]


def by_chunk(tokens, starts, execution=None):
    rows = jax.tree.map(lambda each: each[None], tokens)
    return delta.over_sequences(rows, jnp.cumsum(starts, dtype=jnp.int32)[None], execution or one_device())[0]


def natively(tokens, starts):
    return by_chunk(tokens, starts, executions()[0])


@functools.cache
def with_gradients(function):
    def both(tokens, starts):
        out, backward = jax.vjp(lambda tokens: function(tokens, starts), tokens)
        return out, *backward(tokens.value[::-1])[0]

    return jax.jit(both)


@pytest.mark.parametrize("kernel", [by_chunk, natively])
@given(places=st.sets(st.integers(0, LENGTH - 1) | st.sampled_from([63, 64, 65, 128]), max_size=6))
def test_whole_sequences_have_its_values_and_gradients_wherever_texts_start(kernel, places):
    starts = np.isin(np.arange(LENGTH), list(places))
    found, expected = (with_gradients(each)(random_tokens(), starts) for each in (kernel, by_token))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@functools.cache
def engine_step(is_native):
    execution = executions()[0] if is_native else one_device()
    return jax.jit(functools.partial(delta.engine_step, split=Axis("heads", HEADS), execution=execution))


@pytest.mark.parametrize("is_native", [False, True], ids=["plain", "native"])
@given(cut=st.integers(1, 99), other_cut=st.integers(101, LENGTH - 1))
def test_the_engine_carries_two_states_from_step_to_step_and_leaves_the_rest(is_native, cut, other_cut):
    tokens = random_tokens()
    expected = by_token(tokens, np.arange(LENGTH) == 100)
    states = np.full((4, HEADS, KEY, VALUE), 7, np.float32)
    steps = (
        [(0, cut, -1, 2), (100, other_cut - 100, -1, 0), (0, 0, 0, 0)],
        [(cut, 100 - cut, 2, 3), (other_cut, LENGTH - other_cut, 0, 0), (0, 0, 0, 0)],
    )
    out, first_states = engine_step(is_native)(tokens, states, np.array(steps[0], np.int32))
    rest, states = engine_step(is_native)(tokens, first_states, np.array(steps[1], np.int32))
    np.testing.assert_allclose(out + rest, expected, atol=2e-4)
    np.testing.assert_array_equal(states[1:3], [np.full_like(states[1], 7), first_states[2]])


@pytest.mark.parametrize(("num_taps", "width"), [(2, 5), (4, 531)])
def test_the_native_convolution_and_its_gradients(num_taps, width):
    random = np.random.default_rng(0)
    x, pull = random.standard_normal((2, 3, 21, width), np.float32)
    weights = random.standard_normal((num_taps, width), np.float32)
    segments = (random.random((3, 21)) < 0.3).cumsum(1, dtype=np.int32)

    def both(execution):
        out, backward = jax.vjp(lambda *each: taps.convolve(*each, jnp.asarray(segments), execution), x, weights)
        return out, *backward(pull)

    for ours, theirs in zip(*(jax.jit(both, static_argnums=0)(each) for each in executions()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
