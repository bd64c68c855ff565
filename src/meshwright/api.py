"""What the commands do, as functions. `platform`, `cpu_devices` and `tokenizer` are the flags of the same names.

Beside a model, `config` is a mesh-transformer-jax config: its JSON file, or a mapping.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.config import finetune_config, read_mtj_config, train_config
from meshwright.engine.deployment import Deployment
from meshwright.engine.language_model import Generation, LanguageModel
from meshwright.errors import InputError
from meshwright.evaluation.plan import Evaluation, Plan, named_in_config
from meshwright.io.buckets import locate
from meshwright.models.decoder.export import ExportOptions, export_model
from meshwright.models.imagen.drawing import Drawing
from meshwright.models.loader import recipe_of
from meshwright.models.vatt.embeddings import Embeddings
from meshwright.parallel.devices import find_hardware
from meshwright.registry import RECIPES, part_of
from meshwright.store.sources import MtjSettings, open_model
from meshwright.training.run import TrainResult
from meshwright.training.start import start

__all__ = [
    "Drawing",
    "Embeddings",
    "Evaluation",
    "Generation",
    "LanguageModel",
    "Prediction",
    "TrainResult",
    "draw",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load",
    "predict",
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
    config = finetune_config(model, _listed(data), flags, settings or {}, recipe_of(model))
    return start(config, out, overwrite, find_hardware(platform, cpu_devices, join=True))


def train(
    config: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    tune_model_path: str | Path | None = None,
    fresh_opt: bool = False,
    overwrite: bool = False,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> TrainResult:
    """Trains as `config` (a file, a preset's name or a mapping) says, with dotted `settings` on top.

    A mesh-transformer-jax config needs no `out`, and takes `tune_model_path` and `fresh_opt`.
    """
    resolved = train_config(config, settings or {}, tune_model_path, fresh_opt)
    return start(resolved, out, overwrite, find_hardware(platform, cpu_devices, join=True))


def load(
    model: str | Path,
    *,
    config: MtjSettings | None = None,
    tokenizer: str | Path | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
    allow_special_tokens: bool = False,
) -> LanguageModel:
    """Opens a hub id, a Hugging Face folder or a run's latest checkpoint, to generate and score text.

    With `allow_special_tokens`, the text of a special token in a chat's message becomes that token.
    """
    return LanguageModel(
        Deployment(
            model,
            config=config,
            tokenizer=tokenizer,
            dtype=dtype,
            quantize=quantize,
            mesh=mesh,
            platform=platform,
            cpu_devices=cpu_devices,
            allow_special_tokens=allow_special_tokens,
        )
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
    classifier: str | Path | None = None,
    config: MtjSettings | None = None,
    tokenizer: str | Path | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> Evaluation:
    """Measures perplexity on `data`, scores on lm-evaluation-harness's `tasks`, or both.

    `settings` names the data's fields, as in `{"data.columns.text": "body"}`. Of a classifier, this measures
    accuracy, and of a pretrained VATT, retrieval. Of a diffusion run it measures the loss, and with a `classifier`
    the Fréchet distance of `limit` pictures.
    """
    recipe = recipe_of(model)
    if classifier is not None and recipe != "diffusion":
        raise InputError(f"--classifier is for diffusion runs, and {model} is not one.", "Leave it out.")
    if recipe != "language":
        for_text = (
            window,
            stride,
            tasks or None,
            include_path,
            num_fewshot,
            None if classifier else limit,
            chat or None,
            config,
            tokenizer,
            quantize,
        )
        if any(each is not None for each in for_text):
            problem = f"{model} is {RECIPES[recipe].what}, and an option is for language models."
            raise InputError(problem, "It takes --set and --dtype.")
        hardware = find_hardware(platform, cpu_devices, join=True)
        trained = _trained(recipe, model, data, settings, dtype, mesh, hardware)
        return Evaluation(**(trained.evaluate(classifier, limit) if classifier else trained.evaluate()))
    if config is not None and not (data or tasks):
        data, tasks = named_in_config(read_mtj_config(config), config)
    plan = Plan(_listed(data), window, stride, settings or {}, _listed(tasks), include_path, num_fewshot, limit, chat)
    return plan.run(
        Deployment(
            model,
            config=config,
            tokenizer=tokenizer,
            dtype=dtype,
            quantize=quantize,
            mesh=mesh,
            platform=platform,
            cpu_devices=cpu_devices,
            join=True,
        )
    )


@dataclass(frozen=True)
class Prediction:
    """`top` has the likeliest classes' probabilities, best first. An unreadable file has only its `error`."""

    file: str
    label: str | None
    probability: float | None
    top: dict[str, float]
    error: str | None


def predict(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    top: int = 3,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> list[Prediction]:
    """Labels every picture or clip in `data` with a classifier: a run, or one of timm's CoAtNets."""
    if top < 1:
        raise InputError(f"--top is {top}.", "Ask for one or more.")
    recipe = "contrastive" if recipe_of(model) == "contrastive" else "classify"
    classifier = _trained(recipe, model, data, settings, dtype, mesh, find_hardware(platform, cpu_devices))
    return [Prediction(**each) for each in classifier.predict(top)]


def embed(
    model: str | Path,
    data: str | Path | Sequence[str | Path] = (),
    *,
    sentences: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> Embeddings:
    """Embeds the clips in `data`, and `sentences`, with a pretrained VATT. A long file is cut into clips."""
    encoder = _trained("contrastive", model, data, settings, dtype, mesh, find_hardware(platform, cpu_devices))
    return Embeddings(**encoder.embed(_listed(sentences)))


def draw(
    model: str | Path,
    prompts: str | Sequence[str],
    *,
    out: str | Path | None = None,
    n: int = 1,
    seed: int | None = None,
    guidance: float | str | Sequence[float] | None = None,
    steps: int | str | Sequence[int] | None = None,
    sampler: str | None = None,
    negative: str | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> list[Drawing]:
    """Draws `n` pictures of each prompt with the trained stages of a diffusion run, and saves them in `out` if given.

    `guidance` and `steps` are one value, or one for each stage. By default each stage samples as its run did.
    """
    flags = {"guidance": guidance, "steps": steps, "sampler": sampler, "negative": negative}
    given = {f"samples.{key}": value for key, value in flags.items() if value is not None} | dict(settings or {})
    cascade = _trained("diffusion", model, (), given, dtype, mesh, find_hardware(platform, cpu_devices))
    return cascade.draw(_listed(prompts), n, seed, None if out is None else Path(out).expanduser())


def _trained(recipe: str, model: str | Path, data: Any, settings: Mapping[str, Any] | None, *compute: Any) -> Any:
    return part_of(recipe, "use").Trained(model, _listed(data), settings or {}, *compute)


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(each) for each in ([given] if isinstance(given, str | Path) else given)]


def export(
    model: str | Path,
    folder: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    shards: int | None = None,
    slim: bool = False,
    config: MtjSettings | None = None,
    tokenizer: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes `model` for transformers (`hf`) or mesh-transformer-jax (`mtj`), or its adapters for PEFT (`peft`).

    `dtype` is float32 by default, or with `slim` bfloat16. `hf` and `mtj` merge any adapters in.
    """
    path, options = locate(folder).resolve(), ExportOptions.checked(format, dtype, shards, slim)
    export_model(open_model(model, config), path, options, tokenizer, overwrite)
    return path
