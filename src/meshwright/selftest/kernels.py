"""Compares each kernel that these devices would use with the plain one, values and gradients alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.run import OptimizerConfig
from meshwright.engine import paged_kernel
from meshwright.kernels import attention, convolution, native, products, winograd
from meshwright.kernels.attention import across, bidirectional
from meshwright.kernels.group_norm import group_norm
from meshwright.kernels.quantised import quantise, restored
from meshwright.models.decoder.family import DecoderModel
from meshwright.nn.head import Head, ZLoss
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import Weight
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import AttentionKernel, Axis, Execution
from meshwright.selftest.comparing import Comparison, difference, plain_execution
from meshwright.selftest.steps import LLAMA
from meshwright.training.optimizer import Optimizer

_BOUNDS = {"float32": 1e-4, "bfloat16": 3e-2}
_ROUNDED_ROWS_BOUND = 2e-2  # A CPU's quantised products round the activations too.
_SEQ = 256
_DIM = 128


def _fast(hardware: Hardware, dtype: str, kernel: AttentionKernel = "plain") -> Execution:
    mesh = build_mesh(MeshShape(), hardware.devices[:1])
    return Execution(mesh, jnp.dtype(dtype), hardware.platform, kernel, native=native.in_use(hardware.platform))


def _normal(*shape: int) -> np.ndarray:
    """Values that bfloat16 holds exactly, so that every type starts from the same ones."""
    return np.random.default_rng(shape).standard_normal(shape).astype(jnp.bfloat16).astype(np.float32)


def _method(execution: Execution) -> str:
    if execution.native:
        return "native"
    return "XLA" if execution.attention == "plain" else execution.attention


def _with_gradients(
    function: Callable[..., jax.Array], inputs: Sequence[np.ndarray], fast: Execution, hardware: Hardware
) -> Comparison:
    """`function(execution, *inputs)` is the kernel."""

    def run(execution: Execution) -> Any:
        def both(*arrays: jax.Array) -> Any:
            result, backward = jax.vjp(lambda *each: function(execution, *each), *arrays)
            return result, backward(jnp.asarray(_normal(*result.shape, 1)[..., 0], result.dtype))

        arrays = jax.device_put([each.astype(execution.dtype) for each in inputs], execution.sharding())
        with execution.precision():
            return jax.jit(both)(*arrays)

    error = difference(run(fast), run(plain_execution(hardware)))
    return Comparison(_method(fast), error, _BOUNDS[jnp.dtype(fast.dtype).name])


def _causal_attention(hardware: Hardware, dtype: str) -> Comparison:
    kernel = attention.choose_kernel(
        None, hardware, dtype, seq_len=_SEQ, head_dims=[_DIM], soft_capped=False, biased=False
    )
    segments = (np.arange(_SEQ) >= np.array([[100], [_SEQ]])).astype(np.int32)

    def attend(execution: Execution, query: jax.Array, keys_and_values: jax.Array) -> jax.Array:
        key, value = keys_and_values
        arguments = (query * _DIM**-0.5, key, value, jnp.asarray(segments))
        whole, windowed = (attention.attend(*arguments, attention.Pattern(each), execution) for each in (None, 70))
        return jnp.stack([whole, windowed])

    inputs = _normal(2, _SEQ, 4, _DIM), _normal(2, 2, _SEQ, 2, _DIM)
    return _with_gradients(attend, inputs, _fast(hardware, dtype, kernel), hardware)


def _encoder_attention(hardware: Hardware, dtype: str) -> Comparison:
    def attend(execution: Execution, inputs: jax.Array) -> jax.Array:
        query, key, value = inputs
        if bidirectional.can_fuse(len(query[0]), execution):
            return bidirectional.attend_fused(query, key, value, 2, execution)
        return bidirectional.attend_all(query, key, value, 2)

    kernel = bidirectional.choose_encoder_kernel(None, hardware, dtype, [64])
    return _with_gradients(attend, [_normal(3, 2, 197, 128)], _fast(hardware, dtype, kernel), hardware)


def _unet_attention(hardware: Hardware, dtype: str) -> Comparison:
    present = np.arange(77) < np.array([[9], [77]])

    def attend(execution: Execution, places: jax.Array, text: jax.Array) -> jax.Array:
        query, key, value = places
        to_itself = across.attend_across(query, key, value, 2, None, execution)
        return jnp.stack([to_itself, across.attend_across(query, text[0], text[1], 2, jnp.asarray(present), execution)])

    kernel = across.choose_unet_kernel(None, hardware, dtype, [64])
    inputs = _normal(3, 2, _SEQ, 128), _normal(2, 2, 77, 128)
    return _with_gradients(attend, inputs, _fast(hardware, dtype, kernel), hardware)


def _paged_attention(hardware: Hardware, dtype: str) -> Comparison:
    config = DecoderModel.from_architecture(LLAMA, 0).config
    fast = _fast(hardware, dtype)
    fast = dataclasses.replace(fast, paged_attention=paged_kernel.fitting_kernel(config, fast, hardware.generation))
    plain = dataclasses.replace(plain_execution(hardware), platform=hardware.platform, mesh=fast.mesh)
    found, expected = (paged_kernel.trial(config.attentions[0], _SEQ, each) for each in (fast, plain))
    return Comparison("native" if fast.native else fast.paged_attention, difference(found, expected), _BOUNDS[dtype])


def _matmul(hardware: Hardware, dtype: str) -> Comparison:
    def multiply(execution: Execution, left: jax.Array, right: jax.Array) -> jax.Array:
        return products.matmul(left, right, execution)

    return _with_gradients(multiply, [_normal(131, 257), _normal(257, 99)], _fast(hardware, dtype), hardware)


def _cross_entropy(hardware: Hardware, dtype: str) -> Comparison:
    targets = np.arange(2 * 65, dtype=np.int32).reshape(2, 65) * 7

    def loss(execution: Execution, hidden: jax.Array, table: jax.Array) -> jax.Array:
        head = Head(table / 8, None, 1000, None)  # The table is padded, as a model's is.
        return head.loss(hidden, jnp.asarray(targets), jnp.ones(targets.shape), ZLoss(), execution)[0]

    return _with_gradients(loss, [_normal(2, 65, 64), _normal(1024, 64)], _fast(hardware, dtype), hardware)


def _convolutions(hardware: Hardware, dtype: str) -> Comparison:
    def convolve(execution: Execution, grid: jax.Array, kernel: jax.Array, bias: jax.Array, taps: jax.Array) -> Any:
        places = convolution.as_places(winograd.convolve_with_bias(grid, kernel / 16, bias, execution))
        places = convolution.convolve(places, kernel / 16, 1, execution.platform)
        places = convolution.depthwise(places, taps / 4, 1, execution.platform)
        return convolution.convolve(places, kernel / 16, 2, execution.platform)

    inputs = _normal(2, 8, 8, 32), _normal(3, 3, 32, 32), _normal(2, 32), _normal(3, 3, 32)
    return _with_gradients(convolve, inputs, _fast(hardware, dtype), hardware)


def _group_norm(hardware: Hardware, dtype: str) -> Comparison:
    def normalise(execution: Execution, places: jax.Array, settings: jax.Array) -> jax.Array:
        gain, offset = settings.astype(jnp.float32)
        return group_norm(places, gain, offset, 8, 1e-5, True, execution)

    return _with_gradients(normalise, [_normal(2, 64, 32), _normal(2, 2, 32)], _fast(hardware, dtype), hardware)


def _adamw(hardware: Hardware, dtype: str) -> Comparison:
    """Only the gradient comes in the compute type."""
    optimizer = Optimizer(OptimizerConfig(weight_decay=0.1), {"matrix": Weight((Axis("embed", 67), Axis("mlp", 131)))})
    weight, gradient, moment = _normal(3, 67, 131)

    def run(execution: Execution) -> Any:
        moments = dict.fromkeys(optimizer.state, np.square(moment))
        inputs = {"matrix": weight}, moments, {"matrix": gradient.astype(execution.dtype)}, np.int32(5), np.float32(0.1)
        update = jax.jit(optimizer.update, static_argnames="fused")
        return update(*jax.device_put(inputs, execution.sharding()), fused=execution.native_products)[:2]

    fast = _fast(hardware, dtype)
    return Comparison(_method(fast), difference(run(fast), run(plain_execution(hardware))), _BOUNDS["float32"])


def _quantised_products(hardware: Hardware, dtype: str) -> Comparison:
    """Against the float32 product with the same rounded weights."""
    fast = _fast(hardware, dtype)
    floats = _normal(100, 256)
    found = []
    expected = []
    for bits in (8, 4):
        steps, scales = quantise(jax.device_put(floats, fast.sharding()), bits)
        matrix = Matrix(steps, scales, (100, 256), bits)
        if fast.native_products:
            matrix = Matrix.blueprint(Axis("mlp", 100), Axis("embed", 256), bits).as_packed(32).packing(floats, fast)
        for rows in (_normal(1, 256), _normal(13, 256)):
            with fast.precision():
                found.append(jax.jit(Matrix.times, static_argnums=2)(matrix, rows.astype(fast.dtype), fast))
            expected.append(rows @ np.asarray(restored(steps, scales, bits)).T)
    return Comparison(_method(fast), difference(found, expected), max(_ROUNDED_ROWS_BOUND, _BOUNDS[dtype]))


KERNELS: dict[str, Callable[[Hardware, str], Comparison]] = {
    "matmul": _matmul,
    "causal attention": _causal_attention,
    "encoder attention": _encoder_attention,
    "U-Net attention": _unet_attention,
    "paged attention": _paged_attention,
    "int8 and int4 products": _quantised_products,
    "cross-entropy": _cross_entropy,
    "convolutions": _convolutions,
    "group norm": _group_norm,
    "AdamW": _adamw,
}
