"""From hidden states to the vocabulary: logits, and a cross-entropy that never holds all of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshwright.kernels import native
from meshwright.kernels.attention.plain import HIDDEN_SCORE, soft_cap
from meshwright.kernels.products import add_outer_products, matmul, times_transposed
from meshwright.kernels.tuning import TUNING
from meshwright.nn.matrix import Matrix
from meshwright.nn.weights import module, static
from meshwright.parallel.sharding import Axis, Execution, size_per_device

Scalar = Float[Array, ""]


class ZLoss(NamedTuple):
    """`weight * logsumexp(logits) ** 2` (Chowdhery et al. 2022).

    With `below_top`, the highest logit is first taken from all of them, as a constant.
    """

    weight: float = 0.0
    below_top: bool = False


@module
class Head:
    """Rows of `weight` past `vocab_size` only pad it, and get no probability."""

    weight: Float[Array, "vocab embed"]
    bias: Float[Array, " vocab"] | None
    vocab_size: int = static()
    soft_cap: float | None = static()

    @jax.named_scope("logits")
    def logits(self, hidden: Float[Array, "batch seq embed"], execution: Execution) -> Float[Array, "batch seq vocab"]:
        rows = hidden.reshape(-1, hidden.shape[-1])
        if isinstance(self.weight, Matrix):  # As the engine holds it.
            logits = self.weight.times(rows, execution)
        else:
            logits = times_transposed(rows, self.weight.astype(rows.dtype), execution)
        logits = execution.constrain(logits, "rows", "vocab")
        if self.bias is not None:
            logits += self.bias.astype(jnp.float32)[None]
        logits = soft_cap(logits, self.soft_cap)
        if self.vocab_size < logits.shape[-1]:
            logits += jnp.where(jnp.arange(logits.shape[-1])[None] < self.vocab_size, 0.0, HIDDEN_SCORE)
        return logits.reshape(*hidden.shape[:2], -1)

    def logit_of(self, hidden: Float[Array, "tokens embed"], ids: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        """Computed afresh, not looked up, so that the logits' memory is free for their gradient."""
        logits = (hidden.astype(jnp.float32) * self.weight[ids].astype(jnp.float32)).sum(-1)
        return soft_cap(logits if self.bias is None else logits + self.bias[ids].astype(jnp.float32), self.soft_cap)

    @jax.named_scope("cross_entropy")
    def loss(
        self,
        hidden: Float[Array, "batch seq embed"],
        targets: Int[Array, "batch seq"],
        weights: Float[Array, "batch seq"],
        z_loss: ZLoss,
        execution: Execution,
    ) -> tuple[Scalar, Scalar]:
        """Weighted sums over tokens of the whole loss, and of its z-loss part (which has no gradient)."""
        total, z_part = _loss(self, *self.chunks(execution, hidden, targets, weights), z_loss, execution)
        return total, jax.lax.stop_gradient(z_part)

    @jax.named_scope("log_probabilities")
    def log_probabilities(
        self,
        hidden: Float[Array, "batch seq embed"],
        targets: Int[Array, "batch seq"],
        execution: Execution,
        temperature: float = 1.0,
    ) -> Float[Array, "batch seq"]:
        """Of each target, for any differentiable loss, with the logits divided by the `temperature`."""
        head = self
        if temperature != 1:
            hidden /= temperature
            bias = None if self.bias is None else self.bias / temperature
            head = Head(self.weight, bias, self.vocab_size, self.soft_cap and self.soft_cap / temperature)
        by_chunk = _log_probabilities(head, *self.chunks(execution, hidden, targets), execution)
        batch, seq = targets.shape
        num_rows = by_chunk.shape[1]
        folded = by_chunk.swapaxes(0, 1).reshape(num_rows, -1, 1)[:, : batch * seq // num_rows]
        return execution.unfold(folded, batch, seq)[..., 0]

    def chunks(self, execution: Execution, *arrays: jax.Array) -> list[jax.Array]:
        """Splits along the sequence, so that every chunk is spread over the devices as the batch is."""
        arrays = tuple(map(execution.fold, arrays))
        batch, seq = arrays[0].shape[:2]
        axes = (Axis("rows", batch), Axis("seq", seq), Axis("vocab", self.weight.shape[0]))
        num_logits = size_per_device(axes, execution.mesh.shape)
        num_chunks = min(seq, -(-num_logits // TUNING[execution.platform].logits_per_chunk(self.weight.size)))
        padded = [jnp.pad(x, [(0, 0), (0, -seq % num_chunks)] + [(0, 0)] * (x.ndim - 2)) for x in arrays]
        return [x.reshape(batch, num_chunks, -1, *x.shape[2:]).swapaxes(0, 1) for x in padded]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _loss(
    head: Head, hidden: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: ZLoss, execution: Execution
) -> tuple[Scalar, Scalar]:
    return _forward(head, hidden, targets, weights, z_loss, execution)[0]


def _forward(
    head: Head, hidden: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: ZLoss, execution: Execution
) -> tuple[tuple[Scalar, Scalar], tuple[Head, jax.Array]]:
    """Takes each chunk's gradient while its logits are at hand, so that none is computed twice.

    The compiler drops the gradients that nothing reads: all in validation, the table's under LoRA.
    """
    cast = _gathered(head, hidden.dtype, execution)
    table = cast.weight

    def one_chunk(sums: tuple, chunk: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
        x, target, weight = chunk
        rows = x.reshape(target.size, -1)
        losses, z_part, d_logits, d_x = _chunk(cast, x, target, weight, z_loss, execution)
        total = losses.sum() + z_part
        d_table = add_outer_products(sums[2], d_logits.astype(x.dtype), rows, execution)
        d_table = execution.constrain(d_table, "vocab", "embed")
        return (sums[0] + total, sums[1] + z_part, d_table, sums[3] + d_logits.sum(0)), d_x

    zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in ((), (), table.shape, table.shape[:1]))
    (total, z_part, d_table, d_bias), d_hidden = jax.lax.scan(one_chunk, zeros, (hidden, targets, weights))
    d_head = Head(
        d_table.astype(head.weight.dtype),
        None if head.bias is None else d_bias.astype(head.bias.dtype),
        head.vocab_size,
        head.soft_cap,
    )
    return (total, z_part), (d_head, d_hidden)


def _gathered(head: Head, dtype: jax.typing.DTypeLike, execution: Execution) -> Head:
    table = execution.constrain(head.weight.astype(dtype), "vocab", "gathered")
    return Head(table, head.bias, head.vocab_size, head.soft_cap)


def _chunk(
    head: Head, x: jax.Array, target: jax.Array, weight: jax.Array, z_loss: ZLoss, execution: Execution
) -> tuple[jax.Array, Scalar, jax.Array, jax.Array]:
    """What `_plain_chunk` gives, and the gradient for `x`."""
    of_chunk = _native_chunk if execution.native_products else _plain_chunk
    losses, z_part, d_logits = of_chunk(head, x, target.reshape(-1, 1), weight.reshape(-1, 1), z_loss, execution)
    d_x = matmul(d_logits.astype(x.dtype), head.weight, execution).reshape(x.shape)
    return losses, z_part, d_logits, execution.constrain(d_x, "rows", "seq", "embed")


def _plain_chunk(
    head: Head, x: jax.Array, target: jax.Array, weight: jax.Array, z_loss: ZLoss, execution: Execution
) -> tuple[jax.Array, Scalar, Float[Array, "tokens vocab"]]:
    """Each token's weighted cross-entropy, the z-loss, and the gradient of both for the logits before any cap."""
    logits = head.logits(x, execution).reshape(target.size, -1)
    is_target = jnp.arange(logits.shape[-1])[None] == target
    top = logits.max(-1, keepdims=True)
    exponentials = jnp.exp(logits - top)
    normaliser = exponentials.sum(-1, keepdims=True)
    log_sum = top + jnp.log(normaliser)
    z = jnp.log(normaliser) if z_loss.below_top else log_sum
    z_part = (weight * z_loss.weight * jnp.square(z)).sum()
    if execution.mesh.size == 1:
        picked = head.logit_of(x.reshape(target.size, -1), target[:, 0])[:, None]
    else:
        picked = jnp.where(is_target, logits, 0.0).sum(-1, keepdims=True)

    d_logits = exponentials * (weight * (1 + 2 * z_loss.weight * z) / normaliser)
    d_logits -= jnp.where(is_target, weight, 0.0)
    if head.soft_cap is not None:
        d_logits *= jnp.maximum(1 - jnp.square(logits / head.soft_cap), 0.0)
    return weight * (log_sum - picked), z_part, d_logits


def _native_chunk(
    head: Head, x: jax.Array, target: jax.Array, weight: jax.Array, z_loss: ZLoss, execution: Execution
) -> tuple[jax.Array, Scalar, Float[Array, "tokens vocab"]]:
    """The same by `native/cross_entropy.h`, which turns each token's logits into their gradient where they lie."""
    uncapped = Head(head.weight, head.bias, len(head.weight), None).logits(x, execution).reshape(target.size, -1)
    weight = weight[:, 0].astype(jnp.float32)
    d_logits, losses, z_parts = native.call(
        "cross_entropy",
        (uncapped, weight, weight),
        uncapped,
        target[:, 0].astype(jnp.int32),
        weight,
        in_place={0: 0},
        vocab_size=np.int64(head.vocab_size),
        soft_cap=np.float32(head.soft_cap or 0),
        z_weight=np.float32(z_loss.weight),
        below_top=z_loss.below_top,
    )
    return losses, z_parts.sum(), d_logits


def _backward(z_loss: ZLoss, execution: Execution, gradients: tuple, d_sums: tuple[Scalar, Scalar]) -> tuple:
    return (*jax.tree.map(lambda x: x * d_sums[0].astype(x.dtype), gradients), None, None)


_loss.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _log_probabilities(head: Head, hidden: jax.Array, targets: jax.Array, execution: Execution) -> jax.Array:
    return _log_probabilities_forward(head, hidden, targets, execution)[0]


def _log_probabilities_forward(
    head: Head, hidden: jax.Array, targets: jax.Array, execution: Execution
) -> tuple[jax.Array, tuple]:
    """A token's gradient for its own hidden state is known now, but for a factor. So it is taken with the logits."""
    cast = _gathered(head, hidden.dtype, execution)

    def one_chunk(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, target = chunk
        losses, _, _, d_x = _chunk(cast, x, target, jnp.ones(target.shape, jnp.float32), ZLoss(), execution)
        return -losses.reshape(target.shape), d_x

    values, d_hidden = jax.lax.map(one_chunk, (hidden, targets))
    return values, (head, hidden, targets, d_hidden)


def _log_probabilities_backward(execution: Execution, saved: tuple, d_values: jax.Array) -> tuple:
    """The table's gradient needs the logits again. Where the table is frozen, the compiler drops that."""
    head, hidden, targets, d_hidden = saved
    _, (d_head, _) = _forward(head, hidden, targets, -d_values, ZLoss(), execution)
    return d_head, (d_hidden.astype(jnp.float32) * -d_values[..., None]).astype(hidden.dtype), None


_log_probabilities.defvjp(_log_probabilities_forward, _log_probabilities_backward)
