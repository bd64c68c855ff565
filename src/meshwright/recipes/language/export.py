"""Writes a model as a folder that transformers loads, or a run's adapters as one that PEFT loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError, suggest
from meshwright.files import staged_folder
from meshwright.formats.hub import TOKENIZER_FILES
from meshwright.formats.hub_config import exported_config
from meshwright.formats.hub_export import write_adapter, write_description, write_weights
from meshwright.formats.hub_names import hub_tensors
from meshwright.layers.weights import named
from meshwright.models.decoder import Decoder
from meshwright.recipes.language.sources import ModelSource, RunModel
from meshwright.runtime.mesh import MeshShape, build_mesh

_FORMATS, _DTYPES = ("hf", "peft"), ("float32", "bfloat16", "float16")
_EXPORTED = (
    *TOKENIZER_FILES,
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
)


def export_model(source: ModelSource, folder: Path, file_format: str, dtype: str, overwrite: bool) -> None:
    for name, value, choices in (("format", file_format, _FORMATS), ("dtype", dtype, _DTYPES)):
        if value not in choices:
            raise InputError(f"There is no export {name} {value!r}.", suggest(value, choices))
    if file_format == "peft" and not (isinstance(source, RunModel) and source.settings.lora.rank):
        raise InputError(
            f"{source.reference} has no LoRA adapters to export.",
            "Use --format hf, or train with --lora RANK.",
        )
    _check_destination(folder, source, overwrite)
    tokenizer, tensors = Tokenizer(source.folder), hub_tensors(source.family, source.config)
    mesh, specs = (
        build_mesh(MeshShape(), jax.local_devices(backend="cpu")[:1]),
        named(Decoder.blueprint(source.config)),
    )

    def fetch(names: Sequence[str]) -> Mapping[str, np.ndarray]:
        return jax.device_get(source.load({name: specs[name] for name in names}, mesh, jnp.float32))

    with staged_folder(folder) as staging:
        write_description(staging, exported_config(source.values, source.config, dtype), source.folder, tokenizer)
        if file_format == "hf":
            write_weights(staging, tensors, fetch, jnp.dtype(dtype))
            return
        assert isinstance(source, RunModel)
        lora, base = source.settings.lora, str(source.settings.model.path)
        (staging / "config.json").unlink()  # With one, transformers would look for whole weights here.
        adapted = named(Decoder.blueprint(source.config, adapted=lora.targets or (), rank=lora.rank))
        adapters = source.read({name: spec for name, spec in adapted.items() if name not in specs}, mesh, jnp.float32)
        name = base if Path(base).is_absolute() else base.partition("@")[0]
        write_adapter(staging, tensors, jax.device_get(adapters), lora.alpha or 0, name, jnp.dtype(dtype))


def _check_destination(folder: Path, source: ModelSource, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file.", "Name a new folder.")
    held = [each for each in sorted(folder.glob("*")) if ".partial-" not in each.name]
    if held and not overwrite:
        raise InputError(
            f"{folder} is not empty.", "Name a new folder, or pass --overwrite to replace an earlier export."
        )
    if others := [each for each in held if each.name not in _EXPORTED and each.suffix != ".safetensors"]:
        raise InputError(f"{folder} holds {others[0].name}, which no export wrote.", "Name a new folder.")
    base = source.settings.model.path if isinstance(source, RunModel) and source.settings.lora.rank else None
    if str(folder) in (source.reference, base, str(source.folder.resolve())):
        raise InputError(f"{folder} is part of the model that is being exported.", "Name a new folder.")
