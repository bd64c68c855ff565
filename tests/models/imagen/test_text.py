"""The frozen T5, its cache, and where captions come from."""

import contextlib
import io
import json
import sqlite3
import tarfile

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from meshwright.config.diffusion import CaptionColumns
from meshwright.data.columns import TableRules
from meshwright.data.images.captioned import read_captioned
from meshwright.data.images.finding import ImageFinder
from meshwright.errors import InputError
from meshwright.models.imagen.text import Captions, Encoder
from meshwright.models.t5.hub import T5Files
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.support import captions, images
from tests.support.references import require


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "revision"),
    [
        pytest.param("google-t5/t5-small", "main", marks=pytest.mark.slow),
        ("google/flan-t5-small", "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"),
    ],
)
def test_the_encoder_is_transformers_with_padding(name, revision, record_property):
    transformers, torch = require("transformers"), require("torch")
    texts = ["a red sneaker", "Ein Café, très chic!", "A brain riding a rocketship heading towards the moon. " * 12]
    inputs = transformers.AutoTokenizer.from_pretrained(name, revision=revision)(
        texts, padding=True, return_tensors="pt"
    )
    theirs = transformers.T5EncoderModel.from_pretrained(name, revision=revision).eval()
    with torch.no_grad():
        expected = theirs(**inputs).last_hidden_state.numpy()
    files, tokens, present = T5Files(f"{name}@{revision}"), inputs.input_ids.numpy(), inputs.attention_mask.numpy() > 0
    assert [files.tokenizer.encode(each).ids for each in texts] == [
        row[own].tolist() for row, own in zip(tokens, present, strict=True)
    ]
    execution = Execution(build_mesh(MeshShape(), jax.devices()[:1]))
    found = jax.jit(lambda model: model(tokens, present, execution))(files.load(execution.mesh, np.float32))
    record_property("error", error := float(np.abs(found - expected)[present].max()))
    assert (error < 1e-4, tokens.shape[1] > 128) == (True, True)


def test_each_caption_is_embedded_once_into_a_cache_that_names_its_encoder(t5, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    cache, long = Captions(Encoder(T5Files(str(t5)), 6)), "a red wall " * 9 + "'); DROP TABLE captions; \0"
    assert (cache.add(["a wall", long, "a wall"]), cache.add(["a wall", "a red wall a red"])) == (2, 1)
    batch = cache.batch(["a wall", None, long, "a red wall a red"], 6)
    assert (batch["words"].tolist(), batch["text"][1].any()) == ([3, 1, 6, 6], False)
    np.testing.assert_allclose(batch["text"][2], batch["text"][3], atol=2e-3)  # A cut text keeps its end mark.
    with contextlib.closing(sqlite3.connect(cache.path)) as store:
        assert dict(store.execute("SELECT * FROM about"))["encoder"] == str(t5)
    assert Captions(Encoder(T5Files(str(captions.save_t5(tmp_path / "other", 1))), 6)).add(["a wall"]) == 1


def png(seed):
    file = io.BytesIO()
    images.noisy((90, 90, 90), seed).save(file, "PNG")
    return file.getvalue()


TEXTS = {"a.png": "A café, at night", "b.png": "3.0", "c.png": None}


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def write_tar(folder, files):
    with tarfile.open(folder / "shard.tar", "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"in/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_parquet(folder, files):
    rows = [
        {"image": {"bytes": files[name]}, "label": 1, "Caption": [text] * bool(text)} for name, text in TEXTS.items()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data.parquet")


@pytest.mark.parametrize(
    ("write", "others", "missing"),
    [
        (write_folder, {"A.TXT": "\ufeffA café,\r\nat night\r\n", "b.png.txt": "3.0", "notes.csv": "x"}, "c.png"),
        (
            write_folder,
            {"metadata.jsonl": "\n".join(json.dumps({"file_name": k, "text": v}) for k, v in TEXTS.items() if v)},
            "c.png",
        ),
        (write_folder, {"list.csv": "Captions\n\nFile Name;Caption\na;A café, at night\nb.png;3.0\nc.png;\n"}, "c.png"),
        (write_tar, {"a.txt": "A café, at night", "b.json": '{"caption": "3.0"}'}, "c.png"),
        (write_parquet, {}, "row 3"),
    ],
)
def test_every_format_gives_the_same_captions_and_names_a_missing_one(tmp_path, write, others, missing):
    write(tmp_path, {name: png(seed) for seed, name in enumerate(TEXTS)} | {k: v.encode() for k, v in others.items()})
    found = read_captioned([ImageFinder(str(tmp_path), CaptionColumns(), TableRules(), None, True)], "train", "unsplit")
    assert [(each.label, each.read()) for each in found.images] == [("A café, at night", png(0)), ("3.0", png(1))]
    assert ["1 image with no caption" in each and missing in each for each in found.notes] == [True]


def test_class_folders_are_not_captions(tmp_path):
    images.class_folders(tmp_path, 1)
    with pytest.raises(InputError, match=r"no captions, such as .*blue00"):
        read_captioned([ImageFinder(str(tmp_path), CaptionColumns(), TableRules(), None, True)], "train", "unsplit")
