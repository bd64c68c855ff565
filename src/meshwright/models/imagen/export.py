"""Writes a cascade as diffusers reads it, or in our own format; or a LoRA run's adapters alone."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors.numpy import save_file

from meshwright.config.diffusion import DiffusionConfig
from meshwright.errors import InputError
from meshwright.io.buckets import copy_file
from meshwright.io.files import write_json
from meshwright.io.terminal import warn, working
from meshwright.models.imagen.family import EXPORT_TYPE, ImagenModel, own_tensors
from meshwright.models.imagen.hub_pipeline import CLASS_NAMES_FILE, GUARDS, UNET_FILE, has_part
from meshwright.models.imagen.hub_tensors import WEIGHTS_STEM, hub_tensors, layer_names
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import named
from meshwright.store.export_folder import ExportRequest
from meshwright.store.model_files import PIPELINE_INDEX
from meshwright.store.run_weights import AdapterWeights
from meshwright.store.safetensors_writing import METADATA, storable, write_weights
from meshwright.store.tensor_map import Tensor
from meshwright.store.weight_source import one_device_mesh

Stages = Sequence[ImagenModel]
# The classes of a pipeline's parts, where it was saved without them.
_TEXT_PARTS = {"text_encoder": ["transformers", "T5EncoderModel"], "tokenizer": ["transformers", "T5Tokenizer"]}


def export_usual(stages: Stages, request: ExportRequest) -> None:
    """In the format that it came from."""
    is_from_diffusers = all(stage.architecture.diffusers for stage in stages)
    (export_diffusers if is_from_diffusers else export_safetensors)(stages, request)


def export_safetensors(stages: Stages, request: ExportRequest) -> None:
    def write(stage: ImagenModel, folder: Path) -> None:
        values = {"model_type": EXPORT_TYPE, **stage.description.model_dump(), "usage": stage.usage.model_dump()}
        write_json(folder / "config.json", values)
        _write_tensors(stage, own_tensors(stage.blueprint()), folder, request.dtype)

    _write_stages(stages, request, write)


def export_diffusers(stages: Stages, request: ExportRequest) -> None:
    def write(stage: ImagenModel, folder: Path) -> None:
        configs = dict(stage.description.diffusers_files or {})
        index = {key: value for key, value in configs[PIPELINE_INDEX].items() if key != "_module"}
        index["scheduler"] = ["diffusers", configs["scheduler/scheduler_config.json"].get("_class_name")]
        if guards := [name for name in GUARDS if has_part(index, name)]:
            warn(f"The export leaves out the pipeline's {', '.join(guards)}. Pass the original's to from_pretrained.")
            index |= dict.fromkeys(guards, (None, None))
        if stage.reads_text and stage.usage.encoder:
            index |= {part: kind for part, kind in _TEXT_PARTS.items() if not has_part(index, part)}
            for name, file in stage.encoder_files.pipeline_files().items():
                copy_file(file, folder / name)
        if stage.classes:
            configs[UNET_FILE] = configs[UNET_FILE] | {"num_class_embeds": stage.architecture.num_classes}
            configs[CLASS_NAMES_FILE] = {"format_version": 1, "class_names": list(stage.classes.names)}
        for name, values in (configs | {PIPELINE_INDEX: index}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_json(folder / name, values)
        _write_tensors(stage, hub_tensors(stage.blueprint()), folder / "unet", request.dtype)
        (folder / "unet/model.safetensors").rename(folder / f"unet/{WEIGHTS_STEM}.safetensors")

    _require_diffusers(stages)
    _write_stages(stages, request, write)


def export_adapters(stages: Stages, request: ExportRequest) -> None:
    """For PEFT and, where diffusers has a way to load them, for that. Their scale is multiplied in."""

    def write(stage: ImagenModel, folder: Path) -> None:
        run = stage.weights
        assert isinstance(run, AdapterWeights) and isinstance(run.config, DiffusionConfig)
        lora = run.config.lora
        unet, _ = stage.description.for_training(run.config)
        specs = {name: spec for name, spec in named(unet).items() if is_adapter(name)}
        layers = layer_names(unet)
        of_weight = {tensor.parts[0]: tensor for tensor in hub_tensors(stage.blueprint())}
        tensors = {}
        for name, array in jax.device_get(run.read(specs, one_device_mesh("cpu"))).items():
            layer, _, factor = name.rpartition(".")
            *taps, inputs, outputs = array.shape
            whole = of_weight[f"{layer}.weight"]
            stored = (outputs, inputs, *(taps or [1] * (len(whole.stored_shape) - 2)))
            array = dataclasses.replace(whole, shape=array.shape, file_shape=stored).as_stored(array)
            scale = (lora.alpha or 0) / lora.rank if factor == "lora_b" else 1
            key = f"{layers[layer]}.lora_{factor[-1].upper()}.weight"
            tensors[key] = storable(name, array * scale, jnp.dtype(request.dtype))
        targets = sorted({key.rpartition(".lora_")[0] for key in tensors})
        config = {"peft_type": "LORA", "r": lora.rank, "lora_alpha": lora.rank, "target_modules": targets}
        write_json(folder / "adapter_config.json", config)
        prefixes = {"adapter_model": "base_model.model"} | (
            {"pytorch_lora_weights": "unet"} if stage.reads_text else {}
        )
        for stem, prefix in prefixes.items():
            file = folder / f"{stem}.safetensors"
            save_file({f"{prefix}.{key}": array for key, array in tensors.items()}, file, METADATA)
            file.chmod(folder.stat().st_mode & 0o666)

    _require_diffusers(stages)
    for stage in stages:
        if not isinstance(stage.weights, AdapterWeights):
            raise InputError(f"{stage.weights.reference} is not a LoRA run.", "Use --format diffusers.")
        if stage.classes:
            raise InputError(
                "The run trained a table of classes, which no adapter holds.",
                "Use --format diffusers, or fine-tune with --set model.conditioning=none",
            )
    _write_stages(stages, request, write)


def _require_diffusers(stages: Stages) -> None:
    for stage in stages:
        if not stage.architecture.diffusers:
            raise InputError(
                f"{stage.weights.reference} did not come from diffusers, which has no such U-Net.",
                "Use --format safetensors.",
            )


def _write_stages(stages: Stages, request: ExportRequest, write: Callable[[ImagenModel, Path], None]) -> None:
    """As in a run, the later stages lie in the folder of the first."""
    if request.tokenizer:
        raise InputError(f"--tokenizer is for language models, and {stages[0].name} is not one.", "Leave it out.")
    first, *others = (str(stage.weights.reference) for stage in stages)
    encoders = [stage.usage.encoder for stage in stages]
    with request.staging(first, *others, *encoders) as root, working("Writing", "the weights"):
        for stage in stages:
            folder = root if stage is stages[0] else root / f"stage-{stage.description.stage}"
            folder.mkdir(exist_ok=True)
            write(stage, folder)


def _write_tensors(stage: ImagenModel, tensors: Sequence[Tensor], folder: Path, dtype: str) -> None:
    arrays = jax.device_get(stage.load(named(stage.blueprint()), one_device_mesh("cpu")))
    write_weights(folder, tensors, lambda _: arrays, jnp.dtype(dtype), file_bytes=sys.maxsize)
