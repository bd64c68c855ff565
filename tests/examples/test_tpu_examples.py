"""The notebook, run by Jupyter on the CPU, and the JobSet, read by models that were generated from its schema."""

import math
import os
import re
import sys
from pathlib import Path

import pytest
import typer
import yaml

from meshwright.cli import main
from meshwright.parallel.cluster import POD_PORT
from tests.support import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    model = tiny.save_model(tmp_path / "model", tiny.LLAMA | {"max_position_embeddings": 256})
    text = (ROOT / "examples/finetune.ipynb").read_text().replace("HuggingFaceTB/SmolLM2-135M", str(model))
    notebook = nbformat.reads(text.replace("%pip install", "!echo"), 4)
    nbformat.validate(notebook)
    (tmp_path / "meshwright").mkdir()
    (tmp_path / "meshwright/docs").symlink_to(ROOT / "docs")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.execute(notebook, cwd=tmp_path)
    said = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    said = re.sub(r"\x1b\[[\d;?]*\w", "", said)
    assert all(each in said for each in ("./meshwright", "All is well", "It fits on this machine")), said
    assert "Error" not in said and len(tiny.metrics(tmp_path / "runs/mine")) == 20
    assert (tmp_path / "out/hf/model.safetensors").exists()


def test_the_jobset_fits_its_schema_and_its_command_is_ours():
    models = pytest.importorskip("kubeflow_trainer_api.models")
    manifest = yaml.safe_load((ROOT / "examples/jobset.yaml").read_text())
    assert (manifest["apiVersion"], manifest["kind"]) == ("jobset.x-k8s.io/v1alpha2", "JobSet")
    read = models.JobsetV1alpha2JobSetSpec.from_dict(manifest["spec"])
    assert read.to_dict() == manifest["spec"]  # A key that the schema lacks would be gone.

    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    num_chips = math.prod(map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")))
    assert job["parallelism"] == job["completions"] == num_chips / container["resources"]["limits"]["google.com/tpu"]
    assert {"containerPort": POD_PORT, "protocol": "TCP"} in container["ports"]
    name, *arguments = container["args"]
    assert typer.main.get_command(main._app(main.COMMANDS)).commands[name].make_context(name, arguments).args == []
