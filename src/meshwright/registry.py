"""The model families, the tasks, and what each command does with each family.
The code that reads images and video needs an extra, so it is imported where it is first wanted.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.compat.mtj.config import MtjSettings
from meshwright.compat.mtj.export import export_mtj
from meshwright.compat.mtj.model import MtjModel
from meshwright.compat.mtj.settings import named_in_config
from meshwright.compat.mtj.task import MtjTask
from meshwright.config.language import LanguageConfig
from meshwright.config.load import read_mtj_config
from meshwright.config.run import RunConfig
from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError, require_extra, suggest
from meshwright.evaluation.plan import Evaluation, LanguageEvaluation
from meshwright.models.batched import InferenceRequest
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.decoder.export import ExportRequest, export_hf, export_peft
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.family import ModelFamily
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.loader import ModelLoader
from meshwright.models.vatt.family import VattModel
from meshwright.parallel import hosts
from meshwright.parallel.devices import find_hardware
from meshwright.store.location import Location
from meshwright.tasks.classify.task import Classification
from meshwright.tasks.contrastive.task import Contrast
from meshwright.tasks.denoise.task import Denoising
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.task import Task

if TYPE_CHECKING:
    from meshwright.models.coatnet.inference import ImageClassifier
    from meshwright.models.imagen.inference import Cascade
    from meshwright.models.vatt.inference import ClipEncoder
    from meshwright.serve.routes import AddRoutes

# The first family that recognises a model opens it.
FAMILIES: list[type[ModelFamily]] = [ImagenModel, VattModel, CoAtNetModel, MtjModel, DecoderModel]
LOADER = ModelLoader(FAMILIES)

# By the config's `method`. The first that fits a family is its usual one.
TASKS: dict[str, type[Task]] = {
    "sft": NextToken,
    "classify": Classification,
    "contrastive": Contrast,  # For clips with labels it hands over to ClipClassification.
    "denoise": Denoising,
}

# By `export --format`.
EXPORTERS: dict[str, Callable[[DecoderModel, ExportRequest], None]] = {
    "hf": export_hf,
    "mtj": export_mtj,
    "peft": export_peft,
}

# The options of `eval` that a family takes, beside the data, `--set`, `--dtype` and the devices.
_LANGUAGE_OPTIONS = ("window", "stride", "tasks", "include_path", "num_fewshot", "limit", "chat")
_EVALUATION_OPTIONS: Mapping[type[ModelFamily], tuple[str, ...]] = {
    DecoderModel: (*_LANGUAGE_OPTIONS, "config", "tokenizer", "quantize"),
    ImagenModel: ("classifier", "limit"),
}
_DTYPES = ("float32", "bfloat16", "float16")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def family_of(model: str | Path) -> type[ModelFamily]:
    """A name that nobody recognises is taken for a language model's, which will say what is wrong with it."""
    family = LOADER.family_of(Location(model)) or DecoderModel
    return DecoderModel if issubclass(family, DecoderModel) else family


def family_named(recipe: str) -> type[ModelFamily]:
    return next(family for family in FAMILIES if family.recipe == recipe)


def task_for(config: RunConfig) -> type[Task]:
    fitting = {name: task for name, task in TASKS.items() if task.family.recipe == config.recipe}
    if config.method not in (None, *fitting):
        what = family_named(config.recipe).what
        fix = f"{suggest(str(config.method), fitting)} If a script of yours adds this one, run the command through it."
        raise InputError(f"There is no method {config.method!r} for {what}.", fix)
    task = fitting[config.method] if config.method else next(iter(fitting.values()))
    if isinstance(config, LanguageConfig) and config.mtj:
        if task is not NextToken:
            raise InputError("A mesh-transformer-jax config trains as the original does.", "Leave method out.")
        return MtjTask
    return task


def makes_images(model: str | Path) -> bool:
    return family_of(model) is ImagenModel


def gives_embeddings(model: str | Path) -> bool:
    return family_of(model) is VattModel and Location(model).description.get("task") == "pretrain"


def deploy(
    model: str | Path,
    *,
    config: MtjSettings | None = None,
    tokenizer: str | Path | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
    join: bool = False,
    **placement: Any,
) -> Deployment:
    """A language model on its devices. With `join`, this process may be one of several hosts."""
    hardware = find_hardware(platform, cpu_devices, join)
    with hosts.together() if join else contextlib.nullcontext():
        decoder = LOADER.open(DecoderModel, model, config)
        decoder.tokenizer = decoder.open_tokenizer(tokenizer)
    return Deployment(decoder, hardware, **placement)


def server_routes() -> list["AddRoutes"]:
    """Those that a server has beside OpenAI's."""
    from meshwright.compat.mtj.routes import add_mtj_routes

    return [add_mtj_routes]


def image_classifier(request: InferenceRequest) -> "ImageClassifier":
    require_extra(*CoAtNetModel.extra)
    from meshwright.models.coatnet.inference import ImageClassifier

    return ImageClassifier(request)


def clip_encoder(request: InferenceRequest) -> "ClipEncoder":
    require_extra(*VattModel.extra)
    from meshwright.models.vatt.inference import ClipEncoder

    return ClipEncoder(request)


def cascade(request: InferenceRequest) -> "Cascade":
    require_extra(*ImagenModel.extra)
    from meshwright.models.imagen.inference import Cascade

    return Cascade(request)


def classifier(request: InferenceRequest) -> "ImageClassifier | ClipEncoder":
    return clip_encoder(request) if family_of(request.model) is VattModel else image_classifier(request)


def evaluate(request: InferenceRequest, options: Mapping[str, Any]) -> Evaluation:
    """Of the `options`, those that were not given are None."""
    family = family_of(request.model)
    for name, value in options.items():
        if value is not None and name not in _EVALUATION_OPTIONS.get(family, ()):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{request.model} is {family.what}, and takes no {flag}.", "Leave it out.")
    if family is DecoderModel:
        return _evaluate_language_model(request, options)
    if family is ImagenModel:
        return _evaluate_cascade(request, options["classifier"], options["limit"])
    return Evaluation(**classifier(request).evaluate())


def _evaluate_language_model(request: InferenceRequest, options: Mapping[str, Any]) -> Evaluation:
    data = request.paths
    chosen = {name: options[name] for name in _LANGUAGE_OPTIONS}
    chosen.update(tasks=options["tasks"] or [], chat=bool(options["chat"]))
    config = options["config"]
    if config is not None and not (data or chosen["tasks"]):
        data, chosen["tasks"] = named_in_config(read_mtj_config(config), config)
    evaluation = LanguageEvaluation(data=data, settings=request.settings, **chosen)
    deployment = deploy(
        request.model,
        config=config,
        tokenizer=options["tokenizer"],
        dtype=request.dtype,
        quantize=options["quantize"],
        mesh=request.mesh,
        platform=request.platform,
        cpu_devices=request.cpu_devices,
        join=True,
    )
    return evaluation.run(deployment)


def _evaluate_cascade(request: InferenceRequest, classifier: str | Path | None, limit: int | None) -> Evaluation:
    if limit is not None and classifier is None:
        raise InputError("--limit counts the samples for a Fréchet distance.", "Add --classifier, or leave it out.")
    stages = cascade(request)
    if classifier is None:
        return Evaluation(**stages.evaluate())
    from meshwright.models.coatnet.scoring import features_of

    with hosts.together():
        judge = LOADER.open(CoAtNetModel, classifier)
    return Evaluation(**stages.evaluate(functools.partial(features_of, judge), limit))


def export_format(name: str, dtype: str | None, shards: int | None, slim: bool) -> tuple[str, str]:
    """The format and the type of an export, checked and in their usual spelling."""
    name = name.lower()
    dtype = (dtype or ("bfloat16" if slim else "float32")).lower()
    dtype = _SHORT_DTYPES.get(dtype, dtype)
    if name not in EXPORTERS:
        raise InputError(f"There is no export format {name!r}.", suggest(name, EXPORTERS))
    if dtype not in _DTYPES:
        raise InputError(f"There is no export dtype {dtype!r}.", suggest(dtype, _DTYPES))
    if name != "mtj" and (slim or shards is not None):
        raise InputError("--shards and --slim are for mesh-transformer-jax's format.", "Add --format mtj.")
    return name, dtype
