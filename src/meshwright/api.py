"""What the commands do, as functions. `platform` and `cpu_devices` are the flags of the same names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.config import finetune_config, load_config
from meshwright.evaluation.plan import Evaluation, Plan
from meshwright.recipes.language.deployment import Deployment
from meshwright.recipes.language.export import export_model
from meshwright.recipes.language.model import Generation, LanguageModel
from meshwright.recipes.language.sources import open_model
from meshwright.recipes.start import start
from meshwright.runtime.devices import find_hardware
from meshwright.training.session import TrainResult

__all__ = [
    "Evaluation",
    "Generation",
    "LanguageModel",
    "TrainResult",
    "evaluate",
    "export",
    "finetune",
    "load",
    "train",
]


def finetune(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    lr: float | None = None,
    lora: int | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> TrainResult:
    """Fine-tunes `model` (a hub id, a folder or a run) into the folder `out`, or resumes that run.

    `lora` is a rank. `settings` takes any key of the config, such as `{"optimizer.weight_decay": 0.1}`.
    """
    flags = {
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch_size,
        "seq_len": seq_len,
        "lr": lr,
        "lora": lora,
        "quantize": quantize,
        "mesh": mesh,
        "seed": seed,
        "checkpoint_every": checkpoint_every,
    }
    config = finetune_config(model, _listed(data), flags, settings or {})
    return start(config, out, overwrite, find_hardware(platform, cpu_devices))


def train(
    config: str | Path | Mapping[str, Any],
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> TrainResult:
    """Trains as `config` (a file, a preset's name or a mapping) says, with dotted `settings` on top."""
    return start(load_config(config, settings or {}), out, overwrite, find_hardware(platform, cpu_devices))


def load(
    model: str | Path,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> LanguageModel:
    """Opens a hub id, a Hugging Face folder or a run's latest checkpoint, to generate and score text."""
    return LanguageModel(
        Deployment(model, dtype=dtype, quantize=quantize, mesh=mesh, platform=platform, cpu_devices=cpu_devices)
    )


def evaluate(
    model: str | Path,
    data: str | Path | Sequence[str | Path] = (),
    *,
    window: int | None = None,
    stride: int | None = None,
    settings: Mapping[str, Any] | None = None,
    tasks: str | Path | Sequence[str | Path] = (),
    include_path: str | Path | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> Evaluation:
    """Measures perplexity on `data`, scores on lm-evaluation-harness's `tasks`, or both.

    `settings` names the data's fields, as in `{"data.columns.text": "body"}`.
    """
    plan = Plan(_listed(data), window, stride, settings or {}, _listed(tasks), include_path, num_fewshot, limit, chat)
    return plan.run(
        Deployment(model, dtype=dtype, quantize=quantize, mesh=mesh, platform=platform, cpu_devices=cpu_devices)
    )


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(each) for each in ([given] if isinstance(given, str | Path) else given)]


def export(
    model: str | Path,
    folder: str | Path,
    *,
    format: str = "hf",
    dtype: str = "float32",
    overwrite: bool = False,
) -> Path:
    """Writes `model` for transformers (`hf`, with adapters merged) or its adapters for PEFT (`peft`)."""
    path = Path(folder).expanduser().resolve()
    export_model(open_model(model), path, format.lower(), dtype.lower(), overwrite)
    return path
