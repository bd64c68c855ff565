"""Writes a model for transformers, or a run's adapters for PEFT."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.errors import InputError
from meshwright.io.buckets import is_url
from meshwright.io.terminal import counted, progress, warn
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.hub_config import exported_config, hub_family
from meshwright.models.decoder.hub_export import write_adapter, write_description
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.weight_sources import DecoderRunWeights, joined_adapters
from meshwright.nn.weights import Arrays, Weights, layer_places, named
from meshwright.store.export_folder import ExportRequest
from meshwright.store.model_files import ModelFiles
from meshwright.store.safetensors_writing import write_weights
from meshwright.store.tensor_map import Tensor
from meshwright.store.weight_source import one_device_mesh
from meshwright.text.tokenizer import Tokenizer

_WHOLE = "Use --format hf."
_BASE = "base"  # The folder, in an adapter's, for a base model that PEFT could not open.


@contextlib.contextmanager
def writing(
    model: DecoderModel, request: ExportRequest, needs_tokenizer: bool = True
) -> Iterator[tuple[Path, Tokenizer]]:
    """The folder to write into, and the tokenizer."""
    for note in model.notes:
        warn(note)
    staging = request.staging(model.reference, model.folder, request.tokenizer)
    tokenizer = model.open_tokenizer(request.tokenizer)
    if needs_tokenizer and tokenizer.folder is None:
        warn(f"{model.reference} has no tokenizer, so the export has none. --tokenizer MODEL would add one.")
    with staging as folder:
        yield folder, tokenizer


def host_reader(
    model: DecoderModel, instead: Callable[[Weights, Mesh], Arrays] | None = None
) -> Callable[[str], np.ndarray]:
    """Reads one layer's weight at a time in float32, or what `instead` loads in its place.

    Of a stacked source it keeps the stacks last asked for.
    """
    source = model.weights
    held = named(Decoder.blueprint(model.config, scan=source.stacked))
    places = layer_places(held)
    mesh = one_device_mesh("cpu")

    # Up to four weights are fused in a tensor, and one weight may give a tensor for each expert.
    @functools.lru_cache(4 if source.stacked else 1)
    def load(name: str) -> np.ndarray:
        return jax.device_get((instead or source.load)({name: held[name]}, mesh)[name])

    def read(name: str) -> np.ndarray:
        holder, index = places[name]
        return load(holder) if index is None else load(holder)[index]

    return read


def export_hf(model: DecoderModel, request: ExportRequest) -> None:
    model.as_hub()  # A model that has no counterpart is refused before the folder is touched.
    with writing(model, request) as (folder, tokenizer):
        _write_hf(model.as_hub(tokenizer), tokenizer, folder, request.dtype)


def _write_hf(model: DecoderModel, tokenizer: Tokenizer, folder: Path, dtype: str) -> None:
    write_description(folder, exported_config(model.values, model.config, dtype), tokenizer)
    tensors = hub_family(model.values).tensors(model.config)
    read = host_reader(model)
    numbers = itertools.count()
    with progress("Writing", len(tensors)) as update:

        def fetch(names: Sequence[str]) -> Mapping[str, np.ndarray]:
            done = next(numbers)
            update(done, f"{done:,} of {len(tensors):,} tensors")
            return {name: read(name) for name in names}

        write_weights(folder, tensors, fetch, jnp.dtype(dtype))


def export_peft(model: DecoderModel, request: ExportRequest) -> None:
    """A run that continues other LoRA runs is exported with their adapters, as one on the first run's base."""
    if not (isinstance(model.weights, DecoderRunWeights) and model.weights.config.lora.rank):
        raise InputError(
            f"{model.reference} has no LoRA adapters to export.", "Use --format hf, or train with --lora RANK."
        )
    hub = model.as_hub()
    with writing(model, request) as (folder, tokenizer):
        runs = [model.weights]
        while (earlier := _earlier_run(runs[-1])) and earlier.config.lora.rank:
            runs.append(earlier)
        if len(runs) > 1:
            warn(f"The adapter also holds that of {counted(len(runs) - 1, 'earlier run')}, so its rank is their sum.")
        if any(run.config.model.quantize for run in runs):
            warn("The adapters were trained on quantised weights. PEFT adds them to unrounded ones, which differ.")

        base = str(runs[-1].config.model.path)
        revision = None
        if not (is_url(base) or Path(base).is_absolute()):
            base, _, revision = base.partition("@")
        elif is_url(base) or earlier or hub is not model or ModelFiles(Path(base)).is_adapter:
            if any(run.config.model.add_tokens for run in runs):
                raise InputError(f"PEFT cannot open the base model {base}, which lacks the added tokens.", _WHOLE)
            written = request.folder / _BASE
            warn(f"PEFT cannot open the base model {base}, so it is written to {written}, which the adapter names.")
            base_model = copy.copy(model)
            base_model.weights = runs[-1].base
            (folder / _BASE).mkdir()
            _write_hf(base_model.as_hub(tokenizer), tokenizer, folder / _BASE, request.dtype)
            base = str(written)

        write_description(folder, {}, tokenizer)
        (folder / "config.json").unlink()  # With one, transformers would look for whole weights here.
        family = hub_family(hub.values)
        tensors = family.with_fused_experts().tensors(hub.config)
        scale = runs[0].lora_scale
        adapters = joined_adapters(runs, scale)
        tables = _trained_tables(hub, {name for run in runs for name in run.tables}, tensors)
        dtype = jnp.dtype(request.dtype)
        write_adapter(folder, tensors, family.experts_module, adapters, scale, base, revision, dtype, tables)


def _trained_tables(model: DecoderModel, names: Collection[str], tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """By transformers' names. PEFT parts a tied head from the embedding, so there each gets a copy."""
    read = host_reader(model)
    tables = {each.name: read(each.parts[0])[: model.config.vocab_size] for each in tensors if each.parts[0] in names}
    if model.config.tied_head and "embedding" in names:
        tables[f"{hub_family(model.values).head}.weight"] = read("embedding")[: model.config.vocab_size]
    return tables


def _earlier_run(run: DecoderRunWeights) -> DecoderRunWeights | None:
    """The run's base, if that is a run too. One on the hub is not downloaded to find out."""
    path = str(run.config.model.path)
    if not (is_url(path) or Path(path).is_absolute()):
        return None
    if not (is_url(path) or Path(path).exists()):
        warn(f"The base model {path} is gone. If it was a LoRA run, this adapter lacks that run's part.")
        return None
    return run.base if isinstance(run.base, DecoderRunWeights) else None
