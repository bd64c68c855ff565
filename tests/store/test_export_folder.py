"""An export replaces only what an export wrote."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.io.ownership import MANIFEST, staged
from tests.support import tiny
from tests.support.folders import contents, write_files
from tests.support.references import TOKENS, require, torch_logprobs, torch_model


def dtype_of(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


def test_only_when_asked_and_beside_a_users_files(llama, tmp_path, caplog):
    out = meshwright.export(llama, tmp_path / "out")
    with pytest.raises(InputError, match="not empty"):
        meshwright.export(llama, out)
    mine = {"notes.txt": b"a", "my_head.safetensors": b"b", "vae/model.safetensors": b"c"}
    meshwright.export(llama, write_files(out, mine), dtype="float16", overwrite=True)
    assert (dtype_of(out), contents(out).items() >= mine.items()) == ("float16", True)
    assert "kept 3 files that no export wrote" in caplog.text


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "mine.safetensors", "a.partial-1.txt", ".out.partial-0123abcd/files/a.txt"]
)
def test_a_folder_of_a_users_files_loses_none(llama, tmp_path, name, overwrite):
    out = write_files(tmp_path / "out", {name: b"mine"})
    # The hidden one is named like our own scratch folder, but lacks its mark.
    if name.startswith(".") or (overwrite and name.endswith(".txt")):
        meshwright.export(llama, out, overwrite=overwrite)
    else:
        with pytest.raises(InputError, match=r"not empty|no export wrote"):
            meshwright.export(llama, out, overwrite=overwrite)
    assert contents(out)[name] == b"mine"


@pytest.mark.parametrize(("name", "message"), [("config.json", "has changed"), ("adapter_config.json", "by no export")])
def test_a_file_that_was_edited_or_would_be_loaded_with_it_stops_the_export(llama, tmp_path, name, message):
    out = write_files(meshwright.export(llama, tmp_path / "out"), {name: "{}"})
    before = contents(out)
    with pytest.raises(InputError, match=message):
        meshwright.export(llama, out, overwrite=True)
    assert contents(out) == before


def test_a_model_that_transformers_saved_is_not_an_export(peers, llama, tmp_path):
    out = shutil.copytree(peers.model("llama3")[0], tmp_path / "out")
    with pytest.raises(InputError, match="no export wrote"):
        meshwright.export(llama, out, overwrite=True)


def test_an_export_from_before_manifests_is_replaced_and_kept_aside(llama, tmp_path):
    out = meshwright.export(llama, tmp_path / "out")
    for name in (MANIFEST, "README.md"):
        (out / name).unlink()
    before = contents(out)
    meshwright.export(llama, out, dtype="float16", overwrite=True)
    assert (dtype_of(out), contents(out / ".replaced-1")) == ("float16", before)


def test_no_model_that_a_run_rests_on_is_replaced(llama, story, tmp_path):
    base = meshwright.export(llama, tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    tiny.finetune(base, story, tmp_path / "first", lora=2)
    tiny.finetune(tmp_path / "first", story, tmp_path / "second", lora=2)
    before = contents(tmp_path)
    for model, out in [
        ("base", "base"),
        ("first", "base"),
        ("first", "first/model"),
        ("first", "."),
        ("second", "link"),
        ("second", "first"),
    ]:
        with pytest.raises(InputError, match="being exported, or one that it was made from"):
            meshwright.export(tmp_path / model, tmp_path / out, overwrite=True)
    assert contents(tmp_path) == before


KILLED = """
import os, signal, sys
from meshwright.io.ownership import staged
from pathlib import Path
with staged(Path(sys.argv[1])) as folder:
    (folder / "model.safetensors").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_export_clears_up_after_one_that_was_killed(llama, tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out"]).returncode == -signal.SIGKILL
    assert b"half" in contents(tmp_path).values()
    meshwright.export(llama, tmp_path / "out")
    assert list(tmp_path.rglob("*partial*")) == []


@pytest.mark.parametrize("first", [{"lora": 2, "settings": {"lora.targets": "query,down", "lora.alpha": 3}}, {}])
def test_the_adapter_of_a_run_that_continues_another_is_whole_and_names_a_base_that_opens(
    llama, story, tmp_path, first, record_property
):
    peft = require("peft")
    tiny.finetune(llama, story, tmp_path / "first", lr=1e-2, **first)
    tiny.finetune(tmp_path / "first", story, tmp_path / "second", {"lora.targets": "query,up"}, lora=3, lr=1e-2)
    out = meshwright.export(tmp_path / "second", tmp_path / "adapter", format="peft")
    base = peft.PeftConfig.from_pretrained(out).base_model_name_or_path
    assert base == str(llama if first else out / "base")
    theirs = torch_logprobs(peft.PeftModel.from_pretrained(torch_model(base), out), TOKENS)
    error = float(np.abs(theirs - meshwright.load(tmp_path / "second").logprobs(TOKENS)).max())
    record_property("largest_error", error)
    assert error < 1e-4


@pytest.mark.parametrize("kind", ["link", "file"])
def test_what_stands_where_a_new_folder_must_go_is_set_aside(tmp_path, kind):
    mine = write_files(tmp_path / "mine", {"config.json": b"mine"})
    (out := tmp_path / "out").mkdir()
    (out / "base").symlink_to(mine) if kind == "link" else (out / "base").write_bytes(b"mine")
    with staged(out) as staging:
        write_files(staging, {"base/config.json": b"new"})
    assert (contents(mine), contents(out / "base")) == ({"config.json": b"mine"}, {"config.json": b"new"})
    assert (out / ".replaced-1/base").exists()
