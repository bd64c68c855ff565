"""The operations that JAX traces differ between its releases, so these run on each, and need no torch."""

import jax
import numpy as np
import onnxruntime
import pytest

from meshwright import MeshwrightError, registry
from meshwright.config.load import load_config
from meshwright.models.media.export import export_onnx
from meshwright.models.media.family import MediaFamily
from meshwright.parallel.sharding import Execution
from meshwright.store.export_folder import ExportRequest
from meshwright.store.onnx_files import write_onnx
from meshwright.store.weight_source import one_device_mesh
from tests.support import clips, images


def config_of(name, vit_folder, t5):
    if name == "coatnet":
        changes = {"model.architecture.offset_mlp": 8, "model.architecture.layer_scale": True}
        return load_config(images.config("unread"), changes)
    if name == "vatt":
        return load_config(clips.config("unread"), {"model.architecture.vocab_size": 64})
    if name == "head-start":
        return load_config(clips.config("unread"), {"model.video_from": vit_folder("dinov2"), "model.text_from": t5})
    return load_config({"recipe": "pairs", "model": {"path": str(vit_folder(name))}, "data": {"path": "unread"}}, {})


@pytest.mark.parametrize("name", ["coatnet", "vatt", "head-start", "clip", "siglip", "xclip", "dinov2-gated"])
def test_each_graph_computes_what_its_function_does(name, vit_folder, t5, tmp_path):
    model = registry.LOADER.starting_model(MediaFamily, config_of(name, vit_folder, t5))
    export_onnx(model, ExportRequest(tmp_path / "out", "onnx", "float32", None, False, None, False))
    mesh = one_device_mesh()
    random = np.random.default_rng(0)
    for stem, graph in model.graphs(model.on_devices(mesh), Execution(mesh)).items():
        ((key, (shape, dtype)),) = graph.inputs.items()
        drawn = random.integers(0, 9, (3, *shape)) if dtype == "int64" else random.normal(size=(3, *shape))
        values = drawn.astype(dtype)
        expected = jax.jit(graph.function)(values)
        found = onnxruntime.InferenceSession(tmp_path / f"out/{stem}.onnx").run(list(expected), {key: values})
        for theirs, ours in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_an_unknown_operation_is_named(tmp_path):
    with pytest.raises(MeshwrightError, match="operation sin"):
        write_onnx(tmp_path / "a.onnx", lambda x: {"y": jax.numpy.sin(x)}, {"x": ((2,), "float32")}, {})
