"""VATT on the one loop, and what is done with it afterwards."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright
from meshwright.config.load import load_config
from meshwright.models.vatt.family import VattModel
from meshwright.nn.weights import abstract, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.registry import LOADER
from meshwright.store.run_folder import FORMAT_VERSION, RunFolder
from tests.support import clips, tiny
from tests.support.hosts import on_hosts
from tests.support.setups import abstract_task, prepared

ONE = build_mesh(MeshShape(), jax.devices()[:1])
ONE_STEP = {"steps": 1, "optimizer.beta1": 0}  # Adam's first moment is then the gradient.


def weights_of(run):
    source = LOADER.open(VattModel, run)
    return jax.device_get(source.load(named(source.description.blueprint()), ONE))


def first_step(run):
    specs = {f"mu.{name}": spec for name, spec in named(LOADER.open(VattModel, run).description.blueprint()).items()}
    specs = {name: spec for name, spec in specs.items() if not name.endswith((".mean", ".variance"))}
    moments = RunFolder(run).checkpoints.restore(1, {"optimizer": abstract(specs, ONE, jnp.float32)})["optimizer"]
    return jax.device_get(moments) | {key: np.array(tiny.metrics(run, key)[0]) for key in ("loss", "validation_loss")}


@pytest.fixture(scope="module")
def alone(walls, tmp_path_factory):
    return first_step(clips.train(walls, tmp_path_factory.mktemp("runs") / "alone", ONE_STEP).run)


def assert_same_step(run, alone, record_property, bound=1e-5):
    """Gradients reach 90 here, where float32's own steps are 8e-6, so an error counts against its tensor's size."""
    found = first_step(run)
    assert found.pop("validation_loss") == pytest.approx(alone["validation_loss"], rel=1e-3)  # After Adam's step.
    errors = {name: float(np.abs(each - alone[name]).max()) for name, each in found.items()}
    error = max(errors[name] / max(1.0, float(np.abs(each).max())) for name, each in found.items())
    record_property("errors", {"loss": errors["loss"], "relative": error, "absolute": max(errors.values())})
    assert error < bound < np.abs(alone["mu.towers.text.words"]).max() / 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        pytest.param(2, {"mesh": "data=2"}, marks=pytest.mark.slow),
        pytest.param(8, {"mesh": "data=8"}, marks=pytest.mark.slow),
        pytest.param(1, {"compute.micro_batch_size": 5, "compute.remat": "mlp"}, marks=pytest.mark.slow),
        (8, {"mesh": "data=2,fsdp=2,model=2", "compute.micro_batch_size": 8, "compute.remat": "full"}),
    ],
)
def test_no_mesh_or_micro_batch_changes_the_loss_or_gradient(
    walls, alone, tmp_path, record_property, devices, settings
):
    result = clips.train(walls, tmp_path / "run", ONE_STEP | settings, cpu_devices=devices)
    assert_same_step(result.run, alone, record_property)
    assert result.notes == []


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "bound"), [("data=2", 1e-5), ("model=2", 2e-5)])
def test_two_hosts_train_and_retrieve_as_one_does(walls, alone, pretrained, tmp_path, record_property, mesh, bound):
    """A `model` axis reorders the sum within every product, which takes the leading token's gradient past 1e-5."""
    (tmp_path / "config.json").write_text(json.dumps(clips.config(walls) | {"mesh": mesh}))
    lines = ["train config.json steps=1 optimizer.beta1=0 --out run", f"eval {pretrained.run} {walls} --json"]
    (status, output, log), other = on_hosts(*[[f"{line} --platform cpu" for line in lines]] * 2, folder=tmp_path)
    assert (status, other[0]) == (0, 0), log
    assert_same_step(tmp_path / "run", alone, record_property, bound)
    assert json.loads(output.splitlines()[-1])["retrieval"] == meshwright.evaluate(pretrained.run, walls).retrieval


def test_the_loss_is_the_mean_of_its_terms(pretrained):
    loss, audio, text = (np.array(tiny.metrics(pretrained.run, key)) for key in ("loss", "audio_loss", "text_loss"))
    np.testing.assert_allclose(loss, (audio + text) / 2, atol=1e-5)
    assert min(audio.min(), text.min()) > np.log(2)


def test_a_run_resumes_exactly(pretrained, walls, tmp_path):
    run = shutil.copytree(pretrained.run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/60")
    RunFolder(run).rewind_metrics(30)
    clips.train(walls, run)
    assert tiny.metrics(run) == tiny.metrics(pretrained.run)


def test_sentences_and_sounds_find_their_videos(pretrained, walls, command):
    found = json.loads(command(f"eval {pretrained.run} {walls} --json --cpu-devices 1")[1])
    assert (found["examples"], [each["recall_at_1"] for each in found["retrieval"].values()]) == (4, [1, 1])
    silent = walls / "train/red/1.mp4"
    line = (
        f"predict {pretrained.run} {walls}/test {silent} --text 'a BLUE sky' --top 2 --out e.npz --json --cpu-devices 1"
    )
    status, output, log = command(line)
    best, second = json.loads(output)["matches"]["a BLUE sky"]
    assert (status, Path(best["file"]).name, best["score"] > second["score"]) == (0, "blue.mp4", True)
    assert "does not know 'sky'" in log
    with np.load("e.npz") as saved:
        np.testing.assert_allclose(np.linalg.norm(saved["audio"], axis=1), [1, 1, 1, 1, 0], atol=1e-5)
        assert (saved["text"] @ saved["video_for_text"].T).max() == pytest.approx(best["score"])
        assert saved["files"][-1] == str(silent)
    assert "e.npz exists" in command(line)[2]
    page = (pretrained.run / "report.html").read_text()
    assert ("Found for “A red wall.”" in page, page.count("✓"), page.count("data:image/png")) == (True, 4, 24)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("action", {"model.freeze_backbone": True}),
        pytest.param("sound", {"task": "sound", "data.sample_rate": 8000}, marks=pytest.mark.slow),
        pytest.param("action", {"task": "action", "data.image_size": 24, "data.frames": 6}, marks=pytest.mark.slow),
    ],
)
def test_classifying(pretrained, walls, tmp_path, task, settings):
    result = meshwright.finetune(
        pretrained.run, walls, out=tmp_path / "run", steps=40, lr=0.02, settings=settings, cpu_devices=1
    )
    before, after = weights_of(pretrained.run), weights_of(result.run)
    moved = {name for name in after if not np.array_equal(before.get(name), after[name])}
    assert moved == ({"head.weight", "head.bias"} if "model.freeze_backbone" in settings else after.keys())
    assert {name.split(".")[1] for name in after if "towers" in name} == {"video" if task == "action" else "audio"}
    found = meshwright.evaluate(result.run, walls, settings={"data.views": 1}, cpu_devices=1)
    assert (result.top1, found.top1, found.loss) == (1, 1, pytest.approx(result.validation_loss, abs=1e-5))
    assert [each.label for each in meshwright.predict(result.run, walls / "test", cpu_devices=1)] == sorted(
        clips.COLOURS
    )


@pytest.mark.slow
def test_a_clip_may_have_several_labels(pretrained, walls, tmp_path):
    expected = {"red": ["red", "warm"], "yellow": ["warm"], "green": ["cool"], "blue": ["blue", "cool"]}
    rows = [f"{file},{';'.join(expected[file.parent.name])}" for file in sorted(walls.glob("train/*/*.mp4"))]
    (tmp_path / "clips.csv").write_text("\n".join(["path,label", *rows]))
    settings = {"model.freeze_backbone": True, "class_weights": "balanced", "data.validation_fraction": 0}
    # Jitter would blur the difference between red and yellow, on which two labels depend.
    settings |= {f"augment.{name}": 0 for name in ("hue", "saturation", "contrast", "brightness")} | {
        "model.dropout": 0
    }
    run = meshwright.finetune(
        pretrained.run,
        tmp_path / "clips.csv",
        out=tmp_path / "run",
        steps=200,
        lr=0.05,
        settings=settings,
        cpu_devices=1,
    ).run
    found = meshwright.predict(run, walls / "test", cpu_devices=1)
    assert {Path(each.file).parent.name: sorted(each.labels) for each in found} == expected
    assert meshwright.evaluate(run, tmp_path / "clips.csv", cpu_devices=1).mean_average_precision == 1


def test_a_file_that_breaks_during_a_run_is_named_counted_and_left_out(walls, tmp_path, monkeypatch, capsys):

    data = shutil.copytree(walls, tmp_path / "data")
    setup = prepared(load_config(clips.config(data), {}))
    (data / "train/red/0.mp4").write_bytes(b"gone")
    batch = setup.batches.training(np.arange(40))
    assert (batch["unreadable"].sum(), batch["mask"].sum(), batch["has_audio"].sum()) == (2, 38, 30)
    assert capsys.readouterr().err.count("red/0.mp4") == 1
    assert (batch["text"][:, 0, 0] > 0).sum() == 30


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate RUN hello", "is a VATT model"),
        ("predict RUN DATA --text zebra", "knows no word"),
        ("predict RUN DATA --out e.csv", ".npz"),
        ("predict RUN", "no clips to look at"),
        ("eval RUN DATA --set data.colour=1", "no setting 'data.colour'"),
        ("finetune vatt-base DATA --out new", "pretrain one"),
        ("finetune RUN DATA/test/red --set task=action --out new", "no labels"),
        ("train vatt-tiny data.path=DATA data.image_size=100 --out new", "multiples of 8, such as 104"),
        ("train vatt-tiny data.path=DATA batch_size=1 --out new", "tells clips apart"),
        ("train vatt-tiny data.path=DATA model.architecture.video=huge --out new", "small, base, medium, large"),
        ("train vatt-tiny data.path=DATA model.freeze_backbone=true --out new", "still random"),
        ("train vatt-tiny data.path=STORY --out new", "no file or folder"),
    ],
)
def test_mistakes_are_named(pretrained, walls, command, line, message):
    status, _, log = command(line.replace("RUN", str(pretrained.run)).replace("DATA", str(walls)))
    assert (status, message in log, Path("new").exists()) == (2, True, False), log


def test_plan(command):
    plan = json.loads(command("plan vatt-medium --on v3-256 --json")[1])
    assert (plan["fits"], plan["batch_size"], plan["num_micro_batches"]) == (True, 2048, 1)
    assert abstract_task(load_config("vatt-shared", {"data.path": "d"})).num_parameters < plan["parameters"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_is_the_same_model_and_resumes_as_it_would_have(version, tmp_path, monkeypatch):
    """Never regenerate `stored/`: it holds a run stopped at step 3 of 6, and what its release made of it."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / f"v{version}", tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    found = meshwright.embed("run", "clips/red.mp4", sentences="a red wall", cpu_devices=1)
    for name in ("video_for_text", "audio", "text"):
        np.testing.assert_allclose(getattr(found, name), expected[name], atol=2e-3)
    meshwright.train("run/config.json", out="run", cpu_devices=1)
    np.testing.assert_allclose(tiny.metrics(Path("run")), expected["losses"], atol=2e-2)
