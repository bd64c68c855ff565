"""Each native kernel against its plain version, at odd sizes; and what each refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from meshwright.config.run import OptimizerConfig
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.kernels import native
from meshwright.kernels.attention import attend, paged, plain
from meshwright.kernels.attention.bidirectional import attend_all, attend_fused
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.group_norm import group_norm
from meshwright.kernels.products import add_outer_products, matmul
from meshwright.kernels.quantised import quantise, restored
from meshwright.kernels.winograd import convolve_with_bias
from meshwright.nn.attention import Attention
from meshwright.nn.head import Head, ZLoss
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import Copies, Weight
from meshwright.parallel.sharding import Axis
from meshwright.training.optimizer import Optimizer
from tests.support.native import executions

PATTERNS = st.builds(Pattern, st.sampled_from([None, 1, 7, 50]), st.sampled_from([None, 1.5, 30.0]))
REFUSALS = (jax.errors.JaxRuntimeError, ValueError)  # By whether JAX has called that program before.
FEW = settings(max_examples=12)


def normal(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(got, wanted, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(1, np.abs(theirs).max()), equal_nan=False)


def with_gradients(function, cotangent, *arrays):
    def run(*arrays):
        out, pull = jax.vjp(function, *arrays)
        return out, pull(cotangent)

    return jax.jit(run)(*arrays)


@FEW
@given(st.integers(65, 200), st.integers(1, 90), st.integers(1, 90), st.tuples(st.booleans(), st.booleans()))
@example(2111, 801, 211, (True, False))  # Several blocks of every kind.
@example(67, 1601, 333, (False, True))
def test_matmul_and_its_gradients(height, depth, width, transposed):
    left, right, cotangent = normal(height, (height, depth), (depth, width), (height, width))
    operands = [each.T if turned else each for each, turned in zip((left, right), transposed, strict=True)]
    fast, slow = (functools.partial(matmul, execution=each, transposed=transposed) for each in executions())
    assert "meshwright_matmul" in str(jax.make_jaxpr(fast)(*operands))
    assert_close(with_gradients(fast, cotangent, *operands), with_gradients(slow, cotangent, *operands))
    assert_close(add_outer_products(cotangent, left.T, right, executions()[0]), cotangent + left @ right)


def packed(matrix, bits, execution):
    axes = map(Axis, ("outputs", "inputs"), matrix.shape)
    return Matrix.blueprint(*axes, bits if bits <= 8 else None).as_packed(bits).packing(matrix, execution)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 130), st.integers(1, 70))
@example(33, 600, 531)
def test_packed_products_and_lookups(bits, num_rows, num_inputs, num_outputs):
    execution, _ = executions()
    rows, floats = normal(num_inputs, (num_rows, num_inputs), (num_outputs, num_inputs))
    if bits <= 8:
        weights = np.asarray(restored(*quantise(floats, bits), bits))[:, :num_inputs]
    else:
        weights = floats.astype(jnp.bfloat16).astype(np.float32) if bits == 16 else floats
    matrix = packed(floats, bits, execution)
    product = np.asarray(matrix.times(rows, execution))
    assert_close(product, rows @ weights.T, 1e-4 if bits <= 8 else 1e-5)
    np.testing.assert_array_equal(matrix.times(rows[-1:], execution), product[-1:])
    ids = np.array([[num_outputs - 1, 0, num_outputs // 2]])
    np.testing.assert_array_equal(np.asarray(matrix[ids], np.float32), weights[ids])


def test_bfloat16_weights_give_float32s_very_result():
    execution, _ = executions()
    rows, floats = normal(0, (5, 96), (40, 96))
    narrow = floats.astype(jnp.bfloat16)
    np.testing.assert_array_equal(*(packed(narrow, bits, execution).times(rows, execution) for bits in (16, 32)))


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_products_hold_outliers_and_extremes_and_hide_no_nan(bits):
    execution, _ = executions()
    rows, floats = normal(0, (5, 64), (16, 64))
    floats[0], rows[0], rows[1, 0], rows[2], rows[3, 9], rows[4, 40] = 1, 0, 1000, -1, np.nan, np.inf
    weights = np.asarray(restored(*quantise(floats, bits), bits))
    product = np.asarray(packed(floats, bits, execution).times(rows, execution))
    bound = np.abs(rows[:3]).max(1, keepdims=True) * np.abs(weights).sum(1) / 60_000
    assert (np.abs(product[:3] - rows[:3] @ weights.T) <= bound).all()
    assert not np.isfinite(product[3:]).any()


@FEW
@given(st.integers(1, 150), st.integers(1, 3), st.integers(1, 3), st.integers(1, 40), PATTERNS)
def test_training_attention_and_its_gradients(seq, num_kv_heads, sharing, dim, pattern):
    of_queries, of_keys = (2, seq, num_kv_heads * sharing, dim), (2, seq, num_kv_heads, dim)
    cotangent, query, key, value = normal(seq, of_queries, of_queries, of_keys, of_keys)
    segments = jnp.asarray((np.random.default_rng(dim).random((2, seq)) < 0.02).cumsum(1, dtype=np.int32))
    fast = functools.partial(attend, segments=segments, pattern=pattern, execution=executions()[0])
    slow = functools.partial(plain.attend, segments=segments, pattern=pattern)
    assert_close(*(with_gradients(each, cotangent, query * dim**-0.5, key, value) for each in (fast, slow)))


def paged_steps(layer, lengths, execution, bias=None):
    """Feeds several texts in pieces, into scattered pages of a cache that is full of rubbish."""
    shapes = Shapes("cpu", 4, 128, 32)
    pages = np.random.default_rng(0).permutation(32).reshape(4, 8)
    rubbish = np.nan if execution.native else 99
    cache = jax.tree.map(lambda spec: jnp.full(spec.shape, rubbish, execution.dtype), layer.cache(32, execution))
    step = jax.jit(paged.attend, static_argnums=(5, 6))
    starts = np.zeros(4, int)
    results = []
    for counts in lengths:
        chunks = [Chunk([0] * count, starts[text], pages[text]) for text, count in enumerate(counts)]
        _, paging = shapes.lay_out(chunks, 128)
        sizes = [(128, heads, layer.head_dim) for heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)]
        inputs = [(each * 0.5).astype(execution.dtype) for each in normal(starts.sum(), *sizes)]
        mixed, cache = step(*inputs, cache, paging, Pattern(layer.window, layer.soft_cap), execution, bias)
        results.append(np.asarray(mixed, np.float32)[paging.slots >= 0])
        starts[: len(counts)] += counts
    return results


@FEW
@given(
    st.lists(st.lists(st.sampled_from([1, 1, 2, 15, 16, 31]), min_size=1, max_size=4), min_size=2, max_size=4),
    st.integers(1, 3),
    st.sampled_from([1, 3, 7, 40]),
    st.integers(1, 40),
    PATTERNS,
    st.booleans(),
    st.sampled_from(["float32", "float32", "bfloat16"]),
)
def test_paged_attention(lengths, num_kv_heads, sharing, dim, pattern, biased, dtype):
    num_heads = num_kv_heads * sharing
    layer = Attention(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=dim, **vars(pattern))
    bias = normal(0, (num_heads, 20))[0] if biased else None
    results = (paged_steps(layer, lengths, each, bias) for each in executions(dtype=jnp.dtype(dtype)))
    assert_close(*results, 2e-5 if dtype == "float32" else 2e-2)


@FEW
@given(st.integers(1, 256), st.integers(1, 40), st.sampled_from([None, 2.0]), st.booleans())
def test_the_loss_and_its_gradients(vocab_size, seq, cap, below_top):
    table, bias, hidden, weights = normal(seq, (256, 9), (256,), (3, seq, 9), (3, seq))
    targets = np.random.default_rng(0).integers(0, vocab_size, (3, seq), np.int32)

    def result(execution):
        def loss(table, bias, hidden):
            head = Head(table, bias, vocab_size, cap)
            return head.loss(hidden, targets, weights.clip(0), ZLoss(0.01, below_top), execution)

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(table, bias, hidden)

    assert_close(*map(result, executions()))


@FEW
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2000), st.booleans())
def test_adamw(height, width, step, copied):
    executions()
    copies = Copies(4, 0.25, 4.0) if copied else Copies()
    specs = {
        "matrix": Weight((Axis("a", height), Axis("b", width)), copies=copies),
        "bias": Weight((Axis("b", width),)),
    }
    optimizer = Optimizer(OptimizerConfig(weight_decay=0.1, epsilon=1e-3), specs)
    weights, gradients, state = (
        {name: normal([seed, len(name)], spec.shape)[0] for name, spec in each.items()}
        for seed, each in enumerate((specs, specs, optimizer.state))
    )
    state = {name: np.abs(each) * 1e-3 for name, each in state.items()}
    update = functools.partial(optimizer.update, weights, state, gradients, jnp.int32(step), jnp.float32(0.1))
    assert_close(update(fused=True), update(fused=False))


def call_paged(positions=(20,), slots=(0,), table=((1, 0),), keys=(2, 1, 16, 16), key=(1, 1, 8)):
    query = np.ones((1, 2, 8), np.float32)
    cache = np.zeros(keys, np.float32), np.zeros((2, 1, 16, 16), np.float32)
    indices = [np.array(each, np.int32) for each in (positions, slots, table)]
    inputs = query, np.ones(key, np.float32), np.ones(key, np.float32), *cache, *indices
    inputs += np.zeros((2, 0), np.float32), np.zeros(0, np.float32)  # No bias by distance, and no sinks.
    options = {"window": np.int64(0), "soft_cap": np.float32(0), "in_place": {3: 1, 4: 2}}
    return jax.block_until_ready(native.call("paged_attention", (query, *cache), *inputs, **options))


@pytest.mark.parametrize(
    "fault",
    [
        {"table": [[1, 2]]},
        {"table": [[-1, 0]]},
        {"positions": [32]},
        {"positions": [-1]},
        {"slots": [1]},
        {"slots": [0, 0]},
        {"keys": (2, 1, 8, 16)},
        {"key": (1, 1, 9)},
    ],
    ids=str,
)
def test_paged_attention_refuses_what_would_lead_outside_its_arrays(fault):
    executions()
    assert np.isfinite(call_paged()[0]).all()
    with pytest.raises(REFUSALS, match="requires"):
        call_paged(**fault)


def test_the_other_kernels_refuse_wrong_shapes_and_indices():
    executions()
    ones = functools.partial(np.ones, dtype=np.float32)
    words = np.zeros((1, 8, native.panel_width()), np.uint32)
    heads = ones((1, 2, 1, 4))
    loss = {"vocab_size": np.int64(30), "soft_cap": np.float32(0), "z_weight": np.float32(0), "below_top": False}
    loss["in_place"] = {0: 0}
    attention = {"soft_cap": np.float32(0), "causal": True}
    calls = [
        ("matmul", ones((2, 4)), [ones((2, 3)), ones((5, 4))], {"left_transposed": False, "right_transposed": False}),
        ("add_outer_products", ones((3, 4)), [ones((3, 4)), ones((2, 3)), ones((5, 4))], {"in_place": {0: 0}}),
        ("packed_product", ones((1, 4)), [ones((1, 64)), words, words], {"bits": np.int64(8)}),
        ("packed_product", ones((1, 4)), [ones((1, 32)), words, words], {"bits": np.int64(8)}),
        ("attention", [heads, ones((1, 1, 2))], [*[heads] * 3, np.int32([[0, 2]])], attention),
        ("cross_entropy", [ones((1, 32)), *[ones(1)] * 2], [ones((1, 32)), np.int32([30]), ones(1)], loss),
        ("adam", [ones(4)] * 3, [*[ones(4)] * 3, ones(3), ones(11)], {"in_place": {0: 0, 1: 1, 2: 2}}),
    ]  # fmt: skip
    for name, results, arrays, options in calls:
        with pytest.raises(REFUSALS, match="requires"):
            jax.block_until_ready(native.call(name, results, *arrays, **options))


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(16, 110), st.integers(1, 3), st.integers(1, 40), st.booleans())
def test_an_encoders_fused_attention_equals_the_plain_one(batch, seq, num_heads, dim, causal):
    execution, _ = executions()
    *inputs, pull = np.random.default_rng(0).normal(size=(4, batch, seq, num_heads * dim)).astype(np.float32)

    def with_gradients(attend, *options):
        out, back = jax.vjp(lambda *arrays: attend(*arrays, num_heads, *options, causal=causal), *inputs)
        return out, *back(pull)

    found = jax.jit(lambda: with_gradients(attend_fused, execution))()
    np.testing.assert_allclose(found, jax.jit(lambda: with_gradients(attend_all))(), atol=2e-5)


@FEW
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 70), st.integers(1, 70))
@example(2, 10, 261, 35)  # Several blocks of tiles, of either size.
def test_convolution_and_its_gradients(batch, half, inputs, outputs):
    def plainly(x, kernel, bias):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout) + bias[:, None, None]

    grid = (batch, 2 * half, 2 * half)
    cotangent, *arrays = normal(inputs, (*grid, outputs), (*grid, inputs), (3, 3, inputs, outputs), (batch, outputs))
    fast = functools.partial(convolve_with_bias, execution=executions()[0])
    assert "meshwright_convolution" in str(jax.make_jaxpr(fast)(*arrays))
    assert_close(with_gradients(fast, cotangent, *arrays), with_gradients(plainly, cotangent, *arrays))


@FEW
@given(st.integers(1, 3), st.integers(4, 40), st.integers(1, 7), st.integers(1, 9), st.booleans())
@example(1, 2500, 2, 9, True)  # Several blocks of places.
def test_group_norm_and_its_gradients(batch, places, groups, size, silu):
    images, features = (batch, places, groups * size), (batch, groups * size)
    cotangent, *arrays = normal(places, images, images, features, features)
    options = {"num_groups": groups, "epsilon": 1e-2, "silu": silu}
    fast, slow = (functools.partial(group_norm, **options, execution=each) for each in executions())
    assert "meshwright_group_norm" in str(jax.make_jaxpr(fast)(*arrays))
    assert_close(with_gradients(fast, cotangent, *arrays), with_gradients(slow, cotangent, *arrays))


@pytest.mark.parametrize(
    ("name", "result", "shapes", "settings"),
    [
        ("convolution", (1, 3, 3, 2), [(1, 3, 3, 2), (3, 3, 2, 2), (1, 2)], {"backward": False}),
        ("convolution", (1, 2, 2, 4), [(1, 2, 2, 2), (3, 3, 2, 4), (1, 4)], {"backward": True}),
        ("convolution", (1, 2, 2, 4), [(1, 2, 2, 2), (3, 3, 2, 4), (1, 2)], {"backward": False}),
        ("convolution_gradient", (3, 3, 2, 2), [(1, 2, 2, 2), (2, 2, 2, 2)], {}),
        (
            "group_norm",
            (1, 4, 6),
            [(1, 4, 6), (1, 6), (1, 6)],
            {"num_groups": 4, "epsilon": np.float32(1), "silu": True},
        ),
    ],
)
def test_the_image_kernels_check_their_shapes(name, result, shapes, settings):
    executions()
    with pytest.raises(REFUSALS, match="requires"):
        native.call(name, np.zeros(result, np.float32), *normal(0, *shapes), **settings).block_until_ready()
