"""Reads the files of one of diffusers' pixel-space pipelines: DDPM, or a stage of DeepFloyd IF."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshwright.config.diffusion import DiffusionSampling
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.files import read_json, read_optional_json
from meshwright.models.imagen.hub_config import (
    PIXELS_ONLY,
    SAMPLERS,
    DiffusersUNet,
    Scheduler,
    latent_refusal,
    read_scheduler,
    read_unet,
)
from meshwright.models.imagen.hub_tensors import WEIGHTS_STEM
from meshwright.store.location import Location
from meshwright.store.model_files import PIPELINE_INDEX, ModelFiles

UNET_FILE = "unet/config.json"
CLASS_NAMES_FILE = "class_names.json"
IF_TOKENS = 77
GUARDS = ("safety_checker", "feature_extractor", "watermarker")
_AUTOENCODERS = ("vae", "vqvae", "movq", "vqgan")
_SCHEDULERS = ("scheduler", "image_noising_scheduler")
_IF_FACTOR = 4
_PREDICTIONS = {"epsilon": "noise", "v_prediction": "v", "sample": "image"}


class Pipeline(NamedTuple):
    description: dict[str, Any]  # The fields of an `ImagenDescription`.
    unet_files: ModelFiles
    has_encoder: bool
    sampling: DiffusionSampling


def is_from_diffusers(location: Location) -> bool:
    return bool(location.pipeline) or "_class_name" in location.description


def has_part(index: Mapping[str, Any], name: str) -> bool:
    return isinstance(index.get(name), list) and all(index[name])


def _part(files: ModelFiles, name: str, config_file: str) -> ModelFiles:
    """The first pipelines, such as Google's DDPMs, keep every file in one folder."""
    part = files.part(name)
    found = next((each for each in (part, files) if (each.folder / config_file).exists()), None)
    if found is None:
        raise InputError(
            f"{files.reference} has no {name}/{config_file}.",
            "Name a whole pipeline, as its save_pretrained writes it, and not one of its parts.",
        )
    return found


def read_pipeline(location: Location, account: Account) -> Pipeline:
    place = location.reference
    index = location.pipeline or {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"]}
    if autoencoder := next((name for name in _AUTOENCODERS if has_part(index, name)), None):
        raise latent_refusal(place, f"its {index.get('_class_name')} makes images with a {autoencoder}")
    if not has_part(index, "unet"):
        raise InputError(f"{place} is a {index.get('_class_name')}, which has no U-Net.", PIXELS_ONLY)

    unet_files = dataclasses.replace(_part(location.files, "unet", "config.json"), stem=WEIGHTS_STEM)
    configs = {PIPELINE_INDEX: index, UNET_FILE: read_json(unet_files.folder / "config.json")}
    unet = read_unet(configs[UNET_FILE], place, account)
    schedulers = []
    for name in _SCHEDULERS[: 1 + unet.enlarges]:
        values = read_json(_part(location.files, name, "scheduler_config.json").folder / "scheduler_config.json")
        schedulers.append(read_scheduler(values, f"{place}, {name}", account))
        configs[f"{name}/scheduler_config.json"] = values
    if schedulers[0].learns_variance and unet.out_channels == unet.channels:
        raise InputError(f"{place}: its scheduler wants a learned variance, and its U-Net gives none.", "Correct one.")
    if guards := [name for name in GUARDS[::2] if has_part(index, name)]:
        account.guess(f"Meshwright does not run its {' or its '.join(guards)}. Its licence may require a filter")

    num_classes = 0 if unet.enlarges else configs[UNET_FILE].get("num_class_embeds") or 0
    if num_classes and unet.text_width:
        raise InputError(f"{place} takes both a text and a class.", PIXELS_ONLY)
    description = {
        "stage": 2 if unet.enlarges else 1,
        "architecture": _architecture(unet, schedulers) | {"num_classes": num_classes},
        "text_width": unet.text_width,
        "class_names": read_optional_json(location.files.folder / CLASS_NAMES_FILE).get("class_names"),
        "diffusers_files": configs,
    }
    sampler = SAMPLERS.get(configs["scheduler/scheduler_config.json"].get("_class_name", ""), "ddim")
    return Pipeline(description, unet_files, has_part(index, "text_encoder"), _sampling(unet, schedulers[0], sampler))


def _architecture(unet: DiffusersUNet, schedulers: list[Scheduler]) -> dict[str, Any]:
    levels = range(len(unet.block_out_channels))
    return {
        "image_size": unet.sample_size,
        "small_size": unet.sample_size // _IF_FACTOR if unet.enlarges else None,
        "channels": unet.channels,
        "prediction": _PREDICTIONS[schedulers[0].prediction_type],
        "widths": unet.block_out_channels,
        "blocks": [unet.at_level("layers_per_block", level) for level in levels],
        "attention": ["both" if "Attn" in kind else "none" for kind in unet.down_block_types],
        "head_width": 1,
        "condition_width": unet.time_width,
        "diffusers": {"unet": unet, **dict(zip(("scheduler", "small_scheduler"), schedulers, strict=False))},
    }


def _sampling(unet: DiffusersUNet, scheduler: Scheduler, sampler: str) -> DiffusionSampling:
    """DeepFloyd IF's pipelines' defaults. DDPM's are 1,000 steps, which 50 of DDIM come close to."""
    steps = 20 if sampler == "dpm++" else 100 if unet.text_width and not unet.enlarges else 50
    values = {
        "sampler": "ddim" if sampler == "ddpm" and not scheduler.learns_variance else sampler,
        "steps": min(steps, scheduler.num_train_timesteps),
        "guidance": (4 if unet.enlarges else 7) if unet.text_width else 2,
        "threshold": 100 * scheduler.dynamic_thresholding_ratio if scheduler.thresholding else 0,
        "noise_level": 0.25,
    }
    return DiffusionSampling.model_validate(values)
