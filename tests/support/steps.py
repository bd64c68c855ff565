"""Single training steps on given rows, below the level of a run."""

import jax
import numpy as np

from meshwright.config.load import finetune_config
from meshwright.data.text.packing import STARTS, TRAINED, unpack
from meshwright.models.decoder.family import DecoderModel
from meshwright.parallel.devices import Hardware
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.planner import Planner
from tests.support import tiny


def cpus(count, bytes_per_device=2**31):
    return Hardware(tuple(jax.devices("cpu")[:count]), "cpu", "cpu", bytes_per_device)


def planner(architecture, batch_size, seq_len, settings, hardware):
    config = finetune_config("unread", ["unread"], {}, {"batch_size": batch_size, "data.seq_len": seq_len} | settings)
    model = DecoderModel.from_architecture({"vocab_size": tiny.VOCAB_SIZE, **architecture}, 0)
    return Planner(NextToken(model, config), hardware)


def rows_with_targets(counts, seq_len):
    rows = np.random.default_rng(0).integers(4, tiny.VOCAB_SIZE, (len(counts), seq_len + 1)).astype(np.uint32)
    rows[:, 0] |= STARTS
    for row, count in zip(rows, counts, strict=True):
        row[1 : 1 + count] |= TRAINED
    return rows


def one_step(architecture, rows, settings):
    """The new state and the metrics, from random weights. Adam's first moment is a tenth of the gradient."""
    compiled = planner(architecture, len(rows), rows.shape[1] - 1, settings, cpus(1)).compile()
    program = compiled.program
    weights = jax.device_put(tiny.random_weights(program.task.blueprint), program.execution.sharding())
    state = program.first_state(weights, 0)
    batch = program.place(lambda positions: unpack(rows[positions]), range(len(rows)), program.num_micro_batches)
    rate = jax.device_put(np.float32(1e-3), program.execution.sharding())
    with jax.transfer_guard("disallow"):
        result = compiled.executable(state, {}, batch, rate)
    assert all(each.is_deleted() for each in jax.tree.leaves(state["optimizer"])), "the state was not donated"
    return jax.device_get(result)
