import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.kernels.tuning import Tuning
from meshwright.nn.head import Head, ZLoss
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution

VOCAB = 101


@pytest.mark.parametrize(("shape", "cap"), [(MeshShape(), None), (MeshShape(), 2.0), (MeshShape(2, 2, 2), 2.0)])
def test_the_chunked_loss_is_the_plain_one_whatever_pads_the_table(monkeypatch, shape, cap):
    monkeypatch.setattr(Tuning, "logits_per_chunk", lambda self, table_size: 400)
    execution = Execution(build_mesh(shape, jax.devices("cpu")[: shape.num_devices]))
    generator = np.random.default_rng(0)
    table, bias, hidden = (generator.standard_normal(each, np.float32) for each in ((128, 8), (128,), (4, 13, 8)))
    bias[VOCAB:] = 50
    targets, weights = generator.integers(0, VOCAB, (4, 13), np.int32), generator.random((4, 13), np.float32).round()

    def chunked(table, bias, hidden):
        return 3 * Head(table, bias, VOCAB, cap).loss(hidden, targets, weights, ZLoss(0.01), execution)[0]

    def plain(table, bias, hidden):
        logits = hidden @ table[:VOCAB].T + bias[None, None, :VOCAB]
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return 3 * (weights * (0.01 * jax.nn.logsumexp(logits, -1) ** 2 - picked)).sum()

    got, wanted = (jax.jit(jax.value_and_grad(each, (0, 1, 2)))(table, bias, hidden) for each in (chunked, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, wanted)


def test_the_loss_never_holds_all_the_logits():
    execution = Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]))

    def loss(table, hidden, targets):
        return Head(table, None, 50_000, None).loss(hidden, targets, jnp.ones(targets.shape), ZLoss(), execution)[0]

    shapes = [((50_048, 16), np.float32), ((8, 2048, 16), np.float32), ((8, 2048), np.int32)]
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2048 * 50_000 * 4 / 5


def test_log_probabilities_and_their_gradients_are_those_of_the_whole_softmax(monkeypatch):
    monkeypatch.setattr(Tuning, "logits_per_chunk", lambda self, table_size: 400)
    random = np.random.default_rng(0)
    head = Head(random.standard_normal((128, 8), np.float32), random.standard_normal(128, np.float32), 101, 3.0)
    hidden = random.standard_normal((2, 7, 8), np.float32)
    targets = random.integers(101, size=(2, 7), dtype=np.int32)
    execution = Execution(build_mesh(MeshShape(data=2, model=2), jax.devices()[:4]))

    def chunked(head, hidden):
        return head.log_probabilities(hidden, targets, execution)

    def whole(head, hidden):
        logits = 3 * jnp.tanh((hidden @ head.weight.T + head.bias[None, None])[..., :101] / 3)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]

    def with_gradients(function):
        gradients = jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(lambda *inputs: (function(*inputs), gradients(*inputs)))(head, hidden))

    for ours, expected in zip(with_gradients(chunked), with_gradients(whole), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
