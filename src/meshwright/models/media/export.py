"""What every export of an image or clip model does, and the export to ONNX."""

import dataclasses
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.errors import InputError, require_extra
from meshwright.io.buckets import copy_file
from meshwright.io.files import write_json
from meshwright.io.terminal import warn, working
from meshwright.models.media.family import MediaFamily
from meshwright.nn.norm import Norm
from meshwright.nn.weights import named
from meshwright.parallel.sharding import Execution
from meshwright.store.export_folder import ExportRequest
from meshwright.store.safetensors_writing import write_weights
from meshwright.store.tensor_map import Tensor
from meshwright.store.weight_source import one_device_mesh

FORMAT_VERSION = 1


def exporting(model: MediaFamily, request: ExportRequest) -> AbstractContextManager[Path]:
    """The folder to write into."""
    if request.tokenizer:
        raise InputError(f"--tokenizer is for language models, and {model.name} is not one.", "Leave it out.")
    for note in model.notes:
        warn(note)
    return request.staging(str(model.weights.reference))


def write_tensors(model: MediaFamily, tensors: Sequence[Tensor], folder: Path, dtype: str) -> None:
    """Into one file, as timm reads no other kind."""
    with working("Writing", "the weights"):
        arrays = jax.device_get(model.load(named(model.blueprint()), one_device_mesh("cpu")))
        write_weights(folder, tensors, lambda _: arrays, jnp.dtype(dtype), file_bytes=sys.maxsize)


def export_onnx(model: MediaFamily, request: ExportRequest) -> None:
    require_extra("onnx", "onnx")
    from meshwright.store.onnx_files import write_onnx

    if request.dtype != "float32":
        raise InputError(f"An ONNX export is in float32, not {request.dtype}.", "Leave --dtype out.")
    mesh = one_device_mesh("cpu")
    execution = Execution(mesh, platform="onnx", attention="plain")  # No platform's own way of doing things applies.
    model.graphs(model.blueprint(), execution)  # A model that has none is refused before its weights are read.
    with exporting(model, request) as folder, working("Writing", "the graphs"):
        described = {
            "format_version": FORMAT_VERSION,
            "model": model.name,
            "preprocessing": model.input_recipe(),
            **({"class_names": model.classes, "multi_label": model.multi_label} if model.has_head else {}),
        }
        network = model.on_devices(mesh)
        if model.reads_text:
            described["logit_scale"], described["logit_bias"] = map(float, network.logit_terms())
        write_json(folder / "config.json", described)
        if model.reads_text and (tokenizer := model.folder / "tokenizer.json").exists():
            copy_file(tokenizer, folder / tokenizer.name)
        network = jax.tree.map(_whole_norm, network, is_leaf=lambda node: isinstance(node, Norm))
        for stem, graph in model.graphs(network, execution).items():
            write_onnx(folder / f"{stem}.onnx", graph.function, graph.inputs, described)


def _whole_norm(node: Any) -> Any:
    """A layer norm becomes one call, which the export knows by its name."""
    if not (isinstance(node, Norm) and node.kind == "layer"):
        return node

    @jax.jit
    def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
        return dataclasses.replace(node, weight=scale, bias=bias)(x)

    return jax.tree_util.Partial(
        lambda scale, bias, x: layer_norm(x, scale, bias, node.epsilon), node.weight, node.bias
    )
