"""Fine-tuning a vision transformer to classify."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from PIL import Image

import meshwright
from meshwright import InputError, api, registry
from meshwright.config.load import finetune_config
from meshwright.nn.weights import named
from meshwright.store.weight_source import one_device_mesh
from meshwright.training.planner import Planner
from tests.support import images, vits
from tests.support.references import require
from tests.support.setups import abstract_task
from tests.support.steps import cpus

PLAIN = {"augment.crop_min": 1, "augment.flip": 0, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights_of(reference):
    model = registry.LOADER.open(registry.family_of(reference), reference)
    return jax.device_get(model.load(named(model.blueprint()), one_device_mesh()))


@pytest.mark.parametrize("name", ["vit", "dinov2-gated"])
def test_the_losses_are_those_of_torchs_adamw(name, vit_folder, colours, tmp_path):
    torch = require("torch")
    settings = PLAIN | {"data.validation_fraction": 0, "optimizer.epsilon": 1e-5}
    options = {"steps": 6, "lr": 1e-3, "settings": settings, "cpu_devices": 1}
    run = meshwright.finetune(vit_folder(name), colours / "val", out=tmp_path / "run", **options).run
    theirs = vits.Theirs(vit_folder(name))
    parameters = list(theirs.model.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-3, eps=1e-5, weight_decay=0)
    inputs = theirs.inputs(sorted((colours / "val").rglob("*.png")))
    expected = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = theirs.model(**inputs, labels=torch.arange(3).repeat_interleave(5)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses(run), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"model.freeze_backbone": True}, set()),
        ({"lora.rank": 2, "lora.targets": "q_proj,down"}, {"query.weight", "down.weight"}),
    ],
)
def test_only_the_head_and_what_is_adapted_moves(settings, moved, vit_folder, colours, tmp_path):
    options = {"steps": 4, "batch_size": 8, "lr": 1e-2, "settings": settings, "cpu_devices": 1}
    result = meshwright.finetune(vit_folder("vit"), colours, out=tmp_path / "run", **options)
    before, after = weights_of(vit_folder("vit")), weights_of(result.run)
    changed = {".".join(name.split(".")[-2:]) for name in before if (before[name] != after[name]).any()}
    assert changed == {"head.weight", "head.bias", *moved}
    assert meshwright.evaluate(result.run, colours, cpu_devices=1).loss == pytest.approx(
        result.validation_loss, abs=1e-5
    )
    further = meshwright.finetune(result.run, colours, out=tmp_path / "further", **options | {"steps": 1})
    assert further.validation_loss_before == pytest.approx(result.validation_loss, abs=1e-5)


def test_a_coatnet_takes_adapters_too(trained, colours, tmp_path):
    result = meshwright.finetune(trained.run, colours, out=tmp_path / "run", lora=2, steps=3, lr=1e-2, cpu_devices=1)
    before, after = weights_of(trained.run), weights_of(result.run)
    changed = {name.split(".")[-2] for name in before if (before[name] != after[name]).any()}
    assert changed == {"head", "expand", "project", "query", "key", "value", "output", "up", "down"}
    assert meshwright.evaluate(result.run, colours, cpu_devices=1).loss == pytest.approx(
        result.validation_loss, abs=1e-5
    )


@pytest.mark.slow
def test_a_mesh_accumulation_and_remat_change_nothing(vit_folder, colours, tmp_path):
    settings = {"lora.rank": 2, "model.stochastic_depth": 0.3, "optimizer.epsilon": 1e-4}
    options = {"steps": 3, "batch_size": 8, "lr": 1e-3}
    one = meshwright.finetune(
        vit_folder("siglip"), colours, out=tmp_path / "one", settings=settings, cpu_devices=1, **options
    )
    settings |= {"compute.micro_batch_size": 4, "compute.remat": "full", "mesh": "data=2,fsdp=2,model=2"}
    many = meshwright.finetune(vit_folder("siglip"), colours, out=tmp_path / "many", settings=settings, **options)
    np.testing.assert_allclose(losses(many.run), losses(one.run), atol=1e-5)
    assert meshwright.evaluate(many.run, colours, mesh="fsdp=4,model=2").loss == pytest.approx(
        one.validation_loss, abs=1e-4
    )


def test_several_labels_an_image_are_learnt_judged_and_predicted(vit_folder, tmp_path, command):
    lines = ["path,label"]
    for index in range(40):
        present = [index & 1, index & 2, index & 4]
        images.noisy([220 if each else 30 for each in present], index).save(tmp_path / f"{index}.png")
        lines.append(
            f"{index}.png," + (";".join(name for name, each in zip("rgb", present, strict=True) if each) or "[]")
        )
    (tmp_path / "a.csv").write_text("\n".join(lines))
    settings = PLAIN | {"class_weights": "balanced", "data.validation_fraction": 0.2, "model.head_lr_scale": 5}
    options = {"steps": 60, "batch_size": 16, "lr": 3e-3, "settings": settings, "cpu_devices": 1}
    result = meshwright.finetune(vit_folder("dinov2"), tmp_path / "a.csv", out=tmp_path / "run", **options)
    assert "Average precision" in (result.run / "report.html").read_text()
    found = meshwright.evaluate(result.run, tmp_path / "a.csv", cpu_devices=1)
    assert (found.mean_average_precision, found.confusion, found.classes["r"]["examples"]) == (1, None, 20)
    yellow, black = meshwright.predict(
        result.run, [Image.open(tmp_path / f"{each}.png") for each in (3, 0)], cpu_devices=1
    )
    assert (sorted(yellow.labels), black.labels) == (["g", "r"], [])
    assert (
        vits.Theirs(meshwright.export(result.run, tmp_path / "out")).config.problem_type == "multi_label_classification"
    )
    assert "Mean average precision  100.00%" in command(f"eval {result.run} {tmp_path}/a.csv --cpu-devices 1")[1]


def test_the_report_names_each_class_and_each_mistakes_whole_path(vit_folder, colours, tmp_path):
    result = meshwright.finetune(vit_folder("vit"), colours, out=tmp_path / "run", steps=1, lr=1e-9, cpu_devices=1)
    page = (result.run / "report.html").read_text()
    mistakes = meshwright.evaluate(result.run, colours, cpu_devices=1).mistakes
    assert mistakes and all(each["file"].startswith(str(colours)) and each["file"] in page for each in mistakes)
    assert "Each class, weakest first" in page and "all 15 held-out examples" in page


@pytest.mark.parametrize("name", ["vit", "dinov2", "siglip", "xclip"])
def test_it_is_planned_without_data(name, vit_folder):
    full, adapted = (api.plan(str(vit_folder(name)), settings, "v5e-8", False) for settings in ({}, {"lora.rank": 1}))
    assert full.fits and adapted.parts["optimizer"] < full.parts["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["dinov2", "siglip", "xclip"])
def test_its_training_lowers_for_accelerators(name, platform, vit_folder):
    settings = {"mesh": "data=2,fsdp=2,model=2", "compute.dtype": "bfloat16", "lora.rank": 2}
    config = finetune_config(vit_folder(name), ["d"], {}, settings, registry.family_of(vit_folder(name)).recipe)
    hardware = dataclasses.replace(cpus(8, 2**34), platform=platform.replace("cuda", "gpu"))
    planner = Planner(abstract_task(config), hardware)
    text = planner.program(planner.surest()).lower(platform).as_text()
    assert "x48xbf16" in text or "x128xbf16" in text  # The width of an MLP.
    assert "meshwright_matmul" not in text


def test_settings_that_contradict_are_refused(vit_folder, colours, tmp_path):
    for name, settings, message in [
        ("vit", {"lora.rank": 2, "model.freeze_backbone": True}, "keep one"),
        ("vit", {"lora.rank": 2, "lora.targets": "gate"}, "no such layer"),
        ("vit", {"class_weights": "even"}, "should be balanced"),
        ("vit", {"class_weights.bleu": 2}, "Did you mean 'blue'"),
        ("vit", {"data.image_size": 4}, "multiples of 8"),
        ("xclip", {"recipe": "classify"}, "takes clips"),
    ]:
        with pytest.raises(InputError, match=message):
            meshwright.finetune(vit_folder(name), colours, out=tmp_path / "run", settings=settings, cpu_devices=1)
