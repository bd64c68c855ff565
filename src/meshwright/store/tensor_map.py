"""Loads a Hugging Face model's safetensors onto a mesh, each device reading only its own slice."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.errors import InputError
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.tensor_map import HubTensor, hub_tensors, name_root
from meshwright.nn.weights import Arrays, Weight, layer_name
from meshwright.parallel.sharding import sharding_for
from meshwright.store.safetensors_files import FLOATS, MISMATCH, Stored, headers

# Buffers that old checkpoints saved, and the picture half of Gemma 3.
_NOT_WEIGHTS = re.compile(
    r".*\.(attn|attention)\.(masked_)?bias|.*\.inv_freq|.*\.embed_positions|(vision_tower|multi_modal_projector)\..*"
)


class HubWeights:
    """Checks every name and shape against the config when it is made, from the files' headers."""

    def __init__(self, files: Sequence[Path], family: str, config: DecoderConfig) -> None:
        def plain(name: str) -> str:
            name = name.replace("language_model.", "").removeprefix(name_root(family))
            return name.replace("embed_out.", "lm_head.")

        unused = {plain(stored.name): stored for file in files for stored in headers(file)}
        self._parts: dict[str, tuple[HubTensor, Stored]] = {}
        for tensor in hub_tensors(family, config):
            stored = unused.pop(plain(tensor.name), None)
            if stored is None:
                raise InputError(f"{files[0].parent} lacks the tensor {tensor.name}.", MISMATCH)
            if stored.shape != tensor.stored_shape or stored.dtype not in FLOATS:
                raise InputError(
                    f"{stored.file}: {stored.name} is {stored.dtype} {list(stored.shape)}, "
                    f"and the config calls for floats of shape {list(tensor.stored_shape)}.",
                    MISMATCH,
                )
            self._parts.update(dict.fromkeys(tensor.parts, (tensor, stored)))
        head = unused.pop("lm_head.weight", None)
        if head and head.sample() != self._parts["embedding"][1].sample():
            raise InputError(
                f"{head.file}: the config ties the head to the embedding, but the two differ.",
                "Set tie_word_embeddings to false in config.json.",
            )
        for name, stored in unused.items():
            if not _NOT_WEIGHTS.fullmatch(name):
                raise InputError(f"{stored.file} holds {stored.name}, for which the config has no place.", MISMATCH)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of a few rows of every tensor: quick on any size, and changed by any training."""
        digest = hashlib.sha256()
        for name in sorted(self._parts):
            digest.update(self._parts[name][1].sample())
        return digest.hexdigest()

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return {
            name: jax.make_array_from_callback(
                spec.shape, sharding_for(spec.axes, mesh), functools.partial(self._slice, name, spec, dtype)
            )
            for name, spec in weights.items()
        }

    def _slice(self, name: str, spec: Weight, dtype: Any, index: Any) -> np.ndarray:
        spans = [range(*part.indices(size)) for part, size in zip(index, spec.shape, strict=True)]
        result = np.zeros([len(span) for span in spans], dtype)
        if spec.stacked:
            for row, layer in zip(result, spans[0], strict=True):
                self._read_into(row, layer_name(name, layer), spans[1:])
        else:
            self._read_into(result, name, spans)
        return result

    def _read_into(self, target: np.ndarray, name: str, spans: Sequence[range]) -> None:
        tensor, stored = self._parts[name]
        index = [slice(span.start, min(span.stop, size)) for span, size in zip(spans, tensor.shape, strict=True)]
        if any(part.start >= part.stop for part in index):
            return  # Nothing here but the vocabulary's padding.
        place, num_parts, last = tensor.parts.index(name), len(tensor.parts), index[-1]
        if tensor.run:
            index[-1] = slice(last.start * num_parts, last.stop * num_parts)
        else:
            index[-1] = slice(last.start + place * tensor.shape[-1], last.stop + place * tensor.shape[-1])
        values = stored.read(index[::-1]).T if tensor.transposed else stored.read(index)
        if tensor.run:
            leading = values.shape[:-1]
            values = values.reshape(*leading, -1, num_parts, tensor.run)[..., place, :].reshape(*leading, -1)
        target[tuple(map(slice, values.shape))] = values
