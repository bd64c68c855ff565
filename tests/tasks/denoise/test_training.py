"""A cascade on the one loop, and what is done with it afterwards."""

import json
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import meshwright
from meshwright.config.load import load_config
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.denoising import denoising_errors
from meshwright.models.imagen.samplers import Move
from meshwright.models.imagen.sampling import Progress, predict
from meshwright.models.imagen.unet import UNet
from meshwright.store.run_folder import FORMAT_VERSION, RunFolder
from tests.support import captions, images, tiny
from tests.support.hosts import MESHWRIGHT, on_hosts, wait_for
from tests.support.setups import prepared

SHORT = {"steps": 6, "samples.prompts": []}


def colour_of(pixels):
    return min(images.COLOURS, key=lambda name: np.abs(pixels.mean((0, 1)) - images.COLOURS[name]).sum())


def test_generate_draws_its_prompt_and_writes_how(base, command):
    line = f"generate {base.run} 'a red wall' -n 2 --seed 7 --out drawn --cpu-devices 1 --json"
    first, second = json.loads(command(line)[1])["pictures"]
    image = Image.open(second["file"])
    assert (second["file"], image.text["prompt"], colour_of(np.array(image))) == (
        "drawn/a-red-wall-8.png",
        "a red wall",
        "red",
    )
    assert json.loads(image.text["settings"])["stages"][0]["guidance"] == 2
    again = meshwright.draw(base.run, ["a red wall", "a blue wall"], seed=8, out="drawn", cpu_devices=1)
    assert (again[0].file.name, colour_of(again[1].pixels)) == ("a-red-wall-8-2.png", "blue")
    assert np.array_equal(again[0].pixels, image) and not np.array_equal(Image.open(first["file"]), image)


def test_the_report_shows_prompts_as_training_goes(base):
    page = (base.run / "report.html").read_text()
    assert page.index("Real images") < page.index("Step 50") < page.index("Step 100") < page.index("After training")
    assert page.count("a green wall</figcaption>") == 4


def test_the_average_keeps_up_with_the_live_weights(base, painted, tmp_path):
    live = shutil.copytree(base.run, tmp_path / "live")
    settings = json.loads((live / "config.json").read_text())
    tiny.edit_json(live / "config.json", optimizer=settings["optimizer"] | {"average_decay": 0})
    averaged, loss = (meshwright.evaluate(each, painted, cpu_devices=1).loss for each in (base.run, live))
    assert averaged == pytest.approx(base.validation_loss, abs=1e-5)
    assert 0 < abs(averaged - loss) < 0.2 * loss < 0.1 * base.validation_loss_before


def test_images_out_of_range_are_refused(t5, tmp_path):
    Image.fromarray(np.full((8, 8), 255, np.float32)).save(tmp_path / "a.tiff")
    (tmp_path / "a.txt").write_text("a wall")
    with pytest.raises(meshwright.InputError, match="255, not within 0 to 1"):
        captions.train(tmp_path, t5, tmp_path / "run")
    with pytest.raises(TypeError, match="only bytes"):
        diffusion.from_bytes(np.full((1, 2, 2, 3), 255, np.float32))


def test_training_and_sampling_condition_alike(painted, t5, monkeypatch):
    setup, seen = prepared(load_config(captions.config(painted, t5, 2), {"model.architecture.crop_size": None})), []
    batch, task = setup.batches.training(np.arange(2)), setup.task
    batch["times"][:, 1] = 0.3
    monkeypatch.setattr(UNet, "__call__", lambda _, noisy, levels, text, small, *__: seen.append(small) or noisy)

    @jax.jit
    def both(batch):
        denoising_errors(task.blueprint, batch, None)
        state = Progress(*[batch["pixels"].astype("float32")] * 2)
        predict(task.blueprint, batch | {"noise_level": batch["times"][:, 1]}, state, Move(0.0, 0.0, 0, 0), None)
        return seen

    training, sampling = both(batch)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), training, sampling)
    signal = float(jax.nn.sigmoid(training.times[0])) ** 0.5 * (batch["pixels"].mean() / 127.5 - 1)
    assert float(training.pixels.mean()) == pytest.approx(signal, abs=0.2)


def test_a_crop_and_its_small_copy_show_the_same_place(t5, tmp_path):
    ramp = np.arange(16) * 16
    Image.fromarray(np.stack(np.broadcast_arrays(ramp[:, None], ramp[None], 0), 2).astype(np.uint8)).save(
        tmp_path / "a.png"
    )
    (tmp_path / "a.txt").write_text("a wall")
    batch = prepared(load_config(captions.config(tmp_path, t5, 2), {})).batches.training(np.arange(200))
    np.testing.assert_allclose(batch["pixels"].reshape(200, 2, 4, 2, 4, 3).mean((2, 4)), batch["small"], atol=3)
    assert (len(set(batch["small"][:, 0, 0, 0])), 10 < (batch["words"] == 1).sum() < 32) == (3, True)


@pytest.mark.slow
def test_a_second_stage_joins_the_cascade_and_is_judged_by_a_classifier(base, painted, t5, tmp_path, command):
    run = tmp_path / "cascade"
    assert captions.train(painted, t5, run, {"min_snr_gamma": 5}, stage=2).run == run / "stage-2"
    assert "Stage 1 of" in command(f"generate {run} wall --out drawn")[2]
    shutil.copytree(base.run, run, dirs_exist_ok=True)
    options = {"seed": 1, "sampler": "ddpm", "negative": "a red wall", "guidance": [2, 1]}
    one, eight = (meshwright.draw(run, ["a blue wall", "a green wall"], cpu_devices=each, **options) for each in (1, 8))
    assert [(each.pixels.shape, colour_of(each.pixels)) for each in one] == [
        ((16, 16, 3), "blue"),
        ((16, 16, 3), "green"),
    ]
    np.testing.assert_allclose(one[1].pixels.astype(int), eight[1].pixels, atol=2)
    judge = images.train(painted, tmp_path / "judge", {"steps": 30}).run
    good, bad = (
        json.loads(command(f"eval {run} {painted} --classifier {judge} --json --cpu-devices 1 {more}")[1])
        for more in ("", "--set samples.guidance=0 --set samples.negative=red")
    )
    assert (list(good["stage_losses"]), good["drawn"]) == (["1", "2"], 12)
    assert good["frechet_distance"] < bad["frechet_distance"]
    tuned = meshwright.finetune(run, painted, out=tmp_path / "tuned", settings={"stage": 2} | SHORT, cpu_devices=1)
    assert tuned.validation_loss_before == pytest.approx(good["stage_losses"]["2"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
def test_eight_devices_and_two_hosts_give_the_same_losses(painted, t5, tmp_path, record_property, stage):
    one = captions.train(painted, t5, tmp_path / "one", SHORT, stage).run
    layout = {"mesh": "data=2,fsdp=2,model=2", "compute.remat": "full", "compute.micro_batch_size": 8}
    eight = captions.train(painted, t5, tmp_path / "eight", SHORT | layout, stage, cpu_devices=8).run
    (tmp_path / "config.json").write_text(json.dumps(captions.config(painted, t5, stage)))
    line = "train config.json steps=6 validate_every=3 --mesh fsdp=2 --platform cpu --out two"
    (status, _, log), other = on_hosts([line], [line], folder=tmp_path)
    assert (status, other[0]) == (0, 0), log
    runs = (eight, tmp_path / "two" / one.relative_to(tmp_path / "one"))
    errors = [float(np.abs(np.subtract(tiny.metrics(one), tiny.metrics(each))).max()) for each in runs]
    record_property("errors", errors)
    assert max(errors) < 1e-5


def test_a_run_resumes_exactly(base, painted, t5, tmp_path):
    run = shutil.copytree(base.run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/150")
    RunFolder(run).rewind_metrics(RunFolder(run).checkpoints.latest())
    assert len(tiny.metrics(run)) < 150
    captions.train(painted, t5, run)
    assert tiny.metrics(run) == tiny.metrics(base.run)
    with pytest.raises(meshwright.InputError, match="the text encoder has changed"):
        captions.train(painted, captions.save_t5(tmp_path / "other", 1), run)
    with pytest.raises(meshwright.InputError, match="trained with another text encoder"):
        meshwright.draw(run, "a wall", settings={"model.encoder": tmp_path / "other"})


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(painted, t5, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(captions.config(painted, t5)))
    line = f"train {tmp_path}/config.json steps=400 checkpoint_every=20 --platform cpu --out {tmp_path}/"
    subprocess.run([*MESHWRIGHT, *f"{line}whole".split()], check=True)
    victim = subprocess.Popen([*MESHWRIGHT, *f"{line}killed".split()])
    wait_for((tmp_path / "killed/checkpoints/40").exists, victim)
    victim.kill()
    assert (victim.wait(), len(tiny.metrics(tmp_path / "killed")) < 400) == (-9, True)
    subprocess.run([*MESHWRIGHT, *f"{line}killed".split()], check=True)
    for key in ("loss", "validation_loss"):
        assert tiny.metrics(tmp_path / "killed", key) == tiny.metrics(tmp_path / "whole", key)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate RUN wall", "Add --out"),
        ("generate RUN wall --out new --temperature 1", "--temperature is for language models"),
        ("generate MODEL wall --guidance 2", "--guidance is for diffusion models"),
        ("generate RUN --out new", "needs a prompt"),
        ("train imagen-tiny data.path=DATA lora.rank=4 --out new", "still random"),
        ("export RUN new --format diffusers", "did not come from diffusers"),
        ("eval RUN DATA --limit 5", "Add --features"),
        ("generate RUN wall --out new --sampler euler", "'ddim' or 'ddpm'"),
        ("generate RUN wall --out new --guidance 1 --negative red", "does nothing"),
        ("generate RUN wall --out new --set stage=2", "no trained stage 2"),
        ("generate RUN wall --out new -n 1000000000", "past the limit"),
        ("generate imagen-tiny wall --out new", "no trained Imagen"),
        ("predict RUN DATA", "is a diffusion model"),
        ("eval MODEL STORY --classifier RUN", "takes no --classifier"),
        ("train imagen-tiny data.path=DATA stage=3 --out new", "has 2 stages"),
        ("train imagen-tiny data.path=DATA model.architecture.image_size=18 --out new", "multiples of 4"),
    ],
)
def test_mistakes_are_named(base, painted, command, line, message):
    status, _, log = command(line.replace("RUN", str(base.run)).replace("DATA", str(painted)))
    assert (status, message in log, Path("new").exists()) == (2, True, False), log


def test_plan(command):
    plan = json.loads(command("plan imagen-1024 --on v4-256 --json")[1])
    assert (plan["fits"], plan["batch_size"], plan["image_size"]) == (True, 2048, 256)
    assert (plan["encoder_parameters"] // 10**8, plan["encoder_bytes_per_device"] // 10**8) == (47, 23)
    small = command("plan imagen-64 model.architecture.widths=64,64,64,64 --on t4")[1]
    assert all(words in small for words in ("It fits", "Encoder    4.76B parameters, 8.9 GiB"))


@pytest.mark.parametrize("target", ["v3-8", "l4"])
@pytest.mark.parametrize("preset", ["imagen-30m", "imagen-300m", "imagen-300m stage=2"])
def test_the_middle_presets_fit_one_machine(command, preset, target):
    assert json.loads(command(f"plan {preset} --on {target} --json")[1])["fits"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes_as_it_would_have(version, tmp_path, monkeypatch):
    """Never regenerate `stored/`: it holds a second stage stopped at step 3 of 6, and what its release made of it."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / f"v{version}", tmp_path / "stored"))
    meshwright.train("run/stage-2/config.json", out="run", cpu_devices=1)
    np.testing.assert_allclose(
        tiny.metrics(Path("run/stage-2")), json.loads(Path("expected.json").read_text())["losses"], atol=1e-3
    )
