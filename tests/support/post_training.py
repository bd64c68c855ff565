"""Data, rewards and TRL, for the methods that follow a first fine-tune."""

import os
import sys

import jax
import numpy as np
import pytest

from meshwright.models.decoder.hub_config import hub_family
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named
from meshwright.store.weight_source import one_device_mesh
from meshwright.training.planner import Planner
from tests.support import steps, tiny
from tests.support.setups import open_decoder

PAIRS = [
    {"prompt": "the keeper lit a lamp and", "chosen": " rang his bell", "rejected": " gulls"},
    {"prompt": "gulls circled", "chosen": " over grey water", "rejected": " until morning came and the keeper rang"},
    {"prompt": "the water", "chosen": " came over", "rejected": " came"},
    {"prompt": "until morning came the gulls", "chosen": " circled", "rejected": " lit a lamp"},
]
PROMPTS = [{"prompt": " ".join(tiny.WORDS[index : index + 2 + index % 5]), "size": index} for index in range(12)]
REWARDS = """
def vowels(completions, size, **kwargs):
    return [sum(map(text.count, "aeiou")) / (1 + own) for text, own in zip(completions, size)]
"""
GRPO = {"grpo.group_size": 4, "reward.max_tokens": 6, "data.chat": False}


def vowels(completions, size, **kwargs):
    return [sum(map(text.count, "aeiou")) / (1 + own) for text, own in zip(completions, size, strict=True)]


def long_pairs(count):
    """So long that a step takes several rows."""
    return [
        {
            "prompt": tiny.prose(20 + 7 * (n % 5), n),
            "chosen": tiny.prose(9 + n, 50 + n),
            "rejected": tiny.prose(25, 99 + n),
        }
        for n in range(count)
    ]


def import_trl():
    sys.path.extend(filter(None, [os.environ.get("MESHWRIGHT_TEST_TRL")]))
    return pytest.importorskip(
        "trl", reason="needs MESHWRIGHT_TEST_TRL, from: pip install --no-deps --target FOLDER trl"
    )


def trl_options(folder, **more):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    return {"output_dir": str(folder / "trl"), **quiet, **more}


class _Gradients:
    """Stands for the optimiser, so that a real step gives its gradient as the new weights."""

    ema_decay = 0
    identity = "gradients"

    def __init__(self):
        self.state = {}

    def update(self, weights, state, gradients, step, rate, fused):
        return gradients, state, {}


def loss_and_gradients(task, read, policy, buffers=None):
    """Of the task's compiled step on the batch that `read` gives, with the weights of the model in `policy`."""
    planner = Planner(task, steps.cpus(1))
    program = planner.program(planner.candidates[0])
    object.__setattr__(program, "optimizer", _Gradients())
    mesh = program.execution.mesh
    weights = open_decoder(policy).load(task.trained, mesh) | task.load(task.buffers, mesh, np.float32)
    state = program.first_state(weights | (buffers or {}), 0)
    batch = program.place(read, range(task.config.batch_size), program.num_micro_batches)
    state, terms = jax.jit(program._step)(state, task.load(task.frozen, mesh, np.float32), batch, np.float32(0))
    return jax.device_get((terms, state["weights"], state.get("buffers")))


def largest_error(gradients, torch_model, folder):
    """Between our gradients and those that a torch model holds, after checking that they are not all but zero."""
    model = open_decoder(folder)
    theirs = {name: each.grad.numpy() for name, each in torch_model.named_parameters()}
    errors = []
    for tensor in hub_family(model.values).tensors(model.config):
        ours = tensor.join([gradients[part][tuple(map(slice, tensor.shape_of(part)))] for part in tensor.parts])
        errors.append(np.abs(tensor.as_stored(ours) - theirs[tensor.name]).max())
    largest = max(np.abs(each).max() for each in theirs.values())
    assert largest > 1e-3
    return max(errors) / max(1, largest)


def save_moved(folder, values, distance=0.003, **options):
    """The model that `tiny.save_model` gives, some way into its training."""

    def move(weights):
        noise = tiny.random_weights(Decoder.blueprint(tiny.decoder_config(values)), seed=1)
        weights.update(
            {
                name: each + np.float32(10 * distance) * (noise[name] - noise[name].mean())
                for name, each in weights.items()
            }
        )

    return tiny.save_model(folder, values, edit=move, **options)


def final_weights(run):
    model = open_decoder(run)
    return jax.device_get(model.load(named(model.blueprint()), one_device_mesh()))
