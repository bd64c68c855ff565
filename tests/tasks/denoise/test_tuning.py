"""Classes, no conditioning, EDM and LoRA on the one loop; scores; and our own export."""

import gc
import json
import shutil

import jax
import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.config.load import load_config
from meshwright.models.imagen.distances import frechet_distance, kernel_distance
from meshwright.models.imagen.family import ImagenModel
from meshwright.store.run_folder import RunFolder
from meshwright.store.weight_source import one_device_mesh
from tests.support import captions, tiny
from tests.support.references import require
from tests.support.setups import prepared
from tests.tasks.denoise.test_training import colour_of

BRIEF = {"samples.prompts": [], "data.validation_fraction": 0}


def without_text(data, out, conditioning, **architecture):
    config = captions.config(data, None) | {"samples": {"steps": 8}}
    config["model"] = {"name": "imagen-tiny", "architecture": captions.STAGES[1] | architecture}
    return meshwright.train(config, out=out, settings={"model.conditioning": conditioning}, cpu_devices=1).run


@pytest.mark.slow
def test_a_model_of_classes_learns_them_with_edm_and_self_conditioning(colours, tmp_path, command):
    run = without_text(
        colours, tmp_path / "run", "classes", schedule="edm", edm={"log_sigma_mean": 0.5}, self_conditioning=True
    )
    drawings = meshwright.draw(run, ["red", "Blue", "green"], seed=0, cpu_devices=1)
    assert [colour_of(each.pixels) for each in drawings] == ["red", "blue", "green"]
    assert drawings[0].settings["stages"][0]["sampler"] == "edm"
    assert meshwright.evaluate(run, colours / "val/red", cpu_devices=1).examples == 5  # They have no labels.
    assert "Did you mean 'green'?" in command(f"generate {run} gren --out drawn")[2]
    assert len({colour_of(each.pixels) for each in meshwright.draw(run, n=12, seed=0, cpu_devices=1)}) > 1


@pytest.mark.slow
def test_an_unconditional_model_learns_its_images(painted, tmp_path, command):
    run = without_text(painted / "train/red", tmp_path / "run", "none")
    assert "does not use the captions or labels of 8 images" in RunFolder(run).read_summary()["notes"][0]
    assert {colour_of(each.pixels) for each in meshwright.draw(run, n=4, seed=0, cpu_devices=1)} == {"red"}
    for options, message in (("wall", "takes no prompt"), ("--guidance 3", "which guidance needs")):
        assert message in command(f"generate {run} {options} --out drawn")[2]
    assert (
        meshwright.evaluate(run, painted / "train/red", cpu_devices=1).loss
        < meshwright.evaluate(run, painted / "train/blue").loss
    )


def test_what_a_model_is_told_follows_from_it_and_the_data(pipeline_folder, colours, painted):
    def setup(name, data, **settings):
        return prepared(
            load_config(
                {"recipe": "diffusion"}, {"model.path": pipeline_folder(name), "data.path": str(data)} | settings
            )
        )

    assert "3 classes" in setup("ddpm", colours).facts["Data"]
    assert "no captions or classes" in setup("ddpm", colours / "train/red").facts["Data"]
    assert "15 held out" in setup("ddpm", colours, **{"model.conditioning": "none"}).facts["Data"]
    assert {
        label for _, label in setup("if-1", colours, **{"model.conditioning": "classes"}).batches.listing(np.arange(33))
    } == {"red", "green", "blue"}
    with pytest.raises(InputError, match="have no captions"):
        setup("if-1", colours)
    with pytest.raises(InputError, match="reads no text"):
        setup("ddpm", painted, **{"model.conditioning": "captions"})


def test_a_model_keeps_its_classes_when_it_gains_others(pipeline_folder):
    (model,) = ImagenModel.cascade(pipeline_folder("classes")).values()
    grown = model.with_classes(["1", "owl"])
    before, after = (np.asarray(each.on_devices(one_device_mesh()).classes) for each in (model, grown))
    assert (grown.classes.names, grown.lacks("classes"), model.with_classes(["2"])) == (
        ["0", "1", "2", "owl"],
        False,
        model,
    )
    np.testing.assert_allclose(after, [*before, before.mean(0), before.mean(0)], atol=1e-6)


def test_the_encoder_is_freed_once_the_captions_are_cached(painted, tmp_path):
    setup = prepared(load_config(captions.config(painted, captions.save_t5(tmp_path / "t5", seed=7)), {}))
    before = {id(each) for each in jax.live_arrays()}
    setup.origin()
    gc.collect()
    assert setup.batches.training(np.arange(2))["text"].any()
    assert [each.shape for each in jax.live_arrays() if id(each) not in before and each.ndim > 1] == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("ddpm", 2), ("if-1", None), ("if-2", 2)])
def test_tuning_is_the_same_on_eight_devices(pipeline_folder, painted, tmp_path, name, lora, record_property):
    def losses(out, **options):
        settings = BRIEF | {"optimizer.epsilon": 1e-4} | options.pop("settings", {})
        given = {"steps": 4, "batch_size": 8, "lr": 1e-3, "lora": lora, "settings": settings}
        return tiny.metrics(
            meshwright.finetune(pipeline_folder(name), painted, out=tmp_path / out, **given, **options).run
        )

    eight = losses("eight", cpu_devices=8, mesh="data=2,fsdp=2,model=2", settings={"compute.remat": "full"})
    error = float(np.abs(np.subtract(losses("one", cpu_devices=1), eight)).max())
    record_property("error", error)
    assert error < 1e-4


@pytest.mark.slow
def test_a_lora_run_resumes_exactly_and_knows_its_base(pipeline_folder, colours, tmp_path):
    base = shutil.copytree(pipeline_folder("ddpm"), tmp_path / "base")
    options = {"steps": 4, "lora": 2, "checkpoint_every": 2, "settings": BRIEF, "cpu_devices": 1}
    run = meshwright.finetune(base, colours, out=tmp_path / "run", **options).run
    whole = tiny.metrics(run)
    shutil.rmtree(run / "checkpoints/4")
    meshwright.finetune(base, colours, out=run, **options)
    assert tiny.metrics(run) == whole
    assert RunFolder(run).read()[0].samples.threshold == 0  # As the pipeline has it.
    base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="which is gone"):
        meshwright.draw(run)


@pytest.mark.slow
def test_our_own_cascade_is_exported_and_opens_again(base, painted, t5, tmp_path):
    run = shutil.copytree(base.run, tmp_path / "run")
    captions.train(painted, t5, run, {"steps": 2, "samples.prompts": []}, stage=2)
    export = meshwright.export(run, tmp_path / "export", format="safetensors")
    assert json.loads((export / "stage-2/config.json").read_text())["format_version"] == 1
    one, other = (meshwright.draw(each, "a red wall", seed=0, cpu_devices=1)[0].pixels for each in (run, export))
    assert (one.shape, np.array_equal(one, other)) == ((16, 16, 3), True)
    tuned = meshwright.finetune(export, painted, out=tmp_path / "tuned", steps=1, lora=2, cpu_devices=1)
    assert tuned.steps == 1 and colour_of(meshwright.draw(tuned.run, "a blue wall", cpu_devices=1)[0].pixels) == "blue"


@pytest.mark.slow
def test_the_scores_are_those_of_transformers_features(base, painted, vit_folder, command):
    torch, transformers = require("torch"), require("transformers")
    from meshwright.data.images.captioned import square
    from meshwright.data.images.stored_image import StoredImage
    from meshwright.data.order import shuffled

    dino, siglip = vit_folder("dinov2"), vit_folder("siglip")
    found = json.loads(command(f"eval {base.run} {painted} --features {dino} --prompt-scorer {siglip} --json")[1])
    files = sorted((painted / "val").rglob("*.png"))
    files = [files[index] for index in shuffled(np.arange(12), 12, "judged")]
    prompts = [each.with_suffix(".txt").read_text().strip() for each in files]
    model = meshwright.load(base.run, cpu_devices=1)
    images = [np.asarray(square(StoredImage("", None, each), 4)) for each in files]
    images += [model.draw(prompt, seed=seed)[0].pixels for seed, prompt in enumerate(prompts)]

    processor = transformers.AutoImageProcessor.from_pretrained(dino)
    pixels = processor(images, return_tensors="pt", input_data_format="channels_last")
    with torch.no_grad():
        features = transformers.AutoModel.from_pretrained(dino)(**pixels).pooler_output.numpy()
    assert found["frechet_distance"] == pytest.approx(frechet_distance(features[:12], features[12:]), rel=0.02)
    assert found["kernel_distance"] == pytest.approx(kernel_distance(features[:12], features[12:]), rel=0.02)
    vectors = meshwright.embed(siglip, images, sentences=prompts, cpu_devices=1)
    scores = 100 * (vectors.images.reshape(2, 12, -1) * vectors.text[None]).sum(2).mean(1)
    assert [found["real_prompt_score"], found["prompt_score"]] == pytest.approx(scores, abs=0.05)
    assert "12 samples" in found["comparable_with"]["frechet_distance"] and len(found["comparable_with"]) == 3
    assert "reads no text" in command(f"eval {base.run} {painted} --prompt-scorer {dino}")[2]
