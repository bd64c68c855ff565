import io
import json
import shutil
import tarfile
import typing
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

import meshwright
from meshwright import InputError
from meshwright.compat.mtj.config import MtjConfig, MtjNorm, MtjPositions
from meshwright.compat.mtj.layout import decoder_config, with_original_start
from meshwright.compat.mtj.weight_sources import adam_count, load_moment, step_of
from meshwright.kernels.relative import by_distance
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import initialise, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from tests.support import mtj, references, tiny
from tests.support.setups import open_decoder


def read(source, part="weight"):
    specs, mesh = named(Decoder.blueprint(source.config)), build_mesh(MeshShape(), jax.devices("cpu")[:1])
    return jax.device_get(
        source.load(specs, mesh) if part == "weight" else load_moment(source.weights, part, specs, mesh)
    )


def assert_same(found, expected, rtol=1e-6):
    assert found.keys() == expected.keys()
    for name, array in found.items():
        rows = slice(96 if name in ("embedding", "head_weight", "head_bias") else None)  # Without the padding.
        np.testing.assert_allclose(array[rows], expected[name][rows], rtol=rtol, atol=1e-7, err_msg=name)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved", mtj.save_checkpoint(tmp_path / "saved")


@settings(max_examples=12)
@given(
    *(st.sampled_from(typing.get_args(each)) for each in (MtjNorm, MtjPositions)),
    *(st.sampled_from([1, 2, 3, 6]) for _ in "ab"),
)
def test_resharding_keeps_weights_and_moments(tmp_path_factory, norm, pe, shards, again):
    folder = tmp_path_factory.mktemp("resharded")
    parts = mtj.save_checkpoint(folder / "a", shards, norm=norm, pe=pe, d_model=12, n_heads=6, layers=1)
    source = open_decoder(meshwright.export(folder / "a", folder / "b", format="mtj", shards=again))
    assert (source.weights.state.num_shards, step_of(source.weights), adam_count(source.weights)) == (again, 6, 50)
    for part, expected in parts.items():
        assert_same(read(source, part), expected)


@pytest.mark.parametrize(("dtype", "rtol"), [(jnp.bfloat16, 2**-8), (np.float16, 2**-9)])
def test_slim_checkpoints_in_16_bits(tmp_path, dtype, rtol):
    parts = mtj.save_checkpoint(tmp_path, full=False, dtype=dtype)
    assert adam_count(open_decoder(tmp_path).weights) is None
    assert_same(read(open_decoder(tmp_path)), parts["weight"], rtol)


def pack(path, folder, extra=()):
    with xopen(path, "wb", format="zst", threads=0) as stream, tarfile.open(fileobj=stream, mode="w|") as archive:
        archive.add(folder, f"./{folder.name}")
        for info in extra:
            archive.addfile(info, io.BytesIO())
    return path


def test_an_archive_is_read_and_a_cut_off_one_is_named(saved, tmp_path):
    folder, parts = saved
    archive = pack(tmp_path / "step_6_slim.tar.zstd", folder / "step_6", [tarfile.TarInfo("step_6/shard_0/._0.npz")])
    assert_same(read(open_decoder(archive, folder / "config.json")), parts["weight"])
    with pytest.raises(InputError, match="Add --config"):
        open_decoder(archive)
    archive.write_bytes(archive.read_bytes()[:-9000])
    with pytest.raises(InputError, match=r"Cannot unpack .*step_6_slim\.tar\.zstd"):
        open_decoder(archive, folder / "config.json")


@pytest.mark.parametrize("name", ["../../../outside.npz", "{}/outside.npz", "a\\..\\..\\outside.npz", "link"])
def test_an_archive_cannot_write_outside_itself(saved, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    info = tarfile.TarInfo(name.format(tmp_path))
    if name == "link":
        info.type, info.linkname = tarfile.SYMTYPE, str(tmp_path)
    with pytest.raises(InputError, match=r"odd\.tar\.zstd holds .* escape"):
        open_decoder(pack(tmp_path / "odd.tar.zstd", saved[0], [info]))
    assert not list(tmp_path.rglob("outside.npz")) and not list((tmp_path / "cache").rglob("*.npz"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def configured(**changes):
    return lambda step: tiny.edit_json(step.parent / "config.json", **changes)


def from_a_later_step(step):
    mtj.save_checkpoint(step.parent / "later", step=7)
    shutil.copytree(step.parent / "later/step_7/shard_1", step / "shard_1", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda step: shutil.rmtree(step / "shard_1"), "shard_1 is missing"),
        (lambda step: shutil.rmtree(step / "shard_0"), "shard_0 is missing"),
        (lambda step: (step / "shard_1/9.npz").unlink(), "shard_1/9.npz is missing"),
        (lambda step: shutil.rmtree(step), "step_6 is missing"),
        (lambda step: cut(step / "shard_1/3.npz"), "shard_1/3.npz is cut off"),
        (lambda step: flip(step / "shard_1/14.npz"), "shard_1/14.npz is cut off or damaged"),
        (lambda step: np.savez(step / "shard_0/2.npz", np.array([print])), "shard_0/2.npz .* holds object"),
        (lambda step: zipfile.ZipFile(step / "shard_1/2.npz", "w").close(), "shard_1 holds other arrays"),
        (lambda step: (step / "params").mkdir(), "v2"),
        (from_a_later_step, "different steps"),
        (configured(layers=3), "does not match.*\n.*would fit layers = 2"),
        (configured(d_model=64), r"0\.npz has the shape \[32\].*\n.*would fit d_model = 32"),
        (configured(n_vocab=100), "does not match.*\n.*would fit n_vocab = 96"),
        (configured(n_vocab=48), "does not match.*\n.*would fit n_vocab = 96"),
        (configured(pe="fixed"), "would fit pe = 'rotary'"),
        (configured(norm="scalenorm"), "would fit norm = 'layernorm'"),
        (configured(d_head=16), "v2"),
    ],
)
def test_damage_is_named_and_nothing_is_written(saved, tmp_path, damage, message):
    damage(saved[0] / "step_6")
    with pytest.raises(InputError, match=message):
        meshwright.export(saved[0], tmp_path / "out")
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize("changes", [{"pe": "t5"}, {"pe": "fixed"}, {"norm": "rmsnorm"}, {"norm": "scalenorm-bias"}])
def test_what_hugging_face_cannot_hold_is_refused(tmp_path, changes):
    mtj.save_checkpoint(tmp_path / "saved", **changes)
    with pytest.raises(InputError, match=f"`{next(iter(changes.values()))}` .* no exact counterpart"):
        meshwright.export(tmp_path / "saved", tmp_path / "out")


def test_a_gptj_from_transformers_goes_there_and_back(peers, tmp_path, llama):
    folder, expected = peers.model("gptj")
    there = meshwright.export(folder, tmp_path / "there", format="mtj", shards=1)
    model = meshwright.load(there)
    np.testing.assert_allclose(model.logprobs(references.TOKENS), expected, atol=1e-4)
    assert model.encode("the keeper") == meshwright.load(folder).encode("the keeper")
    with pytest.raises(InputError, match="no exact counterpart"):
        meshwright.export(llama, tmp_path / "llama", format="mtj")
    with pytest.raises(InputError, match="--shards one of: 1"):
        meshwright.export(folder, tmp_path / "three", format="mtj", shards=3)


def test_only_an_export_is_overwritten(saved, tmp_path, command):
    folder, _ = saved
    assert command("export saved out --format mtj --shards 4")[0] == 0
    status, output, _ = command("export saved/step_6 out --format mtj --slim --overwrite --json")
    assert (status, json.loads(output)["dtype"], open_decoder("out").weights.state.num_shards) == (0, "bfloat16", 2)
    status, _, errors = command("export out saved --format mtj --overwrite")
    assert status == 2 and "which no export wrote" in errors and adam_count(open_decoder(folder).weights) == 50


def test_a_model_without_a_tokenizer_reads_and_writes_ids(saved, command):
    status, output, _ = command("generate saved '5, 17 3' --temperature 0 --max-tokens 4 --json")
    reply = json.loads(output)
    assert status == 0 and list(map(int, reply["text"].split())) == reply["tokens"] and len(reply["tokens"]) == 4
    assert meshwright.load(saved[0]).generate([5, 17, 3], temperature=0, max_tokens=4).tokens == reply["tokens"]
    status, _, errors = command("generate saved hello")
    assert status == 2 and "--tokenizer" in errors


def test_relative_buckets_are_t5s():
    torch, t5 = references.require("torch"), references.require("transformers.models.t5.modeling_t5")
    theirs = t5.T5Attention._relative_position_bucket(-torch.arange(300), bidirectional=False).numpy()
    ours = np.asarray(by_distance(jnp.arange(32.0)[:, None]))[0]
    np.testing.assert_array_equal(ours[np.arange(300).clip(0, len(ours) - 1)], theirs)


def test_the_start_is_the_originals():
    config = decoder_config(MtjConfig(**mtj.CONFIG | {"layers": 8, "d_model": 64, "norm": "rmsnorm", "pe": "fixed"}))
    specs = with_original_start(named(Decoder.blueprint(config)), config)
    deviations = {"embedding": 96**-0.5, "blocks.0.mlp.down.weight": 0.25 / 8, "head_weight": 1 / 8}
    deviations |= {"position_embedding": 0.02}
    wanted = {name: specs[name] for name in [*deviations, "final_norm.weight"]}
    arrays = jax.device_get(initialise(wanted, build_mesh(MeshShape(), jax.devices("cpu")[:1]), 0))
    for name, deviation in deviations.items():
        assert arrays[name].std() == pytest.approx(0.88 * deviation, rel=0.05)
        assert abs(arrays[name]).max() <= 2 * deviation
    assert (arrays["final_norm.weight"] == 8).all()


@pytest.mark.parametrize("line", ["export MODEL out", "finetune MODEL STORY --show-batch", "generate MODEL hi"])
def test_a_bad_config_is_refused_beside_any_model(command, line):
    status, _, errors = command(f"{line} --config nope.json")
    assert status == 2 and "There is no config file nope.json" in errors


def test_a_runs_model_folder_can_be_planned(command, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(MtjConfig(**mtj.CONFIG).described))
    assert command("plan model --on v3-8")[0] == 0
    assert "has no model.safetensors" in command("export model out")[2]


def test_a_configs_unknown_key_is_named_once(command, tmp_path):
    mtj.save_checkpoint(tmp_path / "a", 2)
    (tmp_path / "c.json").write_text(json.dumps(mtj.CONFIG | {"zzz": 1}))
    status, _, errors = command("export a out --config c.json --format mtj --slim")
    assert (status, errors.count("'zzz' is ignored")) == (0, 1)
