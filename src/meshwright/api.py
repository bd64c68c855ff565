"""What the commands do, as functions. `platform`, `cpu_devices` and `tokenizer` are the flags of the same names.

Beside a model, `config` is the `--config` of a checkpoint that does not describe itself: a JSON file, or a mapping.
The names in `__all__` are public. The functions after them serve the command line alone.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright import registry
from meshwright.config.load import finetune_config, load_config, preset_names, revised, train_config
from meshwright.config.run import RunConfig
from meshwright.config.trl_names import naming_our_settings
from meshwright.data.in_memory import as_paths, is_from_memory
from meshwright.engine.language_model import Generation, LanguageModel
from meshwright.errors import InputError, require_extra
from meshwright.evaluation.plan import Evaluation
from meshwright.io.buckets import locate
from meshwright.io.terminal import warn
from meshwright.io.user_functions import naming_functions
from meshwright.models.batched import InferenceRequest
from meshwright.models.imagen.drawing import Drawing
from meshwright.models.imagen.opened import DiffusionModel, sampling_settings
from meshwright.models.media.embeddings import Embeddings, Match
from meshwright.models.media.labelling import Prediction
from meshwright.models.media.opened import MediaModel
from meshwright.parallel import hosts
from meshwright.parallel.devices import find_hardware, use_cpu_only
from meshwright.parallel.mesh import parse_mesh
from meshwright.parallel.topology import find_target, this_machine
from meshwright.registry import LOADER
from meshwright.store.best import is_our_link
from meshwright.store.export_folder import ExportRequest
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.custom_loss import Loss, TokenScores
from meshwright.training.comparison import RunComparison, compare_runs
from meshwright.training.plan import RunPlan, plan_run
from meshwright.training.run import TrainResult
from meshwright.training.setup import Callback
from meshwright.training.start import prepare, start

if TYPE_CHECKING:
    from meshwright.models.media.jobs import Jobs
    from meshwright.serve.server import Server

Reward = str | Callable[..., Any]
Rewards = Reward | Sequence[Reward]

__all__ = [
    "DiffusionModel",
    "Drawing",
    "Embeddings",
    "Evaluation",
    "Generation",
    "LanguageModel",
    "Loss",
    "Match",
    "MediaModel",
    "Prediction",
    "RunComparison",
    "TokenScores",
    "TrainResult",
    "compare",
    "draw",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load",
    "predict",
    "train",
]


@naming_our_settings
def finetune(
    model: str | Path,
    data: Any,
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
    method: str | None = None,
    reward: Rewards | None = None,
    teacher: str | Path | None = None,
    loss: Loss | str | None = None,
    patience: int | None = None,
    validation: Any = None,
    callbacks: Callback | Sequence[Callback] = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> TrainResult:
    """Fine-tunes `model` (a hub id, a folder or a run) into the folder `out`, or resumes that run.

    `data` and `validation` are paths or, for a language model, a list of dicts, a DataFrame or a `datasets.Dataset`.
    A `reward` is a name or a function, or a list of them. Each of the `callbacks` is given every step's metrics, and
    ends the run by returning True.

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
        "method": method,
        "teacher": teacher,
        "patience": patience,
        "data.validation_path": None if validation is None else _paths(model, validation),
    }
    with naming_functions() as name_of:
        flags |= {"reward": name_of(reward), "loss": name_of(loss)}
        config = config_for(model, _paths(model, data), flags, settings or {})
        return run_config(config, out, overwrite, platform, cpu_devices, callbacks)


def train(
    config: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    tune_model_path: str | Path | None = None,
    fresh_opt: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    overwrite: bool = False,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> TrainResult:
    """Trains as `config` (a file, a preset's name or a mapping) says, with dotted `settings` on top.

    A config that names its own `bucket` needs no `out`, and takes `tune_model_path` and `fresh_opt`.
    """
    resolved = train_config(config, settings or {}, tune_model_path, fresh_opt)
    return run_config(resolved, out, overwrite, platform, cpu_devices, callbacks)


def load(
    model: str | Path,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    tokenizer: str | Path | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
    allow_special_tokens: bool = False,
    settings: Mapping[str, Any] | None = None,
    upscaler: str | Path | None = None,
    adapters: Mapping[str, str | Path] | None = None,
    speculate: str | Path | None = None,
) -> Any:
    """Opens a hub id, a folder or a run's latest checkpoint, and keeps it on the devices.

    It gives a `LanguageModel`, a `MediaModel` for images or clips, or a `DiffusionModel`. Only the last two take
    `settings`. With `allow_special_tokens`, the text of a special token in a chat's message becomes that token.
    A language model also takes LoRA `adapters` by name, and `speculate`, which is "ngram" or a draft model.
    """
    devices: Any = {"dtype": dtype, "mesh": mesh, "platform": platform, "cpu_devices": cpu_devices}
    language: Any = {"config": config, "tokenizer": tokenizer, "quantize": quantize}
    language |= {"allow_special_tokens": allow_special_tokens, "adapters": adapters, "speculate": speculate}
    if not registry.makes_images(model):
        _refuse(model, {"upscaler": upscaler})
    if not (registry.takes_media(model) or registry.makes_images(model)):
        _refuse(model, {"settings": settings})
        return load_language_model(model, **language, **devices)
    _refuse(model, language)
    request = InferenceRequest(LOADER, model, (), settings or {}, **devices)
    if registry.makes_images(model):
        return DiffusionModel(registry.cascade(request, upscaler, hold=True))
    jobs = registry.media_jobs(request, announce=False)
    _ = jobs.encoder.network
    return MediaModel(jobs)


def evaluate(
    model: str | Path,
    data: Any = (),
    *,
    window: int | None = None,
    stride: int | None = None,
    settings: Mapping[str, Any] | None = None,
    tasks: str | Path | Sequence[str | Path] = (),
    include_path: str | Path | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    reward: Rewards | None = None,
    max_tokens: int | None = None,
    classifier: str | Path | None = None,
    features: str | Path | None = None,
    prompt_scorer: str | Path | None = None,
    upscaler: str | Path | None = None,
    template: str | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    tokenizer: str | Path | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> Evaluation:
    """Measures perplexity on `data`, scores on lm-evaluation-harness's `tasks`, or both.

    With a `reward`, it scores replies of up to `max_tokens` to the data's prompts, in place of the perplexity.
    `settings` names the data's fields, as in `{"data.columns.text": "body"}`. Of a classifier, this measures
    accuracy. Of a model that reads text it measures retrieval, or on labelled data its accuracy with each label put
    into the `template`. Of a diffusion model it measures the loss. On `limit` samples it can add FID and KID in the
    `features` of an image model (or `classifier`, which means the same), and the score of a `prompt_scorer`.
    """
    options = {
        "window": window,
        "stride": stride,
        "tasks": _listed(tasks) or None,
        "include_path": include_path,
        "num_fewshot": num_fewshot,
        "limit": limit,
        "chat": chat or None,
        "max_tokens": max_tokens,
        "classifier": classifier,
        "features": features,
        "prompt_scorer": prompt_scorer,
        "upscaler": upscaler,
        "template": template,
        "config": config,
        "tokenizer": tokenizer,
        "quantize": quantize,
    }
    paths = _paths(model, data)
    request = InferenceRequest(LOADER, model, paths, settings or {}, dtype, mesh, platform, cpu_devices, join=True)
    with naming_functions() as name_of:
        return registry.evaluate(request, options | {"reward": name_of(reward) or None})


def predict(
    model: str | Path,
    data: Any,
    *,
    top: int = 3,
    labels: str | Sequence[str] | None = None,
    template: str | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> list[Prediction]:
    """Labels every image or clip in `data`: with a classifier, or with any `labels` if the model reads text."""
    return (
        media_jobs(model, settings, dtype, mesh, platform, cpu_devices).predict(data, top, labels, template).predictions
    )


def embed(
    model: str | Path,
    data: Any = (),
    *,
    sentences: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> Embeddings:
    """Embeds the images or clips in `data`, and `sentences`. A long recording is cut into clips."""
    return media_jobs(model, settings, dtype, mesh, platform, cpu_devices).embed(data, sentences).embeddings


def draw(
    model: str | Path,
    prompts: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    n: int = 1,
    seed: int | None = None,
    guidance: float | str | Sequence[float] | None = None,
    steps: int | str | Sequence[int] | None = None,
    sampler: str | None = None,
    negative: str | None = None,
    init_image: Any = None,
    mask: Any = None,
    strength: float | None = None,
    upscaler: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    mesh: str | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> list[Drawing]:
    """Samples `n` images of each prompt with a diffusion model's stages, and saves them in `out` if given.

    `guidance` and `steps` are one value, or one for each stage. By default each stage samples as its run did.
    `init_image` and `mask` are paths, PIL images or arrays. The mask's white or transparent part is painted anew.
    """
    given = sampling_settings(guidance=guidance, steps=steps, sampler=sampler, negative=negative) | dict(settings or {})
    cascade = registry.cascade(InferenceRequest(LOADER, model, (), given, dtype, mesh, platform, cpu_devices), upscaler)
    return DiffusionModel(cascade).draw(
        prompts, out=out, n=n, seed=seed, init_image=init_image, mask=mask, strength=strength
    )


def export(
    model: str | Path,
    folder: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    shards: int | None = None,
    slim: bool = False,
    config: str | Path | Mapping[str, Any] | None = None,
    tokenizer: str | Path | None = None,
    overwrite: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Writes `model` in a `format` of `meshwright export`: by default its own library's; `peft` is its adapters alone.

    `dtype` is float32 by default, or with `slim` bfloat16. For `gguf` it is float16, and may be q8_0 or q4_0. Every
    format but `peft` merges any adapters in. `push` names a model on the hub; a new one is private unless `public`.
    """
    if is_our_link(locate(folder)):  # The export takes that name, and must not go into the checkpoint behind it.
        locate(folder).unlink()
    path = locate(folder).resolve()
    format, dtype = registry.export_format(format, dtype, shards, slim)
    if public and not push:
        raise InputError("--public is for a model that is pushed.", "Add --push OWNER/NAME.")
    hub = None
    if push:
        from meshwright.store.push import Destination

        hub = Destination(push, public, path)
    repository = hub.repository if hub else None
    request = ExportRequest(path, format, dtype, shards, slim, tokenizer, overwrite, repository=repository)
    registry.export(model, config, request)
    if hub:
        hub.push()
    return path


def compare(runs: Sequence[str | Path], *, out: str | Path | None = None) -> RunComparison:
    """Runs side by side: their results, and the settings in which they differ. `out` is an HTML file to write."""
    return compare_runs(_listed(runs), out)


def config_for(
    model: str | Path, data: Sequence[str], flags: Mapping[str, Any], settings: Mapping[str, Any]
) -> RunConfig:
    """The config that fine-tunes `model`, whatever its family."""
    return finetune_config(model, data, flags, settings, registry.recipe_for(model, data, settings))


def load_language_model(model: str | Path, **options: Any) -> LanguageModel:
    """Refuses any other kind."""
    return LanguageModel(registry.deploy(model, **options))


def media_jobs(model: str | Path, settings: Mapping[str, Any] | None, *devices: Any) -> "Jobs":
    """`devices` are the dtype, the mesh, the platform and the number of CPU devices."""
    return registry.media_jobs(InferenceRequest(LOADER, model, (), settings or {}, *devices))


def run_config(
    config: RunConfig,
    out: str | Path | None,
    overwrite: bool,
    platform: str | None,
    cpu_devices: int | None,
    callbacks: Callback | Sequence[Callback] = (),
) -> TrainResult:
    callbacks = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    if not all(map(callable, callbacks)):
        raise InputError("A callback is not a function.", "Give functions that take one dict, of a step's metrics.")
    registry.task_for(config)  # An unknown method is refused before the devices are sought.
    hardware = find_hardware(platform, cpu_devices, join=True)
    with hosts.together():
        config = registry.with_method(config)
        task = registry.task_for(config)
        config = task.with_implied_settings(config, LOADER)
    usual = revised(config, {"method": None})
    if task is registry.task_for(usual):  # Naming the usual method makes no other run.
        config = usual
    return start(task, config, LOADER, out, overwrite, hardware, callbacks)


def preview_batch(config: RunConfig, step: int, out: str | None) -> dict[str, Any]:
    """The batch of a step. If `out` holds a run, as that run would see it."""
    config = registry.with_method(config)
    task = registry.task_for(config)
    config = task.with_implied_settings(config, LOADER)
    return prepare(task, config, LOADER, task.find_run(config, out) if out else None, scan=False).preview(step)


def plan(
    source: str,
    settings: Mapping[str, Any],
    on: str | None,
    ask_compiler: bool,
    platform: str | None = None,
    cpu_devices: int | None = None,
) -> RunPlan:
    """`source` is a config file, a preset, a run, or a model to fine-tune. Without `on`, it is for this machine."""
    settings = {"data.path": "unread", **settings}
    run = RunFolder(source)
    is_config = run.path.is_file() or run.path.suffix.lower() in (".toml", ".json", ".yaml", ".yml")
    config: RunConfig
    is_this_run = run.exists() and _has_method_of(run.read()[0], settings)
    if is_this_run:
        config = load_config(run.config_file, settings)
    elif is_config or source.lower() in preset_names():
        config = load_config(source, settings)
    else:
        config = config_for(source, [], {}, settings)
    if on:
        use_cpu_only()
    target = find_target(on) if on else this_machine(find_hardware(platform, cpu_devices))
    if on and is_this_run and "mesh" not in settings and config.mesh:
        try:
            parse_mesh(config.mesh, len(target.described().devices))
        except InputError:
            warn(f"The run's mesh, {config.mesh}, is not for {target.name}, so another is chosen.")
            config = revised(config, {"mesh": None})
    config = registry.with_method(config, reads_data=False)
    task = registry.task_for(config)
    return plan_run(task, task.with_implied_settings(config, LOADER), LOADER, target, ask_compiler)


def _has_method_of(stored: RunConfig, settings: Mapping[str, Any]) -> bool:
    """With another method, a plan is for a new run that starts from the stored one."""
    method = settings.get("method", "distill" if "distill.teacher" in settings else stored.method)
    return registry.task_for(stored.model_copy(update={"method": method and method.lower()})) is registry.task_for(
        stored
    )


def open_server(
    model: str,
    server_options: Mapping[str, Any],
    language: Mapping[str, Any],
    devices: Mapping[str, Any],
    upscaler: str | None = None,
) -> "Server":
    """A server that has claimed its port and compiled its programs, and does not yet listen."""
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from meshwright.serve.server import ServerSettings

    settings = ServerSettings(**server_options)
    makes_images = registry.makes_images(model)
    _refuse(model, {"upscaler": upscaler and not makes_images})
    if not (makes_images or registry.takes_media(model)):
        from meshwright.serve.language import LanguageServer

        return LanguageServer(registry.deploy(model, **language, **devices), settings, registry.server_routes())
    _refuse(model, {**language, "cache_tokens": settings.cache_tokens})
    require_extra("serve", "python_multipart")
    request = InferenceRequest(LOADER, model, (), {}, **devices)
    if makes_images:
        require_extra(*registry.family_of(model).extra)
        from meshwright.serve.images.server import ImageServer

        return ImageServer(lambda: registry.cascade(request, upscaler, hold=True), settings)
    jobs = registry.media_jobs(request)
    from meshwright.serve.media.server import MediaServer

    return MediaServer(jobs, settings)


def _refuse(model: str | Path, options: Mapping[str, Any]) -> None:
    """These are for another kind of model."""
    if given := next((name for name, value in options.items() if value), None):
        raise InputError(f"{model} is {registry.family_of(model).what}, and takes no {given}.", "Leave it out.")


def _paths(model: str | Path, data: Any) -> list[str]:
    paths = as_paths(data)
    if any(map(is_from_memory, paths)) and (registry.takes_media(model) or registry.makes_images(model)):
        raise InputError(f"{model} is {registry.family_of(model).what}, whose data is files.", "Give their paths.")
    return paths


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(each) for each in ([given] if isinstance(given, str | Path) else given)]
