"""Group norm (Wu and He 2018), with a gain and an offset for each image, and the SiLU that usually follows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshwright.kernels import native
from meshwright.kernels.convolution import Places
from meshwright.parallel.sharding import Execution

Features = Float[Array, "batch features"]


@jax.named_scope("group_norm")
def group_norm(
    x: Places, gain: Features, offset: Features, num_groups: int, epsilon: float, silu: bool, execution: Execution
) -> Places:
    """It is computed in float32."""
    kernel = _native if execution.native_products else _plain
    return kernel(x.astype(jnp.float32), gain, offset, num_groups, epsilon, silu).astype(x.dtype)


def _plain(x: Places, gain: Features, offset: Features, num_groups: int, epsilon: float, silu: bool) -> Places:
    def group_means(values: Places) -> Features:
        return values.mean(1).reshape(len(x), num_groups, -1).mean(2).repeat(x.shape[2] // num_groups, 1)

    mean = group_means(x)
    variance = jnp.maximum(group_means(jnp.square(x)) - jnp.square(mean), 0)
    scale = gain * jax.lax.rsqrt(variance + epsilon)
    y = x * scale[:, None] + (offset - mean * scale)[:, None]
    return jax.nn.silu(y) if silu else y


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _native(x: Places, gain: Features, offset: Features, num_groups: int, epsilon: float, silu: bool) -> Places:
    return native.call("group_norm", x, x, gain, offset, num_groups=num_groups, epsilon=np.float32(epsilon), silu=silu)


def _forward(*arguments: Any) -> tuple[Places, tuple]:
    return _native(*arguments), arguments[:3]


def _backward(num_groups: int, epsilon: float, silu: bool, inputs: tuple, after: Places) -> tuple:
    settings: Any = {"num_groups": num_groups, "epsilon": np.float32(epsilon), "silu": silu}
    return tuple(native.call("group_norm_gradients", inputs, *inputs, after, **settings))


_native.defvjp(_forward, _backward)
