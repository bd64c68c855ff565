"""Writes a model for transformers or for mesh-transformer-jax, or a run's adapters for PEFT."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.compat.mtj.export import check_shards, write_checkpoint
from meshwright.compat.mtj.layout import shard_counts
from meshwright.compat.mtj.model import MtjModel, as_hub, as_mtj
from meshwright.errors import InputError, suggest
from meshwright.io.buckets import is_url
from meshwright.io.files import write_json
from meshwright.io.ownership import staged
from meshwright.io.terminal import counted, progress, warn
from meshwright.models.decoder.family import ModelSource
from meshwright.models.decoder.hub_config import exported_config
from meshwright.models.decoder.hub_export import write_adapter, write_description, write_weights
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.tensor_map import hub_tensors
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import named, stacked_name
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.store.export_folder import check_destination
from meshwright.store.sources import RunModel, open_tokenizer
from meshwright.text.tokenizer import Tokenizer

_FORMATS, _DTYPES = ("hf", "mtj", "peft"), ("float32", "bfloat16", "float16")
_SHORT_DTYPES = dict(zip(("fp32", "bf16", "fp16"), _DTYPES, strict=True))
_BASE = "base"  # The folder, in an adapter's, for a base model that PEFT could not open.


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


def _host_mesh() -> Mesh:
    return build_mesh(MeshShape(), jax.local_devices(backend="cpu")[:1])


class _Reader:
    """Weights on the host in float32, one at a time. Of a stacked source, it keeps the kinds last asked for."""

    def __init__(self, source: ModelSource) -> None:
        self.mesh = _host_mesh()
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
    for note in source.notes:
        warn(note)
    replaced = check_destination(folder, source, tokenizer, overwrite)
    words = open_tokenizer(source, tokenizer)
    if words.folder is None and options.format != "mtj":
        warn(f"{source.reference} has no tokenizer, so the export has none. --tokenizer MODEL would add one.")
    with staged(folder, replaced.own, replaced.in_the_way) as staging:
        if options.format == "mtj":
            _export_mtj(source, recast, words, staging, options)
        elif options.format == "hf":
            _export_hf(source, words, staging, options.dtype)
        else:
            assert isinstance(source, RunModel)
            _export_peft(source, words, staging, folder, options.dtype)


def _export_hf(source: ModelSource, words: Tokenizer, folder: Path, dtype: str) -> None:
    recast = as_hub(source)
    config = exported_config(recast.values, recast.config, dtype)
    if source.architecture:
        config |= dict.fromkeys(("bos_token_id", "eos_token_id"), words.eos if words.folder else None)
    write_description(folder, config, words)
    tensors, read = hub_tensors(recast.family, recast.config), _Reader(recast)
    numbers = iter(range(len(tensors)))
    with progress("Writing", len(tensors)) as update:

        def fetch(names: Sequence[str]) -> Mapping[str, np.ndarray]:
            update(done := next(numbers), f"{done:,} of {len(tensors):,} tensors")
            return {name: read(name) for name in names}

        write_weights(folder, tensors, fetch, jnp.dtype(dtype))


def _export_peft(source: RunModel, words: Tokenizer, staging: Path, folder: Path, dtype: str) -> None:
    """A run that continues other LoRA runs is exported with their adapters, as one on the first run's base."""
    stages = [source]
    while (earlier := _earlier_run(stages[-1])) and earlier.settings.lora.rank:
        stages.append(earlier)
    if len(stages) > 1:
        warn(f"The adapter also holds that of {counted(len(stages) - 1, 'earlier run')}, so its rank is their sum.")
    if any(stage.settings.model.quantize for stage in stages):
        warn("The adapters were trained on int8 weights. PEFT adds them to unrounded ones, which differ slightly.")

    base, revision = str(stages[-1].settings.model.path), None
    if not (is_url(base) or Path(base).is_absolute()):
        base, _, revision = base.partition("@")
    elif is_url(base) or earlier or source.architecture:
        warn(f"PEFT cannot open the base model {base}, so it is written to {folder / _BASE}, which the adapter names.")
        (staging / _BASE).mkdir()
        _export_hf(stages[-1].base, words, staging / _BASE, dtype)
        base = str(folder / _BASE)

    write_description(staging, {}, words)
    (staging / "config.json").unlink()  # With one, transformers would look for whole weights here.
    recast, lora = as_hub(source), source.settings.lora
    assert lora.alpha
    adapters = _joined_adapters(stages, lora.alpha / lora.rank)
    tensors = hub_tensors(recast.family, recast.config)
    write_adapter(staging, tensors, adapters, lora.alpha / lora.rank, base, revision, jnp.dtype(dtype))


def _earlier_run(run: RunModel) -> RunModel | None:
    """The run's base, if that is a run too. One on the hub is not downloaded to find out."""
    path = str(run.settings.model.path)
    if not (is_url(path) or Path(path).is_absolute()):
        return None
    if not (is_url(path) or Path(path).exists()):
        warn(f"The base model {path} is gone. If it was a LoRA run, this adapter lacks that run's part.")
        return None
    return run.base if isinstance(run.base, RunModel) else None


def _joined_adapters(stages: Sequence[RunModel], scale: float) -> dict[str, np.ndarray]:
    """Adapters that are applied one after another are one of their summed rank, here with the given `scale`."""
    factors: dict[str, list[np.ndarray]] = {}
    for stage in stages:
        lora = stage.settings.lora
        assert lora.alpha
        adapted = named(Decoder.blueprint(stage.config, adapted=lora.targets or (), rank=lora.rank))
        wanted = {name: spec for name, spec in adapted.items() if is_adapter(name)}
        for name, array in jax.device_get(stage.read(wanted, _host_mesh(), jnp.float32)).items():
            rescaling = np.float32(lora.alpha / lora.rank / scale if name.endswith("lora_b") else 1)
            factors.setdefault(name, []).append(array * rescaling)
    return {name: np.concatenate(each, axis=1 if name.endswith("lora_a") else 0) for name, each in factors.items()}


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
    write_description(folder, config, words)
    adam_count = None if options.slim else source.adam_count or 0
    dtype = jnp.dtype(options.dtype)
    write_checkpoint(folder / f"step_{step}", model, num_shards, _Reader(recast), dtype, step, adam_count)
    meta = {"step": step, "checkpoints": [step], "aux": {str(step): aux}, "exported_by": "meshwright"}
    write_json(folder / "meta.json", meta)
