"""Turns a mesh-transformer-jax config into a run's settings."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.compat.mtj.config import MtjConfig, MtjSettings, refuse_v2
from meshwright.errors import InputError
from meshwright.io.buckets import is_url
from meshwright.io.terminal import warn

# The notebook's dictionary also holds these two Python objects.
_NOT_SETTINGS = ("sampler", "optimizer")
_FOR_TRAINING = (
    *("per_replica_batch", "warmup_steps", "anneal_steps", "lr", "end_lr", "weight_decay", "total_steps"),
    "train_set",
)


def known_keys(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """The original ignores keys that it does not know, so here they are only reported, unless they look misspelt."""
    fields = MtjConfig.model_fields
    known = {key: value for key, value in values.items() if key in fields}
    width = values.get("d_model")
    heads = values.get("n_heads")
    other_heads = "d_head" in values and isinstance(width, int) and isinstance(heads, int) and heads > 0
    if str(values.get("version", 1)) != "1" or (other_heads and values["d_head"] != width // heads):  # type: ignore[operator]
        raise refuse_v2(f"{place} has a version or a d_head that belongs to")
    for key in values:
        if key in (*fields, *_NOT_SETTINGS, "version", "d_head"):
            continue
        absent = [name for name in fields if name not in values]
        if nearest := difflib.get_close_matches(str(key).strip().lower(), absent, n=1, cutoff=0.85):
            raise InputError(
                f"{place} has an unknown key {key!r}.",
                f"Did you mean {nearest[0]!r}? If the model was trained with this config, delete the key, "
                "as the original ignored it.",
            )
        warn(f"{place}: the key {key!r} is ignored, as the original ignores it.")
    # The original asks only whether this key is there.
    return known | {"early_cast": True if values.get("early_cast") is not None else None}


def split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for the original's keys, and those for Meshwright's."""
    theirs = {key: value for key, value in overrides.items() if key in MtjConfig.model_fields}
    return theirs, {key: value for key, value in overrides.items() if key not in theirs}


def find_index(name: str, config_folder: Path) -> str:
    """The original looks under `data/` in the working directory, and keeps its configs beside that folder."""
    if is_url(name):
        return name
    places = (Path("data"), Path(), config_folder / "data", config_folder, config_folder.parent / "data")
    paths = [place / Path(name).expanduser() for place in places]
    return str(next((path for path in paths if path.is_file()), paths[0]))


def to_settings(mtj: MtjConfig, place: str, config_folder: Path) -> dict[str, Any]:
    if missing := [key for key in _FOR_TRAINING if getattr(mtj, key) is None]:
        raise InputError(f"{place} lacks {', '.join(missing)}.", f"Add to the file, or pass as {missing[0]}=VALUE.")
    if (mtj.tpu_size or 0) % mtj.cores_per_replica:
        raise InputError(
            f"{place} has a tpu_size of {mtj.tpu_size}, not a multiple of cores_per_replica, {mtj.cores_per_replica}.",
            "Leave both as the original ran them. They set the batch, whatever devices this machine has.",
        )
    return {
        "mtj": mtj.model_dump(),
        "model": {"architecture": mtj.described},
        "data": {
            "path": [find_index(str(mtj.train_set), config_folder)],
            "validation_path": [find_index(name, config_folder) for name in mtj.val_set.values()],
            "validation_fraction": 0,
            "seq_len": mtj.seq,
        },
        "steps": mtj.total_steps,
        "batch_size": mtj.micro_batch_size * mtj.gradient_accumulation_steps,
        "z_loss": 1e-4,
        "optimizer": {"lr": mtj.lr or None, "warmup_steps": mtj.warmup_steps, "weight_decay": mtj.weight_decay},
        "checkpoint_every": mtj.ckpt_every,
        "keep_checkpoints": 3,
        "keep_every": mtj.keep_every,
        "validate_every": mtj.val_every,
        "wandb_project": mtj.wandb_project,
        "wandb_name": mtj.name,
    }


def named_in_config(config: MtjConfig, source: MtjSettings) -> tuple[list[str], list[str]]:
    """The data and the tasks that a config implies for `eval`: its tasks, or else its validation sets."""
    folder = Path(source).parent if isinstance(source, str | Path) else Path()
    # What the harness then called lambada is now one of two tasks under that name.
    tasks = ["lambada_openai" if name == "lambada" else name for name in config.eval_harness_tasks]
    return [] if tasks else [find_index(name, folder) for name in config.val_set.values()], tasks
