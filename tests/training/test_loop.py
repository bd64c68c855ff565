"""The loop on a toy task, whose right answers NumPy can give: linear regression."""

import json
import os
import signal

import numpy as np
import pytest

from meshwright import MeshwrightError
from meshwright.config.load import finetune_config
from meshwright.io.files import write_json
from meshwright.models.family import ModelFamily
from meshwright.nn.weights import Weight
from meshwright.parallel.sharding import Axis
from meshwright.store.run_folder import RunFolder
from meshwright.store.weight_source import FreshWeights
from meshwright.training.batches import ShuffledBatches
from meshwright.training.run import run_training
from meshwright.training.setup import RunSetup, scheduled
from meshwright.training.task import Task
from tests.support import tiny
from tests.support.steps import cpus

INPUTS = np.random.default_rng(0).standard_normal((27, 8), np.float32)
TARGETS = INPUTS @ np.arange(8, dtype=np.float32)
NUM_TRAINING = 20


class Line(ModelFamily):
    name = "line"
    weights = FreshWeights(0)
    open = fresh = None

    def blueprint(self):
        return {"slope": Weight((Axis("embed", 8),))}

    def lacks(self, name):
        return False

    def origin(self):
        return {"model": "zeros"}

    def write_files(self, folder):
        write_json(folder / "config.json", {})


class Regression(Task):
    model = Line()
    trained = model.blueprint()
    scores = ("distance",)
    tokens_per_example = flops_per_example = 1
    abstract = prepare = None
    memory_advice = ""

    def __init__(self, config):
        self.config = config

    def blank(self, count):
        shapes = {"x": (count, 8), "y": count, "mask": count}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def loss(self, weights, batch, scale, key, execution):
        errors = batch["x"] @ weights["slope"] - batch["y"]
        shares = batch["mask"] * scale
        return {"loss": errors**2 @ shares, "distance": abs(errors) @ shares}

    def activation_bytes(self, *_):
        return 0

    def summed_values(self, remat):
        return 0


def examples(indices):
    return {"x": INPUTS[indices], "y": TARGETS[indices], "mask": np.ones(len(indices), np.float32)}


class Points(ShuffledBatches):
    def __init__(self):
        super().__init__(NUM_TRAINING, len(INPUTS) - NUM_TRAINING, "points", 0)

    def training(self, positions):
        return examples(self.indices(positions))

    def validation(self, positions):
        return examples(NUM_TRAINING + positions)

    def listing(self, positions):
        return [(f"point {index}", "") for index in self.indices(positions)]


def train(folder, settings=None, devices=1, batches=None, **callbacks):
    usual = {"steps": 8, "optimizer.schedule": "constant", "optimizer.clip_norm": 0}
    config = finetune_config("none", ["none"], {}, usual | (settings or {}))
    config = scheduled(config, NUM_TRAINING, 7, batch_size=6, epochs=1, lr=0.3)
    run = RunFolder(folder)
    with run.claimed():
        setup = RunSetup(Regression(config), batches or Points(), {}, [], **callbacks)
        return run_training(setup, cpus(devices), run, overwrite=False)


def adam_in_numpy():
    """Each step's loss, and the last slope."""
    slope, first, second = np.zeros((3, 8))
    losses = []
    for step in range(1, 9):
        indices = Points().indices(np.arange(6 * step - 6, 6 * step))
        errors = INPUTS[indices] @ slope - TARGETS[indices]
        losses.append(np.mean(errors**2))
        gradient = 2 * errors @ INPUTS[indices] / 6
        first = 0.9 * first + 0.1 * gradient
        second = 0.999 * second + 0.001 * gradient**2
        slope = slope - 0.3 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    return losses, slope


@pytest.mark.parametrize(
    ("devices", "settings"), [(1, {}), (1, {"compute.micro_batch_size": 4}), (8, {"mesh": "data=2,fsdp=4"})]
)
def test_padding_accumulation_and_sharding_leave_adam_as_it_is(tmp_path, devices, settings):
    result = train(tmp_path, settings, devices)
    losses, slope = adam_in_numpy()
    errors = INPUTS[NUM_TRAINING:] @ slope - TARGETS[NUM_TRAINING:]
    np.testing.assert_allclose(tiny.metrics(tmp_path), losses, rtol=1e-4)
    assert tiny.metrics(tmp_path, "trained_examples") == [6] * 8
    assert result.validation_loss_before == pytest.approx(np.mean(TARGETS[NUM_TRAINING:] ** 2))
    assert result.validation_loss == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert tiny.metrics(tmp_path, "validation_distance")[-1] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


def test_it_validates_saves_and_keeps_at_the_steps_that_are_set(tmp_path):
    train(tmp_path, {"steps": 11, "validate_every": 4, "checkpoint_every": 2, "keep_every": 3, "keep_checkpoints": 2})
    validated = [step for step, loss in enumerate(tiny.metrics(tmp_path, "validation_loss"), 1) if loss]
    assert validated == [4, 8, 11]
    assert RunFolder(tmp_path).checkpoints.steps() == [3, 6, 9, 10, 11]


def test_a_signal_saves_and_the_same_call_resumes(tmp_path):
    def stop(*_):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(MeshwrightError, match="saved at step 4"):
        train(tmp_path, {"validate_every": 3}, progress_gallery=stop)
    train(tmp_path, devices=2)
    np.testing.assert_allclose(tiny.metrics(tmp_path), adam_in_numpy()[0], rtol=1e-4)


def test_a_loss_that_is_not_finite_names_its_examples(tmp_path):
    class Spoilt(Points):
        def training(self, positions):
            return super().training(positions) | ({"y": np.full(6, np.nan, np.float32)} if 18 in positions else {})

    first = Points().indices(np.array([18]))[0]
    with pytest.raises(MeshwrightError, match=f"nan at step 4, whose batch is point {first};.* step 2 is kept"):
        train(tmp_path, {"checkpoint_every": 2}, batches=Spoilt())


def test_callbacks_get_the_weights_from_before_and_after(tmp_path):
    result = train(tmp_path, samples=lambda weights, _: [("slope", json.dumps(weights["slope"].tolist()))])
    (sample,) = result.samples
    assert json.loads(sample["before"]) == [0] * 8
    np.testing.assert_allclose(json.loads(sample["after"]), adam_in_numpy()[1], atol=1e-4)
