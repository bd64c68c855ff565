"""Whole loss curves: against torch, and across meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import meshwright
from meshwright.config.load import build_config
from meshwright.store.run_folder import RunFolder
from tests.support import tiny
from tests.support.references import require, torch_model
from tests.support.setups import prepared
from tests.support.steps import cpus, planner


def torch_curve(model_folder, run):
    torch = require("torch")
    config = RunFolder(run).read()[0]
    setup, model = prepared(build_config(config.model_dump(), {}, "")), torch_model(model_folder)
    parameters = list(model.parameters())
    groups = [
        {"params": [each for each in parameters if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=1e-3), []
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
    for step in range(20):
        batch = {
            name: torch.tensor(each) for name, each in setup.batches.training(np.arange(4 * step, 4 * step + 4)).items()
        }
        logits = model(batch["tokens"].long()).logits
        loss = torch.nn.functional.cross_entropy(
            logits.transpose(1, 2), batch["targets"].long().where(batch["mask"] > 0, -100)
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        warm_up.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", ["gpt2", "gptj", "llama3", "gemma2"])
def test_twenty_adamw_steps_follow_torch(peers, story, tmp_path, name, record_property):
    folder, _ = peers.model(name)
    settings = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 5, "optimizer.weight_decay": 0.1}
    tiny.finetune(folder, story, tmp_path, settings, steps=20)
    expected = peers.kept(f"{name}-curve", lambda: torch_curve(folder, tmp_path))
    record_property("largest_error", float(np.abs(tiny.metrics(tmp_path) - expected).max()))
    np.testing.assert_allclose(tiny.metrics(tmp_path), expected, atol=1e-3, rtol=0)
    assert expected[-1] < expected[0] - 0.3


@pytest.fixture(scope="module")
def one_device_curve(llama, story, tmp_path_factory):
    run = tmp_path_factory.mktemp("one")
    tiny.finetune(llama, story, run, steps=20, batch_size=8)
    return tiny.metrics(run)


@pytest.mark.parametrize(
    ("devices", "mesh", "settings"),
    [
        pytest.param(8, "data=8", {}, marks=pytest.mark.slow),
        pytest.param(8, "fsdp=8", {}, marks=pytest.mark.slow),
        (8, "data=2,fsdp=2,model=2", {}),
        (8, "fsdp=2,model=4", {"compute.scan": True, "compute.micro_batch_size": 2, "compute.remat": "full"}),
        (3, None, {}),
    ],
)
def test_every_mesh_follows_one_device(
    llama, story, tmp_path, one_device_curve, devices, mesh, settings, record_property
):
    tiny.finetune(llama, story, tmp_path, settings, steps=20, batch_size=8, mesh=mesh, cpu_devices=devices)
    record_property("largest_error", float(np.abs(np.subtract(tiny.metrics(tmp_path), one_device_curve)).max()))
    np.testing.assert_allclose(tiny.metrics(tmp_path), one_device_curve, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", [tiny.LLAMA, tiny.GPT2], ids=["llama", "gpt2"])
def test_under_fsdp_a_device_holds_at_most_a_seventh_of_the_state(llama, architecture, record_property):
    plan = planner(architecture, 8, 32, {"mesh": "fsdp=8"}, cpus(8))
    state = jax.tree.leaves(plan.compile().executable.out_info[0])
    share = sum(np.prod(each.sharding.shard_shape(each.shape)) for each in state) / sum(each.size for each in state)
    record_property("share", float(share))
    assert share <= 1 / 7


@pytest.mark.slow
def test_scanned_and_unrolled_start_and_train_alike_from_scratch(llama, story, tmp_path):
    # Five layers with a period of two: the scan takes four, and the last is unrolled.
    architecture = tiny.LLAMA | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 4, "num_hidden_layers": 5}
    config = {
        "model": {"architecture": architecture, "tokenizer": str(llama)},
        "data": {"path": str(story), "seq_len": 32},
    }
    for scan in (True, False):
        settings = {
            "steps": 6,
            "compute.scan": scan,
            "optimizer.name": "adafactor",
            "samples.max_tokens": 0,
            "data.validation_fraction": 0,
        }
        meshwright.train(config, out=tmp_path / str(scan), settings=settings, cpu_devices=1)
    np.testing.assert_allclose(tiny.metrics(tmp_path / "True"), tiny.metrics(tmp_path / "False"), atol=1e-4)
    np.testing.assert_allclose(
        *(meshwright.load(tmp_path / each).logprobs("a lamp") for each in ("True", "False")), atol=1e-3
    )


def test_small_updates_move_every_tensor_of_a_bfloat16_model(story, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.LLAMA, dtype=jnp.bfloat16)
    tiny.finetune(model, story, tmp_path / "run", {"compute.dtype": "bfloat16"}, steps=20, lr=1e-5)
    after = load_file(meshwright.export(tmp_path / "run", tmp_path / "out") / "model.safetensors")
    for name, before in load_file(model / "model.safetensors").items():
        moved = np.abs(after[name] - before.astype(np.float32))
        assert (moved > 0).mean() > 0.9 and moved.max() < 1e-3, name


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
def test_a_gpu_follows_the_cpu(llama, story, tmp_path, one_device_curve, dtype, tolerance):
    tiny.finetune(
        llama, story, tmp_path, {"compute.dtype": dtype}, steps=20, batch_size=8, cpu_devices=None, platform="gpu"
    )
    np.testing.assert_allclose(tiny.metrics(tmp_path), one_device_curve, atol=tolerance)
