"""Against what mesh-transformer-jax itself computed from the checkpoints that it wrote."""

import json

import jax
import numpy as np
import pytest

import meshwright
from meshwright.compat.mtj.weight_sources import step_of
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import fill, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.support import mtj, references, tiny
from tests.support.setups import open_decoder

READABLE = [
    *("fixed-rmsnorm", "layernorm-nobias", "rmsnorm-bias", "scalenorm", "slim-12-layers", "t5-scalenorm-bias"),
    *("train-1-shard", "train-2-shards", "train-8-shards"),
]
ONE_DEVICE = MeshShape()


def logits(folder, tokens, shape=ONE_DEVICE):
    source = open_decoder(folder)
    execution = Execution(build_mesh(shape, jax.devices("cpu")[: shape.num_devices]), attention="plain")
    blueprint = Decoder.blueprint(source.config, scan=True)
    model = fill(blueprint, source.load(named(blueprint), execution.mesh, np.float32))
    return np.asarray(_forward(model, tokens, execution))[..., : source.config.vocab_size]


_forward = jax.jit(lambda model, tokens, how: model.head.logits(model(tokens, how)[0], how), static_argnums=2)


@pytest.mark.parametrize("name", READABLE)
def test_logits_and_greedy_tokens(name):
    folder, original = mtj.reference(name)
    shape = MeshShape(2, 2, 2) if name.startswith(("t5", "fixed")) else ONE_DEVICE
    np.testing.assert_allclose(logits(folder, original["tokens"], shape), original["logits"], atol=1e-4)
    model = meshwright.load(folder, config=folder / "config.json")
    assert model.generate(original["prompt"], max_tokens=16, temperature=0).tokens == original["greedy"].tolist()


def test_desynchronised_norms_are_refused():
    with pytest.raises(meshwright.InputError, match=r"shard_1.*desynchronised.*differs from shard 0's"):
        meshwright.load(mtj.reference("layernorm-desync")[0])


@pytest.mark.parametrize("mesh", [None, "data=2,fsdp=2,model=2"])
@pytest.mark.parametrize("name", [pytest.param(READABLE[-3], marks=pytest.mark.slow), *READABLE[-2:]])
def test_an_interrupted_run_goes_on_as_the_original_did(name, mesh, tmp_path, command):
    folder, original = mtj.reference(name, copy_to=tmp_path / "run")
    config, rows = (folder / "config.json").read_text(), original["batches"].reshape(48, -1)
    mtj.write_index(tmp_path, rows[:7], rows[7:])  # The original would have dropped three rows of the first.
    devices = f"--cpu-devices 8 --mesh {mesh} compute.scan=true" if mesh else "--cpu-devices 1"
    status, _, errors = command(f"train --config run/config.json total_steps=18 wandb_project=null --out run {devices}")
    assert status == 0, errors
    assert tiny.metrics(folder, "step") == list(range(7, 19))
    for key in ("loss", "last_loss", "grad_norm", "learning_rate"):
        np.testing.assert_allclose(tiny.metrics(folder, f"train/{key}"), original[key], rtol=2e-5, atol=0)
    assert (folder / "original_config.json").read_text() == config
    assert step_of(open_decoder(folder).weights) == 18 and step_of(open_decoder(folder / "step_6").weights) == 6


@pytest.mark.parametrize("name", ["layernorm-nobias", "slim-12-layers", "train-8-shards"])
def test_transformers_gives_the_originals_logits(name, tmp_path):
    folder, original = mtj.reference(name)
    exported = meshwright.export(folder, tmp_path / "hf")
    assert sorted(each.name for each in exported.glob("[!.]*")) == ["README.md", "config.json", "model.safetensors"]
    model, torch = references.torch_model(exported), references.require("torch")
    with torch.no_grad():
        theirs = model(torch.tensor(original["tokens"])).logits.numpy()
    np.testing.assert_allclose(theirs, original["logits"], atol=1e-4)


def test_8_shards_to_2_and_back_through_hugging_face(tmp_path):
    folder, original = mtj.reference("train-8-shards")
    two = meshwright.export(folder, tmp_path / "two", format="mtj", shards=2)
    eight = meshwright.export(two, tmp_path / "eight", format="mtj", shards=8)
    back = meshwright.export(meshwright.export(eight, tmp_path / "hf"), tmp_path / "back", format="mtj")
    for each, count in ((two, 2), (eight, 8), (back, 8)):
        assert json.loads((each / "config.json").read_text())["cores_per_replica"] == count
        assert len(list(each.glob("step_*/shard_*/*.npz"))) == 16 * count
        np.testing.assert_allclose(logits(each, original["tokens"]), original["logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"), [("train-2-shards", "fp32"), ("slim-12-layers", "bf16"), ("t5-scalenorm-bias", "fp16")]
)
def test_an_export_has_the_originals_layout(name, dtype, tmp_path):
    folder, _ = mtj.reference(name)
    exported = meshwright.export(folder, tmp_path / "out", format="mtj", slim=dtype != "fp32", dtype=dtype)
    for path in folder.glob("step_*/shard_*/*.npz"):
        theirs, ours = np.load(path), np.load(exported / path.relative_to(folder))
        assert [(key, each.shape, each.dtype) for key, each in ours.items()] == [
            (key, each.shape, each.dtype) for key, each in theirs.items()
        ]
        assert all(ours[key].tobytes() == each.tobytes() for key, each in theirs.items() if each.ndim == 2)
