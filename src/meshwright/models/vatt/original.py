"""The video and audio towers of the original VATT's TensorFlow checkpoints.

Their names are those that the original's own fine-tuning restores. It restores no other part either.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.nn.weights import Arrays, Weights
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.location import Location
from meshwright.store.tensor_bundle import Variable, read_bundle
from meshwright.store.weight_source import WeightSource

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_HEAD_WIDTH = 64
_TOKENISERS = {"video": "voxel_to_patch", "audio": "wave_to_patch"}
_AXES = ("temporal", "vertical", "horizontal")
_LAYERS = {
    "position_norm": "pos_embedding_lookup/layernorm",
    "backbone.norm": "tx/final_layer_norm",
    "attention_norm": "layer_norm",
    **{name: f"mha/{name[0]}" for name in ("query", "key", "value", "out")},
    "mlp_norm": "feed_forward/layer_norm",
    "up": "feed_forward/mlp/wi",
    "down": "feed_forward/mlp/wo",
}


def index_at(location: Location) -> Path | None:
    """A checkpoint is named by its prefix, by its .index file, or by a folder that holds it alone."""
    if location.recipe or not isinstance(location.path, Path) or "://" in location.reference:
        return None
    path = location.path
    found = list(path.glob("ckpt-*.index")) if path.is_dir() else [path, Path(f"{path}.index")]
    found = [each for each in found if re.fullmatch(r"ckpt-\d+\.index", each.name) and each.is_file()]
    if len(found) > 1:
        raise InputError(f"{location.reference} holds {len(found)} checkpoints.", f"Name one, such as {max(found)}")
    return found[0] if found else None


def _their_name(modality: str, name: str) -> str:
    if name == "leading":
        return "agg_embedding"
    layer, _, leaf = name.rpartition(".")
    if layer == "positions":
        return f"pos_embedding_lookup/{_AXES[int(leaf)]}_position_embeddings/embeddings"
    leaf = {"weight": "gamma", "bias": "beta"}[leaf] if layer.endswith("norm") else leaf.replace("weight", "kernel")
    if match := re.fullmatch(r"backbone\.blocks\.(\d+)\.(\w+)", layer):
        return f"tx/layers/{match[1]}/{_LAYERS[match[2]]}/{leaf}"
    return f"{(_LAYERS | {'tokeniser': _TOKENISERS[modality]})[layer]}/{leaf}"


class OriginalWeights(WeightSource):
    def __init__(self, index: Path) -> None:
        self.reference = str(index)
        self._variables = {name.removesuffix(_VALUE): each for name, each in read_bundle(index).items()}
        self._roots = {
            modality: name.removesuffix(f"{tokeniser}/kernel")
            for modality, tokeniser in _TOKENISERS.items()
            for name in self._variables
            if name.endswith(f"/{tokeniser}/kernel")
        }
        if not self._roots or any("/pre_proj/" in name for name in self._variables):
            raise InputError(
                f"{index} is not of a VATT with a transformer of its own for video or for waveforms.",
                "The modality-agnostic and convolutional ones are not read. Use tx_fac_bbs, tx_fac_mbs or tx_fac_lbs.",
            )

    @property
    def towers(self) -> list[str]:
        return list(self._roots)

    def _variable(self, modality: str, name: str) -> Variable:
        theirs = self._roots[modality] + _their_name(modality, name)
        if theirs not in self._variables:
            raise InputError(f"{self.reference} lacks the variable {theirs}.", "Use one of the released checkpoints.")
        return self._variables[theirs]

    def _of_weight(self, name: str) -> Variable:
        _, modality, rest = name.split(".", 2)
        return self._variable(modality, rest)

    def description(self) -> dict[str, Any]:
        """The fields of a `VattDescription`, from the variables' shapes."""
        architecture: dict[str, Any] = {"video": "base", "audio": "base", "text": "small", "exact_gelu": True}
        clip: dict[str, int] = {}
        for modality, root in self._roots.items():
            width, mlp = self._variable(modality, "backbone.blocks.0.up.weight").shape
            layers = sum(name.startswith(root) and name.endswith("/mha/q/kernel") for name in self._variables)
            architecture[modality] = {"layers": layers, "width": width, "mlp": mlp, "heads": width // _HEAD_WIDTH}
            patch = self._variable(modality, "tokeniser.weight").shape
            length = self._variable(modality, "positions.0").shape[0] * patch[0]
            if modality == "video":
                architecture["video_patch"] = patch[:2]
                clip.update(frames=length, image_size=self._variable(modality, "positions.1").shape[0] * patch[1])
            else:  # The sound lasts as long as the frames, of which there are ten a second.
                architecture["audio_patch"] = patch[0]
                clip["sample_rate"] = round(length * 10 / clip.get("frames", 32))
        return {"name": "vatt", "architecture": architecture, "clip": clip}

    def notes(self, weights: Weights) -> list[str]:
        """The softmax cancels a key's bias, so nothing is lost with those."""
        used = {self._of_weight(name).name for name in weights}
        others = [name for name, each in self._variables.items() if each.name not in used and "/mha/k/bias" not in name]
        account = Account()
        account.skip("variable", "outside the video and audio towers", *sorted(others, key=lambda name: ".OPT" in name))
        return account.notes(str(self.reference))

    def fingerprint(self) -> str:
        return hashlib.sha256(ascii([each.checksum for each in self._variables.values()]).encode()).hexdigest()

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        arrays = {}
        for name, spec in weights.items():
            variable = self._of_weight(name)
            if np.prod(variable.shape) != spec.size or variable.shape[-1] != spec.shape[-1]:
                problem = f"{variable.name} is of shape {list(variable.shape)}, not {list(spec.shape)}"
                raise InputError(f"{self.reference}: {problem}.", "Use one of the released checkpoints.")
            arrays[name] = everywhere(variable.read().reshape(spec.shape).astype(dtype), sharding_for(spec.axes, mesh))
        return arrays
