"""Writes a model for transformers or for mesh-transformer-jax, or a run's adapters for PEFT."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.buckets import locate, names_in, staged
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError, suggest
from meshwright.files import read_optional_json, write_json
from meshwright.formats.hub import TOKENIZER_FILES
from meshwright.formats.hub_config import exported_config
from meshwright.formats.hub_export import write_adapter, write_description, write_weights
from meshwright.formats.hub_names import hub_tensors
from meshwright.formats.mtj_export import check_shards, write_checkpoint
from meshwright.formats.mtj_layout import shard_counts
from meshwright.layers.linear import is_adapter
from meshwright.layers.weights import named, stacked_name
from meshwright.models.decoder import Decoder
from meshwright.recipes.language.model_source import ModelSource
from meshwright.recipes.language.mtj_model import MtjModel, as_hub, as_mtj
from meshwright.recipes.language.sources import RunModel, open_tokenizer
from meshwright.runtime.mesh import MeshShape, build_mesh
from meshwright.terminal import progress, warn

_FORMATS, _DTYPES = ("hf", "mtj", "peft"), ("float32", "bfloat16", "float16")
_SHORT_DTYPES = dict(zip(("fp32", "bf16", "fp16"), _DTYPES, strict=True))
_EXPORTED = (
    *TOKENIZER_FILES,
    *("config.json", "generation_config.json", "adapter_config.json", "model.safetensors.index.json"),
)


@dataclass(frozen=True)
class ExportOptions:
    format: str
    dtype: str
    shards: int | None
    slim: bool

    @classmethod
    def checked(cls, file_format: str, dtype: str | None, shards: int | None, slim: bool) -> "ExportOptions":
        file_format, dtype = file_format.lower(), (dtype or ("bfloat16" if slim else "float32")).lower()
        dtype = _SHORT_DTYPES.get(dtype, dtype)
        for name, value, choices in (("format", file_format, _FORMATS), ("dtype", dtype, _DTYPES)):
            if value not in choices:
                raise InputError(f"There is no export {name} {value!r}.", suggest(value, choices))
        if file_format != "mtj" and (slim or shards is not None):
            raise InputError("--shards and --slim are for mesh-transformer-jax's format.", "Add --format mtj.")
        return cls(file_format, dtype, shards, slim)


class _Reader:
    """Weights on the host in float32, one at a time. Of a stacked source, it keeps the kinds last asked for."""

    def __init__(self, source: ModelSource) -> None:
        self.mesh = build_mesh(MeshShape(), jax.local_devices(backend="cpu")[:1])
        self._source, self._specs = source, named(Decoder.blueprint(source.config, scan=source.stacked))
        self._read = functools.lru_cache(3 if source.stacked else 0)(self._load)  # Query, key and value may be fused.

    def _load(self, name: str, part: str) -> np.ndarray:
        source, wanted = self._source, {name: self._specs[name]}
        if part == "weight":
            return jax.device_get(source.load(wanted, self.mesh, jnp.float32)[name])
        return jax.device_get(source.load_moment(part, wanted, self.mesh)[name])

    def __call__(self, name: str, part: str = "weight") -> np.ndarray:
        kind, layer = stacked_name(name)
        return self._read(name, part) if name in self._specs else self._read(kind, part)[layer]


def export_model(
    source: ModelSource, folder: Path, options: ExportOptions, tokenizer: str | Path | None, overwrite: bool
) -> None:
    if options.format == "peft" and not (isinstance(source, RunModel) and source.settings.lora.rank):
        raise InputError(
            f"{source.reference} has no LoRA adapters to export.",
            "Use --format hf, or train with --lora RANK.",
        )
    recast = as_mtj(source) if options.format == "mtj" else as_hub(source)
    _check_destination(folder, source, overwrite)
    words = open_tokenizer(source, tokenizer)
    if options.format == "mtj":
        _export_mtj(source, recast, words, folder, options)
        return
    if words.folder is None:
        warn(f"{source.reference} has no tokenizer, so the export has none. --tokenizer MODEL would add one.")
    config = exported_config(recast.values, recast.config, options.dtype)
    if source.architecture:
        config |= dict.fromkeys(("bos_token_id", "eos_token_id"), words.eos if words.folder else None)
    tensors, read, dtype = hub_tensors(recast.family, recast.config), _Reader(recast), jnp.dtype(options.dtype)
    with staged(folder) as staging, progress("Writing", len(tensors)) as update:
        write_description(staging, config, words)
        if options.format == "hf":
            numbers = iter(range(len(tensors)))

            def fetch(names: Sequence[str]) -> Mapping[str, np.ndarray]:
                update(done := next(numbers), f"{done:,} of {len(tensors):,} tensors")
                return {name: read(name) for name in names}

            write_weights(staging, tensors, fetch, dtype)
            return
        assert isinstance(source, RunModel)
        lora, base = source.settings.lora, str(source.settings.model.path)
        (staging / "config.json").unlink()  # With one, transformers would look for whole weights here.
        adapted = named(Decoder.blueprint(source.config, adapted=lora.targets or (), rank=lora.rank))
        adapters = source.read(
            {name: spec for name, spec in adapted.items() if is_adapter(name)}, read.mesh, jnp.float32
        )
        name = base if Path(base).is_absolute() else base.partition("@")[0]
        write_adapter(staging, tensors, jax.device_get(adapters), lora.alpha or 0, name, dtype)


def _export_mtj(
    source: ModelSource, recast: ModelSource, words: Tokenizer, folder: Path, options: ExportOptions
) -> None:
    model, given = recast.architecture, source.mtj
    assert model
    most = source.num_shards if isinstance(source, MtjModel) else given.cores_per_replica if given else 8
    usual = max(count for count in shard_counts(model) if count <= most)
    num_shards = usual if options.shards is None else options.shards
    check_shards(model, num_shards)
    if not options.slim and source.adam_count is None:
        warn(f"{source.reference} has no Adam moments, so a fresh optimiser is written. --slim would leave it out.")
    config = (given or model).model_dump(exclude_none=True) | {"cores_per_replica": num_shards}
    config |= {"tpu_size": num_shards * (given.replicas if given else 1)}  # So that the batch stays as it is.
    config.setdefault("per_replica_batch", 1)
    step, aux = source.step, source.files.aux if isinstance(source, MtjModel) else {}
    with staged(folder) as staging:
        write_description(staging, config, words)
        adam_count = None if options.slim else source.adam_count or 0
        dtype = jnp.dtype(options.dtype)
        write_checkpoint(staging / f"step_{step}", model, num_shards, _Reader(recast), dtype, step, adam_count)
        meta = {"step": step, "checkpoints": [step], "aux": {str(step): aux}, "exported_by": "meshwright"}
        write_json(staging / "meta.json", meta)


def _check_destination(folder: Path, source: ModelSource, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file.", "Name a new folder.")
    held = [name for name in names_in(folder) if ".partial-" not in name]
    if held and not overwrite:
        raise InputError(
            f"{folder} is not empty.", "Name a new folder, or pass --overwrite to replace an earlier export."
        )
    meta = read_optional_json(folder / "meta.json") if held else {}
    # An original run looks just like an export but for this mark, and must never be replaced.
    ours = (*_EXPORTED, *(("meta.json", f"step_{meta.get('step')}") if "exported_by" in meta else ()))
    if others := [name for name in held if name not in ours and not name.endswith(".safetensors")]:
        raise InputError(f"{folder} holds {others[0]}, which no export wrote.", "Name a new folder.")
    base = source.settings.model.path if isinstance(source, RunModel) and source.settings.lora.rank else None
    for used in filter(None, (source.reference, base, source.folder)):
        if (str(locate(str(used)).resolve()) + "/").startswith(f"{folder}/"):
            raise InputError(f"{folder} is part of the model that is being exported.", "Name a new folder.")
