"""A classifier on the one loop."""

import json
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshwright
from meshwright.config.load import load_config, preset_names
from meshwright.config.run import OptimizerConfig
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.nn.weights import Weight, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Axis
from meshwright.registry import LOADER
from meshwright.training.optimizer import Optimizer
from tests.support import images, tiny
from tests.support.hosts import MESHWRIGHT, on_hosts, wait_for
from tests.support.references import require
from tests.support.setups import abstract_task


def weights_of(run, **preprocessing):
    source = LOADER.open(CoAtNetModel, run)
    specs = named(source.changed(preprocessing=preprocessing).blueprint())
    return jax.device_get(source.load(specs, build_mesh(MeshShape(), jax.devices()[:1])))


def largest_difference(one, other, ending=""):
    return max(np.abs(one[name] - other[name]).max() for name in one if name.endswith(ending))


def test_the_average_keeps_up_with_the_live_weights(trained, colours, tmp_path):
    live = shutil.copytree(trained.run, tmp_path / "live")
    settings = json.loads((live / "config.json").read_text())
    settings["optimizer"]["average_decay"] = 0
    (live / "config.json").write_text(json.dumps(settings))
    loss = meshwright.evaluate(live, colours, cpu_devices=1).loss
    assert trained.top1 == 1
    assert 0 < abs(trained.validation_loss - loss) < 0.1 * trained.validation_loss_before


@pytest.mark.parametrize("devices", [1, 8])
def test_eval_gives_the_last_validation(trained, colours, devices):
    found = meshwright.evaluate(trained.run, colours, cpu_devices=devices)
    assert (found.examples, found.top1, found.top5) == (15, trained.top1, 1)
    assert found.loss == pytest.approx(trained.validation_loss, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [pytest.param("data=8", marks=pytest.mark.slow), "data=2,fsdp=2,model=2"])
def test_eight_devices_give_the_same_losses_and_statistics(colours, tmp_path, record_property, mesh):
    short = {"steps": 10, "optimizer.warmup_steps": 5}
    one = images.train(colours, tmp_path / "one", short)
    eight = images.train(colours, tmp_path / "eight", short | {"mesh": mesh, "compute.remat": "full"}, cpu_devices=8)
    losses = np.abs(np.subtract(tiny.metrics(one.run), tiny.metrics(eight.run))).max()
    statistics = largest_difference(weights_of(one.run), weights_of(eight.run), (".mean", ".variance"))
    record_property("errors", (float(losses), float(statistics)))
    assert max(losses, statistics) < 1e-4
    assert eight.validation_loss == pytest.approx(one.validation_loss, abs=1e-4)


def test_a_run_resumes_exactly_from_any_checkpoint(trained, colours, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    for step in range(40, 101, 10):
        shutil.rmtree(run / "checkpoints" / str(step))
    images.train(colours, run)
    assert tiny.metrics(run) == tiny.metrics(trained.run)
    assert largest_difference(weights_of(run), weights_of(trained.run)) == 0


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(colours, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(images.config(colours)))
    line = f"train {tmp_path}/config.json steps=300 checkpoint_every=20 --platform cpu --out {tmp_path}/"
    subprocess.run([*MESHWRIGHT, *f"{line}whole".split()], check=True)
    victim = subprocess.Popen([*MESHWRIGHT, *f"{line}killed".split()])
    wait_for((tmp_path / "killed/checkpoints/40").exists, victim)
    victim.kill()
    assert (victim.wait(), len(tiny.metrics(tmp_path / "killed")) < 300) == (-9, True)
    subprocess.run([*MESHWRIGHT, *f"{line}killed".split()], check=True)
    assert tiny.metrics(tmp_path / "killed") == tiny.metrics(tmp_path / "whole")
    assert largest_difference(weights_of(tmp_path / "killed"), weights_of(tmp_path / "whole")) == 0


@pytest.mark.slow
def test_two_hosts_train_fine_tune_and_score_as_one_does(trained, colours, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(images.config(colours)))
    lines = [
        "train config.json --mesh fsdp=2 --out run",
        f"finetune run {colours} --steps 2 --set data.image_size=24 --set model.freeze_backbone=true --out tuned",
        f"eval {trained.run} {colours} --json",
    ]
    (status, output, log), other = on_hosts(*[[f"{line} --platform cpu" for line in lines]] * 2, folder=tmp_path)
    assert (status, other[0]) == (0, 0), log
    np.testing.assert_allclose(tiny.metrics(tmp_path / "run")[:20], tiny.metrics(trained.run)[:20], atol=1e-4)
    scores = json.loads(output.splitlines()[-1])
    assert (scores["examples"], scores["loss"]) == (15, pytest.approx(trained.validation_loss, abs=1e-5))


def test_other_images_or_labels_do_not_resume_a_run(trained, colours, tmp_path):
    data, run = shutil.copytree(colours, tmp_path / "data"), shutil.copytree(trained.run, tmp_path / "run")
    images.noisy((0, 0, 0), 9).save(data / "train/red/red00.png")
    with pytest.raises(meshwright.InputError, match="the data has changed"):
        images.train(data, run)


def test_fine_tuning_a_new_head_at_a_new_size_leaves_a_frozen_backbone(trained, colours, tmp_path):
    data = shutil.copytree(colours / "train", tmp_path / "data", ignore=shutil.ignore_patterns("green"))
    settings = {"model.freeze_backbone": True, "data.image_size": 24, "optimizer.name": "lamb", "loss": "bce"}
    result = meshwright.finetune(
        trained.run, data, out=tmp_path / "run", steps=30, lr=0.1, settings=settings, cpu_devices=1
    )
    before, after, table = weights_of(trained.run, image_size=24), weights_of(result.run), "blocks.1.offsets"
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"head.weight", "head.bias"}
    assert {each.label for each in meshwright.predict(result.run, colours / "val/red", cpu_devices=1)} == {"red"}
    torch = require("torch")
    expected = torch.nn.functional.interpolate(
        torch.tensor(weights_of(trained.run)[table])[None], (5, 5), mode="bilinear"
    )
    np.testing.assert_allclose(after[table], expected[0], atol=1e-6)


@pytest.mark.slow
def test_accumulating_says_that_statistics_are_split(colours, tmp_path):
    result = images.train(colours, tmp_path / "run", {"steps": 30, "compute.micro_batch_size": 8})
    assert ["over 8 examples at a time" in each for each in result.notes] == [True]
    assert result.top1 == 1


def test_the_commands(trained, colours, command):
    Path("<b>.jpg").write_text("no image")
    status, output, log = command(
        f"predict {trained.run} {colours}/val/blue/blue00.png '<b>.jpg' --json --cpu-devices 1"
    )
    good, bad = json.loads(output)["predictions"]
    assert (status, good["label"], len(good["top"]), bad["label"]) == (0, "blue", 3, None)
    assert "1 unreadable image" in log
    assert "Top 1  100.00%" in command(f"eval {trained.run} {colours} --cpu-devices 1")[1]
    shown = json.loads(command(f"train {trained.run}/config.json --show-batch --show-step 3 --json")[1])
    assert len(shown["pictures"]) == 12
    plan = json.loads(command("plan coatnet-0 --on v3-8 --batch-size 512 --json")[1])
    assert (plan["fits"], plan["image_size"], plan["num_micro_batches"], plan["parameters"] // 10**6) == (
        True,
        224,
        1,
        25,
    )
    assert "12 images of 16 pixels" in command(f"plan {trained.run} --on h100x1")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate RUN hello", "is an image classifier"),
        ("export RUN new --format peft", "timm"),
        ("predict MODEL DATA", "not an image classifier"),
        ("eval RUN DATA --window 8", "takes no --window"),
        ("finetune RUN DATA --lora 4 --set model.freeze_backbone=true --out new", "keep one"),
        ("finetune coatnet-0 DATA --out new", "has no trained weights"),
        ("train coatnet-0 data.path=DATA data.image_size=100 --out new", "multiples of 32, such as 128"),
        ("train coatnet-0 data.path=DATA data.mean=123,116,103 --out new", "from 0 to 1"),
        ("train coatnet-0 data.path=DATA model.name=coatnet0 --out new", "Did you mean 'coatnet-0'"),
        ("train coatnet-0 data.path=DATA/train/red --out new", "only the class|no labels"),
        ("train coatnet-0 data.path=DATA augment.mixupp=1 --out new", "Did you mean 'augment.mixup'"),
        ("finetune MODEL STORY --out RUN", "a run of the classify recipe"),
    ],
)
def test_mistakes_are_named(trained, colours, command, line, message):
    status, _, log = command(line.replace("RUN", str(trained.run)).replace("DATA", str(colours)))
    assert (status, any(each in log for each in message.split("|")), Path("new").exists()) == (2, True, False), log


def test_the_report_shows_images_and_keeps_names_as_text(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "<i>red")
    images.noisy(images.COLOURS["green"], 0).save(data / "val/blue/odd.png")
    page = (images.train(data, tmp_path / "run", {"steps": 40}).run / "report.html").read_text()
    assert "<i>" not in page
    assert all(each in page for each in ("&lt;i&gt;red", "blue, taken for green", "odd.png", "Held-out accuracy"))
    assert page.count("data:image/png") == 17


def test_every_preset_can_be_built():
    presets = {
        name: abstract_task(load_config(name, {"data.path": "d"})) for name in preset_names() if "coatnet" in name
    }
    short = presets["coatnet-a3"].config
    assert (short.optimizer.name, short.optimizer.lr, short.data.image_size, short.epochs) == ("lamb", 8e-3, 160, 100)
    assert presets["coatnet-7"].num_parameters == pytest.approx(2.44e9, rel=0.03)


def test_lamb_is_optaxs_layer_by_layer():
    random, axes = np.random.default_rng(0), (Axis("layers", 2), Axis("a", 3), Axis("b", 4))
    settings = OptimizerConfig(name="lamb", weight_decay=0.1, clip_norm=0, epsilon=1e-6)
    ours, theirs = Optimizer(settings, {"w": Weight(axes, layers=(0, 1))}), optax.lamb(0.05, weight_decay=0.1)
    weights = {"w": jnp.asarray(random.normal(size=(2, 3, 4)), jnp.float32)}
    state, layers = {name: jnp.zeros(spec.shape) for name, spec in ours.state.items()}, list(weights["w"])
    their_state = theirs.init(layers)
    for step in range(3):
        gradient = jnp.asarray(random.normal(size=(2, 3, 4)), jnp.float32)
        weights, state, _ = ours.update(weights, state, {"w": gradient}, jnp.int32(step), jnp.float32(0.05))
        with jax.numpy_dtype_promotion("standard"):
            updates, their_state = theirs.update(list(gradient), their_state, layers)
        layers = optax.apply_updates(layers, updates)
    np.testing.assert_allclose(weights["w"], np.stack(layers), atol=1e-5)


@pytest.mark.parametrize("loss", ["softmax", "bce"])
def test_mixed_and_smoothed_losses_are_timms(loss):
    torch, timm = require("torch"), images.timm()
    settings = {"data.path": "d", "model.num_classes": 5, "label_smoothing": 0.1, "loss": loss, "bce_threshold": None}
    task = abstract_task(load_config("coatnet-a2", settings))
    logits, labels = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32), np.array([0, 3, 3, 1])
    batch = {"labels": np.stack([labels, labels[::-1]], 1), "shares": np.full(4, 0.3, np.float32)}
    targets = timm.data.mixup.mixup_target(torch.tensor(labels), 5, 0.3, 0.1)
    theirs = timm.loss.BinaryCrossEntropy() if loss == "bce" else timm.loss.SoftTargetCrossEntropy()
    assert task._losses(logits, batch).mean() == pytest.approx(theirs(torch.tensor(logits), targets).item(), abs=1e-5)


@pytest.mark.slow
def test_a_language_model_is_averaged_too(llama, story, tmp_path):
    live = tiny.finetune(llama, story, tmp_path / "live", steps=4)
    averaged = tiny.finetune(llama, story, tmp_path / "averaged", steps=4, settings={"optimizer.average_decay": 0.9})
    assert tiny.metrics(live.run) == pytest.approx(tiny.metrics(averaged.run))
    scores = [meshwright.load(each, cpu_devices=1).logprobs("the keeper") for each in (llama, live.run, averaged.run)]
    assert 0 < np.abs(scores[2] - scores[1]).mean() < np.abs(scores[0] - scores[1]).mean()
