"""Translates the JSON config of imagen-pytorch's `imagen train` into the settings of one stage."""

from collections.abc import Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.io.terminal import warn

# These choose what Meshwright's U-Net and loop have no switch for. Each is accepted with the library's own default.
_UNET_DEFAULTS = {
    **dict.fromkeys(("out_dim", "channels_out", "init_dim"), None),
    **dict.fromkeys(("use_linear_attn", "use_linear_cross_attn", "cross_embed_downsample"), False),
    **dict.fromkeys(("init_conv_to_final_conv_residual", "combine_upsample_fmaps"), False),
    **dict.fromkeys(("attend_at_middle", "layer_attns_add_text_cond", "attn_pool_text", "init_cross_embed"), True),
    **dict.fromkeys(("use_global_context_attn", "scale_skip_connection", "final_resnet_block"), True),
    **dict.fromkeys(("layer_attns_depth", "layer_mid_attns_depth"), 1),
    "pixel_shuffle_upsample": True,
    "num_image_tokens": 4,
    "num_time_tokens": 2,
    "learned_sinu_pos_emb_dim": 16,
    "cond_images_channels": 0,
    "ff_mult": 2,
    "init_conv_kernel_size": 7,
    "init_cross_embed_kernel_sizes": [3, 7, 15],
    "cross_embed_downsample_kernel_sizes": [2, 4],
    "attn_pool_num_latents": 32,
    "dropout": 0,
    "final_conv_kernel_size": 3,
    "resize_mode": "nearest",
}
_IMAGEN_DEFAULTS = {
    "video": False,
    "loss_type": "l2",
    "lowres_noise_schedule": "linear",
    "auto_normalize_img": True,
    "temporal_downsample_factor": 1,
    "resize_cond_video_frames": True,
    "resize_mode": "nearest",
}
_TRAINER_DEFAULTS = {"group_wd_params": True, "split_batches": True, "split_random_seed": 42}
_NULL = {"is_null": True}
_ELUCIDATED = {
    "sigma_min": "model.architecture.edm.sigma_min",
    "sigma_max": "model.architecture.edm.sigma_max",
    "sigma_data": "model.architecture.edm.sigma_data",
    "rho": "model.architecture.edm.rho",
    "P_mean": "model.architecture.edm.log_sigma_mean",
    "P_std": "model.architecture.edm.log_sigma_std",
    "S_tmin": "samples.churn_min",
    "S_tmax": "samples.churn_max",
    "S_noise": "samples.churn_noise",
}


def is_imagen_pytorch(values: Mapping[str, Any]) -> bool:
    return isinstance(values.get("imagen"), dict) and "model" not in values


def _word(value: Any) -> str:
    return str(value).strip().lower()


class _Part:
    """A section of the file, which remembers the keys that were taken from it."""

    def __init__(self, values: Any, prefix: str, stage: int) -> None:
        if not isinstance(values, dict):
            raise TypeError(f"{prefix[:-1]} should be a section of keys")
        self._left = dict(values)
        self._prefix = prefix
        self._stage = stage

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def require(self, key: str) -> Any:
        if self._left.get(key) is None:
            raise ValueError(f"it lacks {self._prefix}{key}")
        return self.take(key)

    def of_stage(self, key: str, default: Any = None) -> Any:
        """Of a key that has one value, or one for each U-Net."""
        value = self.take(key, default)
        value = value[: self._stage][-1] if isinstance(value, list) else value
        return default if value is None else value

    def drop(self, *keys: str) -> list[str]:
        """Gives the full names of those that were there."""
        return [self._prefix + key for key in keys if self.take(key) is not None]

    def refused(self, defaults: Mapping[str, Any]) -> list[str]:
        return [self._prefix + key for key, value in self._left.items() if value not in (None, defaults.get(key))]


def from_imagen_pytorch(values: Mapping[str, Any], overrides: Mapping[str, Any], place: str) -> dict[str, Any]:
    """By dotted keys. `overrides` choose the stage, and may name other data than the file does."""
    try:
        settings, refused, dropped = _translated(values, overrides)
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"{place} is imagen-pytorch's, but cannot be used: {error}.", "Correct it.") from error
    if refused:
        fetching = " Meshwright fetches no URL: download the images, and add data.path=FOLDER."
        raise InputError(
            f"{place} has keys of imagen-pytorch with no counterpart in Meshwright: {', '.join(refused)}.",
            "Take them out." + fetching * ("url_label" in refused),
        )
    if dropped:
        warn(f"{place}: Meshwright decides these itself, so they are not used: {', '.join(dropped)}.")
    return {key: value for key, value in settings.items() if value is not None or key.endswith("crop_size")}


def _translated(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The settings, the keys to refuse, and those that are left out with a note."""
    stage = int(overrides.get("stage", 1))
    top = _Part(dict(values), "", stage)
    imagen = _Part(top.take("imagen"), "imagen.", stage)
    trainer = _Part(top.take("trainer", {}), "trainer.", stage)
    dataset = _Part(top.take("dataset", {}), "dataset.", stage)
    unet = _Part(dict(enumerate(imagen.require("unets"), 1)).get(stage, _NULL), f"imagen.unets[{stage - 1}].", stage)
    if unet.take("is_null"):
        raise ValueError(f"it has no U-Net for stage {stage}")

    kind = _word(top.take("type", "original"))
    if kind not in ("original", "elucidated"):
        raise ValueError(f"its type is {kind!r}, not original or elucidated")
    settings = _network(imagen, unet, stage) | _training(top, trainer, dataset)
    settings |= _elucidated(imagen) if kind == "elucidated" else _original(imagen, stage)
    columns = {"data.columns.image": top.take("image_label"), "data.columns.caption": top.take("text_label")}
    settings["data.path"] = top.take("dataset_name")

    dropped = unet.drop("attn_heads", "text_embed_dim", "lowres_cond")
    dropped += imagen.drop("text_embed_dim", "per_sample_random_aug_noise_level", "only_train_unet_number")
    dropped += top.drop("checkpoint_path", "sample_at_every", "save_at_every", "validate_at_every")
    dropped += trainer.drop("checkpoint_path", "verbose", "only_train_unet_number")
    dropped += dataset.drop("num_workers", "pin_memory", "drop_last")
    if "data.path" in overrides and top.drop("url_label"):
        columns = {}  # They are those of the data set of URLs.
    refused = unet.refused(_UNET_DEFAULTS) + imagen.refused(_IMAGEN_DEFAULTS) + trainer.refused(_TRAINER_DEFAULTS)
    return settings | columns, refused + dataset.refused({"shuffle": True}) + top.refused({}), dropped


def _network(imagen: _Part, unet: _Part, stage: int) -> dict[str, Any]:
    width = int(unet.require("dim"))
    widths = [width * int(each) for each in unet.require("dim_mults")]
    sizes = imagen.require("image_sizes")

    def by_level(key: str, default: Any) -> list[Any]:
        value = unet.take(key, default)
        if isinstance(value, list) and len(value) != len(widths):
            raise ValueError(f"{key} should have a value for each of dim_mults")
        return value if isinstance(value, list) else [value] * len(widths)

    attention = zip(by_level("layer_attns", True), by_level("layer_cross_attns", True), strict=True)
    reads_text = imagen.take("condition_on_text", True) & unet.take("cond_on_text", True)
    encoder = imagen.take("text_encoder_name", "google/t5-v1_1-base")
    percentile = 100 * float(imagen.take("dynamic_thresholding_percentile", 0.95))
    architecture = {
        "image_size": sizes[stage - 1],
        "small_size": sizes[stage - 2] if stage > 1 else None,
        "crop_size": imagen.of_stage("random_crop_sizes"),
        "channels": unet.take("channels", imagen.take("channels")),
        "widths": widths,
        "blocks": by_level("num_resnet_blocks", 1),
        "attention": ["both" if to_self else "text" if to_text else "none" for to_self, to_text in attention],
        "head_width": unet.take("attn_dim_head", 32),
        "condition_width": unet.take("cond_dim", width),
        "efficient": unet.take("memory_efficient", False),
        "self_conditioning": unet.take("self_cond"),
    }
    return {
        "recipe": "diffusion",
        "model.name": "imagen",
        "model.encoder": encoder if reads_text else None,
        "model.conditioning": None if reads_text else "none",
        **{f"model.architecture.{key}": value for key, value in architecture.items()},
        "data.max_tokens": unet.take("max_text_len", 256),
        "text_dropout": imagen.take("cond_drop_prob", 0.5),
        "samples.noise_level": imagen.take("lowres_sample_noise_level"),
        "samples.threshold": percentile if imagen.of_stage("dynamic_thresholding", True) else 0,
    }


def _original(imagen: _Part, stage: int) -> dict[str, Any]:
    schedules = imagen.take("noise_schedules", "cosine")
    schedules = schedules if isinstance(schedules, list) else [schedules]
    usual = "cosine" if stage <= 2 else "linear"  # For the stages that the list does not reach.
    objective = _word(imagen.of_stage("pred_objectives", "noise"))
    gamma = imagen.of_stage("min_snr_gamma", 5)
    return {
        "model.architecture.schedule": schedules[stage - 1] if stage <= len(schedules) else usual,
        "model.architecture.prediction": "image" if objective == "x_start" else objective,
        "min_snr_gamma": gamma if imagen.of_stage("min_snr_loss_weight", True) else None,
        "samples.sampler": "ddpm",
        "samples.steps": imagen.of_stage("timesteps", 1000),
    }


def _elucidated(imagen: _Part) -> dict[str, Any]:
    return {
        "model.architecture.schedule": "edm",
        "samples.sampler": "edm",
        "samples.steps": imagen.of_stage("num_sample_steps", 32),
        "samples.churn": imagen.of_stage("S_churn", 80),
        **{ours: imagen.of_stage(theirs) for theirs, ours in _ELUCIDATED.items()},
    }


def _training(top: _Part, trainer: _Part, dataset: _Part) -> dict[str, Any]:
    decay_steps = trainer.of_stage("cosine_decay_max_steps")
    average_decay = trainer.take("ema_beta", 0.9999)
    held_out = trainer.take("split_valid_fraction", 0.025)
    precision = trainer.take("precision", "fp16" if trainer.take("fp16") else None)
    return {
        **({"steps": decay_steps} if decay_steps else {"epochs": 50}),
        "batch_size": dataset.take("batch_size"),
        "compute.micro_batch_size": top.take("max_batch_size"),
        "compute.dtype": "bfloat16" if precision in ("fp16", "bf16") else None,
        "optimizer.lr": trainer.of_stage("lr", 1e-4),
        "optimizer.epsilon": trainer.of_stage("eps"),
        "optimizer.beta1": trainer.take("beta1"),
        "optimizer.beta2": trainer.take("beta2", 0.99),
        "optimizer.clip_norm": trainer.take("max_grad_norm", 0),
        "optimizer.warmup_steps": trainer.of_stage("warmup_steps", 0),
        "optimizer.schedule": "cosine" if decay_steps else "constant",
        "optimizer.final_lr_ratio": 0.001 if decay_steps else None,
        "optimizer.average_decay": average_decay if trainer.take("use_ema", True) else None,
        "data.validation_fraction": held_out if trainer.take("split_valid_from_train") else 0,
        "checkpoint_every": trainer.take("checkpoint_every"),
        "keep_checkpoints": trainer.take("max_checkpoints_keep"),
        "samples.prompts": top.take("sample_texts"),
    }
