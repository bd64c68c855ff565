import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.compat.mtj.task import Meter
from meshwright.compat.mtj.weight_sources import adam_count
from meshwright.config.load import load_config
from tests.compat.mtj.test_checkpoints import assert_same, read
from tests.support import mtj, tiny
from tests.support.setups import open_decoder, prepared

ROWS = mtj.random_rows(23)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mtj.write_index(tmp_path, ROWS[:5], ROWS[5:18], ROWS[18:])
    Path("their.json").write_text(json.dumps(mtj.CONFIG))


def setup_of(out="run", **settings):
    config = load_config("their.json", settings)
    return prepared(config, out)


def rows_of(setup, step):
    size = setup.task.config.batch_size
    return setup.batches.training(np.arange((step - 1) * size, step * size))["tokens"]


def test_fine_tuning_resuming_and_writing_back(command):
    parts = mtj.save_checkpoint(Path("base"))
    mtj.write_index(Path(), ROWS[:3], name="near")
    mtj.write_index(Path(), mtj.random_rows(9, seed=1), name="far")
    sets = {"near": "near.index", "far": "far.index"}
    tiny.edit_json(Path("their.json"), bucket="./bucket", val_set=sets, val_batches=2, val_every=2, ckpt_every=1)
    line = "train --config their.json --cpu-devices 1 keep_every=2"
    assert command(f"{line} --tune-model-path base/step_6/ total_steps=7 --out whole")[0] == 0
    assert command(f"{line} --tune-model-path base/step_6/ total_steps=1")[0] == 0
    # The schedule restarts at a rate of zero, so the first step changes only the moments.
    assert_same(read(open_decoder("bucket/tuned")), parts["weight"])
    shutil.rmtree("base")
    status, _, errors = command(f"{line} total_steps=7")
    assert status == 0 and "steps was 1 and is now 7" in errors, errors

    whole, run = Path("whole"), Path("bucket/tuned")
    for key in ("train/loss", "train/grad_norm", "noise/S_noise", "noise/B_simple"):
        assert tiny.metrics(run, key) == tiny.metrics(whole, key) != [None] * 7
    assert tiny.metrics(run, "train/learning_rate")[:3] == pytest.approx([0, 0.00075, 0.0015])
    assert tiny.metrics(run, "tokens_processed") == [4 * 48 * step for step in range(1, 8)]
    assert sorted(each.name for each in (whole / "checkpoints").iterdir()) == ["2", "4", "5", "6", "7"]
    near, far, both = (tiny.metrics(run, key)[-1] for key in ("val/loss_near", "val/loss_far", "validation_loss"))
    assert both == pytest.approx((3 * near + 4 * far) / 7)
    assert meshwright.evaluate(run, "data/near.index").loss == pytest.approx(near, abs=1e-4)
    status, output, _ = command("eval --config their.json --json")
    assert (status, json.loads(output)["tokens"]) == (0, 12 * 48)
    assert command("generate --config their.json '1 2 3' --max-tokens 2")[0] == 0

    # Written back at step 4 and taken up as an original run, it goes on the same way.
    back = meshwright.export("whole/checkpoints/4", "back", format="mtj", shards=4)
    assert adam_count(open_decoder(back).weights) == 54
    tiny.edit_json(back / "meta.json", aux={"4": {"train_loader": {"used": [], "file_idx": 0}}})
    mtj.write_index(Path(), ROWS[12:], ROWS[:12], name="rest")
    assert command(f"{line} total_steps=7 train_set=rest.index --out back")[0] == 0
    np.testing.assert_allclose(tiny.metrics(back), tiny.metrics(whole)[4:], atol=1e-5)


@pytest.mark.slow
def test_from_scratch_without_accumulation_has_no_noise_scale():
    settings = {"gradient_accumulation_steps": 1, "norm": "scalenorm", "pe": "t5", "layers": 1, "total_steps": 2}
    result = meshwright.train("their.json", out="run", settings=settings, cpu_devices=1)
    record = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert record["train/loss"] == result.loss == pytest.approx(np.log(96), abs=0.8)
    assert not [key for key in record if "noise" in key or "micro" in key]


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3])
def test_the_noise_scale_is_recovered_whatever_the_micro_batch(micro_batch_size):
    config = load_config("their.json", {"gradient_accumulation_steps": 3})
    # In the config's micro-batches of 2, a batch of b has the squared norm 0.5 + 1.5 / b.
    norms = {"grad_norm": 1.0, "micro_grad_norm": (0.5 + 3 / micro_batch_size) ** 0.5}
    record = dict.fromkeys(("step", "loss", "last_loss", "learning_rate", "tokens_per_second"), 1)
    history = [{"noise/G_noise_avg": 1.5, "noise/S_noise_avg": 1.5}, {}]
    found = Meter(config.mtj, 6, history)(record | norms | {"micro_batch_size": micro_batch_size})
    assert [found[f"noise/{name}"] for name in ("G_noise", "S_noise", "G_noise_avg", "B_simple")] == pytest.approx(
        [0.5, 1.5, 1.49, 1.5 / 1.49]
    )


def test_the_batch_follows_the_config_and_no_record_is_dropped():
    setup = setup_of(tpu_size=6, total_steps=4)
    assert setup.task.config.batch_size == 12
    seen = np.concatenate([rows_of(setup, step) for step in range(1, 5)])
    np.testing.assert_array_equal(seen, np.concatenate([ROWS] * 3)[:48, :-1])


@pytest.mark.parametrize(
    ("used", "batch", "row"), [(0, 0, 4), (1, 1, 13), (1, 7, 18), (3, 0, 0)], ids=["first", "second", "past", "all"]
)
@pytest.mark.parametrize("folder", ["run", "run/tuned"])
def test_the_data_goes_on_from_meta_json(used, batch, row, folder):
    mtj.save_checkpoint(Path(folder))
    state = {"used": [f"gs://old/train_{number}.tfrecords" for number in range(used)], "file_idx": batch}
    tiny.edit_json(Path(folder, "meta.json"), aux={"6": {"train_loader": state}})
    setup = setup_of(total_steps=9)
    np.testing.assert_array_equal(rows_of(setup, 7), ROWS[row : row + 4, :-1])
    assert (setup.task.config.start.step, setup.task.config.start.adam_count) == (6, 50)


def test_fresh_opt_and_slim_checkpoints_start_adam_afresh():
    mtj.save_checkpoint(Path("full"))
    mtj.save_checkpoint(Path("slim"), full=False)
    assert setup_of(**{"model.path": "full"}).task.config.start.adam_count == 50
    for settings in ({"model.path": "full", "start.fresh_opt": True}, {"model.path": "slim"}):
        setup = setup_of(**settings)
        assert setup.first_moments is None and setup.task.config.start.step == 0
    assert "no optimiser state" in setup.notes[0]


def test_what_is_not_followed_is_said(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("NETRC", "absent")
    changes = {"early_cast": False, "norm": "layernorm-desync", "eval_harness_tasks": ["piqa"], "wandb_project": "p"}
    tiny.edit_json(Path("their.json"), **changes, my_own_key=1)
    notes = " ".join(setup_of().notes)
    assert all(word in notes for word in ("early_cast", "layernorm-desync", "eval_harness_tasks", "wandb login"))
    assert "'my_own_key' is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--version 2", "v2"),
        ("norm=batchnorm", "norm should be 'layernorm'"),
        ("n_heads=5", "does not divide into 5 heads"),
        ("tpu_size=3", "not a multiple"),
        ("lr=null", "lacks lr"),
        ("train_set=other.index", "no file data/other.index"),
        ("seq=32", "train_0.tfrecords, record 1 holds 49 tokens"),
        ("n_vocab=64", "train_0.tfrecords, record 1 holds the token"),
        ("--tune-model-path nowhere/step_1/", "no model folder"),
        ("--tune-model-path MODEL", "no exact counterpart"),
        ("lora.rank=2", "Add --tune-model-path"),
    ],
)
def test_bad_input_stops_before_anything_is_written(command, line, message):
    status, _, errors = command(f"train --config their.json --out run {line}")
    assert status == 2 and message in errors and not Path("run").exists()


def test_a_misspelt_key_and_a_finished_original_are_refused():
    with pytest.raises(InputError, match="Did you mean 'noise_scale_alpha'"):
        load_config(mtj.CONFIG | {"noise_scale_alfa": 0.1}, {})
    mtj.save_checkpoint(Path("run"))
    with pytest.raises(InputError, match="taken 6 steps already"):
        setup_of(total_steps=6)


def test_lora_on_a_checkpoint_with_finetune():
    mtj.save_checkpoint(Path("base"), full=False)
    shutil.move("base/config.json", "base.json")
    settings = {"model.config": "base.json", "compute.scan": True}
    tiny.finetune("base", "data/train.index", "run", settings, lora=2, lr=1e-2)
    merged = read(open_decoder(meshwright.export("run", "merged", format="mtj", slim=True, dtype="float32")))
    assert_same(merged, read(open_decoder("run")))
    assert (
        np.abs(
            merged["blocks.1.mlp.up.weight"] - read(open_decoder("base", "base.json"))["blocks.1.mlp.up.weight"]
        ).max()
        > 1e-3
    )
