"""How far a student's next-token distributions are from a teacher's, a chunk of logits at a time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshwright.nn.head import Head
from meshwright.parallel.sharding import Execution


@jax.named_scope("divergence")
def summed_divergence(
    heads: tuple[Head, Head],
    student_hidden: Float[Array, "batch seq embed"],
    teacher_hidden: Float[Array, "batch seq teacher_embed"],
    weights: Float[Array, "batch seq"],
    beta: float,
    temperature: float,
    execution: Execution,
) -> Float[Array, ""]:
    """`heads` are the student's and the teacher's. The backward pass computes each chunk's logits again."""
    vocab_size = min(head.vocab_size for head in heads)  # Models of one family may pad their vocabulary differently.

    def log_probabilities(head: Head, hidden: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(head.logits(hidden, execution)[..., :vocab_size] / temperature)

    @jax.checkpoint
    def one_chunk(chunk: list[jax.Array]) -> jax.Array:
        *hidden, weight = chunk
        student, teacher = map(log_probabilities, heads, hidden)
        return (_jensen_shannon(student, teacher, beta) * weight).sum()

    return jax.lax.map(one_chunk, heads[0].chunks(execution, student_hidden, teacher_hidden, weights)).sum()


def _jensen_shannon(student: jax.Array, teacher: jax.Array, beta: float) -> jax.Array:
    """As generalised by Agarwal et al. 2024. Its two ends are taken to be the forward and the reverse KL."""
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: jax.Array, second: jax.Array) -> jax.Array:
    return (jnp.exp(first) * (first - second)).sum(-1)
