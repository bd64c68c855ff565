"""Grouped products and the dispatch of tokens, against every expert run on every token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.kernels.dispatch import through_experts
from meshwright.kernels.grouped import grouped_matmul, times_frozen
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.support.native import executions


def on(shape=MeshShape(), **options):  # noqa: B008
    return Execution(build_mesh(shape, jax.devices("cpu")[: shape.num_devices]), **options)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@functools.cache
def product_and_gradients(path):
    execution = executions()[0] if path == "native" else on(platform="tpu" if path == "ragged" else "gpu")

    def both(rows, matrices, counts, pull):
        product, backward = jax.vjp(lambda *operands: grouped_matmul(*operands, counts, execution), rows, matrices)
        return product, *backward(pull)

    return jax.jit(both)


@pytest.mark.parametrize("num_rows", [3, 200])
@pytest.mark.parametrize("path", ["native", "tiles", "ragged"])
@given(cuts=st.lists(st.floats(0, 1), min_size=5, max_size=5))
def test_any_groups_with_empty_ones_and_rows_left_over(path, num_rows, cuts):
    rows, matrices, pull = normal((num_rows, 19), (5, 19, 37), (num_rows, 37))
    ends = (np.sort(cuts) * num_rows).astype(np.int32)
    owns = np.searchsorted(ends, np.arange(num_rows), side="right")[:, None] == np.arange(5)
    expected = (
        np.einsum("re,ri,eio->ro", owns, rows, matrices),
        np.einsum("re,ro,eio->ri", owns, pull, matrices),
        np.einsum("re,ri,ro->eio", owns, rows, pull),
    )
    found = product_and_gradients(path)(rows, matrices, np.diff(ends, prepend=np.int32(0)), pull)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("counts", [[0, 0, 0, 0, 0], [40, 41, 39, 40, 40], [3, 190, 0, 1, 2]])
def test_frozen_matrices_take_their_rows_in_turns_and_are_not_copied(counts):
    rows, matrices, pull = normal((200, 19), (5, 19, 37), (200, 37))
    counts = np.array(counts, np.int32)

    def product(rows):
        return times_frozen(jnp.asarray(rows), jnp.asarray(matrices).__getitem__, counts, on(platform="gpu"))

    found, backward = jax.vjp(jax.jit(product), rows)
    expected = product_and_gradients("tiles")(rows, matrices, counts, pull)
    np.testing.assert_allclose(found, expected[0], atol=1e-4)
    np.testing.assert_allclose(backward(pull)[0], expected[1], atol=1e-4)
    assert set(re.findall(r"f32\[(\d+),19,37\]", str(jax.make_jaxpr(product)(rows)))) == {"5"}


@pytest.mark.parametrize("num_rows", [8, 16384])
def test_the_arithmetic_of_tiles_follows_the_rows_and_not_the_experts(num_rows):
    def flops(num_experts):
        shapes = ((num_rows, 256), "float32"), ((num_experts, 256, 256), "float32"), ((num_experts,), "int32")
        product = jax.jit(functools.partial(grouped_matmul, execution=on()))
        return product.lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).cost_analysis()["flops"]

    assert flops(64) < 1.1 * flops(8) < 2 * (2 * num_rows * 256 * 256)


@pytest.mark.parametrize("shape", [MeshShape(), MeshShape(fsdp=2, expert=4)], ids=str)
def test_no_token_is_dropped_even_if_all_choose_the_experts_of_one_device(shape):
    execution = on(shape)
    x, matrices, shares, preferences = normal((8, 16, 12), (8, 12, 12), (8, 16, 2), (8, 16, 8))

    def ours(x, matrices, shares, choices):
        def run(matrices, rows, counts):
            return jnp.tanh(grouped_matmul(rows, matrices, counts, execution)) + 1

        spec = jax.P("expert" if shape.expert > 1 else None)
        return jnp.sin(through_experts(run, matrices, spec, x, choices, shares, 8, execution)).sum()

    def plain(x, matrices, shares, choices):
        outputs = jnp.tanh(jnp.einsum("bsi,bskio->bsko", x, matrices[choices])) + 1
        return jnp.sin((outputs * shares[..., None]).sum(2)).sum()

    ours, plain = (jax.jit(jax.value_and_grad(each, (0, 1, 2))) for each in (ours, plain))
    for favour in (0, 1, 100):
        choices = np.argsort(-preferences - favour * np.isin(np.arange(8), [2, 3]))[..., :2].astype(np.int32)
        found, expected = (jax.tree.leaves(each(x, matrices, shares, choices)) for each in (ours, plain))
        for mine, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(mine, theirs, atol=2e-4)


def test_counts_that_overrun_the_rows_are_refused_by_the_native_kernel():
    execution, _ = executions()
    with pytest.raises(jax.errors.JaxRuntimeError, match="requires"):
        jax.block_until_ready(grouped_matmul(*normal((4, 8), (2, 8, 8)), np.array([3, 2], np.int32), execution))
