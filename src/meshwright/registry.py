"""The model families, the tasks, and what each command does with each family.
The code that reads images and video needs an extra, so it is imported where it is first wanted.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from meshwright.compat.mtj.config import MtjSettings
from meshwright.compat.mtj.export import export_mtj
from meshwright.compat.mtj.model import MtjModel
from meshwright.compat.mtj.settings import named_in_config
from meshwright.compat.mtj.task import MtjTask
from meshwright.config.language import LanguageConfig
from meshwright.config.load import Settings, finetune_config, read_mtj_config, revised
from meshwright.config.pairs import PairsConfig
from meshwright.config.run import RunConfig
from meshwright.data.text.preferences import holds_only_pairs
from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError, at_place, require_extra, suggest
from meshwright.evaluation.plan import Evaluation, LanguageEvaluation
from meshwright.io.terminal import warn
from meshwright.models.batched import InferenceRequest
from meshwright.models.coatnet.export import export_timm
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.decoder.adapters import MAX_ADAPTERS, open_adapter
from meshwright.models.decoder.export import export_hf, export_peft
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.gguf.export import export_gguf
from meshwright.models.family import ModelFamily
from meshwright.models.imagen.export import export_adapters, export_diffusers, export_safetensors, export_usual
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.loader import ModelLoader
from meshwright.models.media.export import export_onnx
from meshwright.models.media.family import ImageFamily, MediaFamily
from meshwright.models.vatt.family import VattModel
from meshwright.models.vit.export import export_transformers
from meshwright.models.vit.family import DualEncoderModel, VitFamily, VitModel
from meshwright.parallel import hosts
from meshwright.parallel.devices import find_hardware
from meshwright.store.export_folder import ExportRequest
from meshwright.store.location import Location
from meshwright.store.model_card import model_card
from meshwright.tasks.classify.task import Classification
from meshwright.tasks.contrastive.task import Contrast
from meshwright.tasks.denoise.task import Denoising
from meshwright.tasks.distill.task import Distillation
from meshwright.tasks.next_token.task import NextToken
from meshwright.tasks.pairs.task import PairMatching
from meshwright.tasks.preference.task import Preference
from meshwright.tasks.reinforce.task import Reinforcement
from meshwright.training.task import Task

if TYPE_CHECKING:
    from meshwright.models.imagen.inference import Cascade
    from meshwright.models.media.jobs import Jobs
    from meshwright.serve.routes import AddRoutes

# The first family that recognises a model opens it.
FAMILIES: list[type[ModelFamily]] = [
    ImagenModel,
    VattModel,
    CoAtNetModel,
    VitModel,
    DualEncoderModel,
    MtjModel,
    DecoderModel,
]
LOADER = ModelLoader(FAMILIES)

# By the config's `method`. The first that fits a family is its usual one.
TASKS: dict[str, type[Task]] = {
    "sft": NextToken,
    "dpo": Preference,
    "grpo": Reinforcement,
    "distill": Distillation,
    "classify": Classification,
    "contrastive": Contrast,  # For clips with labels it hands over to ClipClassification.
    "pairs": PairMatching,
    "denoise": Denoising,
}

# What other tools call methods.
_LOSSES = {
    **dict.fromkeys(("ipo", "simpo", "kto"), "dpo --set preference.loss"),
    **dict.fromkeys(("dapo", "gspo", "dr_grpo"), "grpo --set grpo.loss"),
}

# By `export --format`, and then by the families that have that format. A cascade's are given all of its stages.
EXPORTERS: dict[str, dict[type, Callable[[Any, ExportRequest], None]]] = {
    "hf": {
        DecoderModel: export_hf,
        VitFamily: export_transformers,
        CoAtNetModel: export_timm,
        ImagenModel: export_usual,
    },
    "gguf": {DecoderModel: export_gguf},
    "mtj": {DecoderModel: export_mtj},
    "peft": {DecoderModel: export_peft, ImagenModel: export_adapters},
    "timm": {CoAtNetModel: export_timm},
    "onnx": {MediaFamily: export_onnx},
    "diffusers": {ImagenModel: export_diffusers},
    "safetensors": {ImagenModel: export_safetensors},
}

# The options of `eval` that a family takes, beside the data, `--set`, `--dtype` and the devices.
_LANGUAGE_OPTIONS = (
    "window",
    "stride",
    "tasks",
    "include_path",
    "num_fewshot",
    "limit",
    "chat",
    "reward",
    "max_tokens",
)
_EVALUATION_OPTIONS: Mapping[type[ModelFamily], tuple[str, ...]] = {
    DecoderModel: (*_LANGUAGE_OPTIONS, "config", "tokenizer", "quantize"),
    ImagenModel: ("classifier", "features", "prompt_scorer", "limit", "upscaler"),
    DualEncoderModel: ("template",),
    VattModel: ("template",),
}
_DTYPES = ("float32", "bfloat16", "float16")
_GGUF_DTYPES = ("q8_0", "q4_0")
_OTHER_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("fp16", "f16"), "float16"),
    "bf16": "bfloat16",
    "int8": "q8_0",
    "int4": "q4_0",
}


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
        if config.method in _LOSSES and config.recipe == "language":
            fix = f"That is a loss of another method. Use: --method {_LOSSES[config.method]}={config.method}"
        raise InputError(f"There is no method {config.method!r} for {what}.", fix)
    task = fitting[config.method] if config.method else next(iter(fitting.values()))
    if isinstance(config, LanguageConfig) and config.mtj:
        if task is not NextToken:
            raise InputError("A mesh-transformer-jax config trains as the original does.", "Leave method out.")
        return MtjTask
    return task


def with_method(config: Settings, reads_data: bool = True) -> Settings:
    """Unless it names one, a language model's method follows from a teacher, or else from its data."""
    if config.method or not isinstance(config, LanguageConfig) or config.mtj:
        return config
    if config.distill.teacher:
        return revised(config, {"method": "distill"})
    holds_pairs = reads_data and config.data.reading > 1 and holds_only_pairs(config.data)
    return revised(config, {"method": "dpo"}) if holds_pairs else config


def makes_images(model: str | Path) -> bool:
    return family_of(model) is ImagenModel


def recipe_for(model: str | Path, data: Sequence[str], settings: Mapping[str, Any]) -> str:
    """The family's own. But CLIP and SigLIP learn pairs only from captioned images, and from others to classify."""
    family = family_of(model)
    if family is not DualEncoderModel or not data:
        return family.recipe
    if "recipe" in settings:
        return "classify" if str(settings["recipe"]).strip().lower() == "classify" else family.recipe
    opened = LOADER.open(DualEncoderModel, model)
    if opened.medium == "clip":
        return family.recipe
    opened.require_extra()
    from meshwright.data.images.captioned import has_captions

    reading = {
        key: value for key, value in settings.items() if key.startswith(("data.columns.", "data.splits", "data.quoted"))
    }
    config = finetune_config(model, data, {}, reading, family.recipe)
    assert isinstance(config, PairsConfig)
    is_paired = not config.data.columns.label and has_captions(data, config.data.as_captioned())
    return family.recipe if is_paired else "classify"


def deploy(
    model: str | Path,
    *,
    config: MtjSettings | None = None,
    tokenizer: str | Path | None = None,
    platform: str | None = None,
    cpu_devices: int | None = None,
    join: bool = False,
    adapters: Mapping[str, str | Path] | None = None,
    speculate: str | Path | None = None,
    **placement: Any,
) -> Deployment:
    """A language model on its devices. With `join`, this process may be one of several hosts."""
    hardware = find_hardware(platform, cpu_devices, join)
    with hosts.together() if join else contextlib.nullcontext():
        decoder = LOADER.open(DecoderModel, model, config)
        decoder.tokenizer = decoder.open_tokenizer(tokenizer)
    if len(adapters or ()) > MAX_ADAPTERS:
        raise InputError(f"There are {len(adapters or ())} adapters.", f"Give at most {MAX_ADAPTERS}.")
    opened = {name: open_adapter(reference, decoder, LOADER) for name, reference in (adapters or {}).items()}
    return Deployment(decoder, hardware, adapters=opened, draft=_draft(speculate), **placement)


def _draft(speculate: str | Path | None) -> DecoderModel | Literal["ngram"] | None:
    if speculate is None:
        return None
    if str(speculate).lower().replace("-", "") in ("ngram", "ngrams"):
        return "ngram"
    with at_place("--speculate takes ngram, or a draft model. "):
        return LOADER.open(DecoderModel, speculate)


def server_routes() -> list["AddRoutes"]:
    """Those that a server has beside OpenAI's."""
    from meshwright.compat.mtj.routes import add_mtj_routes

    return [add_mtj_routes]


def takes_media(model: str | Path) -> bool:
    """Whether it is a model of images or clips."""
    return issubclass(family_of(model), MediaFamily)


def media_jobs(request: InferenceRequest, announce: bool = True) -> "Jobs":
    """Of a model of images or clips. Its weights are not yet loaded."""
    family: Any = family_of(request.model) if takes_media(request.model) else CoAtNetModel  # Which says what is wrong.
    model, config = request.open(family, [f"data.{key}" for key in family.settings])
    model = model.for_run(config)
    if model.multi_label:
        config = revised(config, {"data.multi_label": True})
    for note in model.notes:
        warn(note)
    encoder = model.encoder(request.fastest_execution(model.head_dims), config.data)
    from meshwright.models.media.jobs import Jobs

    return Jobs(encoder, config.data.multi_label, request.announce if announce else lambda _: None)


def cascade(request: InferenceRequest, upscaler: str | Path | None, hold: bool = False) -> "Cascade":
    require_extra(*ImagenModel.extra)
    from meshwright.models.imagen.inference import Cascade

    return Cascade(request, upscaler, hold)


def export(model: str | Path, config: MtjSettings | None, request: ExportRequest) -> None:
    family = family_of(model)
    formats = {
        name: write for name, each in EXPORTERS.items() for kind, write in each.items() if issubclass(family, kind)
    }
    if request.format not in formats:
        if family is DecoderModel:
            LOADER.open(DecoderModel, model, config)  # It may be no model at all.
        fix = f"Choose --format from: {', '.join(formats)}." if formats else f"It works with {family.commands}."
        raise InputError(f"{model} is {family.what}, which has no export in the format {request.format}.", fix)
    if config is not None and family is not DecoderModel:
        raise InputError(f"{model} is {family.what}, and takes no --config.", "Leave it out.")
    request = dataclasses.replace(request, card=model_card(Location(model), family.what, request))
    opened = list(ImagenModel.cascade(model).values()) if family is ImagenModel else LOADER.open(family, model, config)
    formats[request.format](opened, request)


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
        return _evaluate_cascade(request, options)
    jobs = media_jobs(request)
    from meshwright.models.media.evaluation import evaluate as evaluate_media

    return Evaluation(**evaluate_media(request, jobs.encoder, options["template"], jobs.multi_label))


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


def _evaluate_cascade(request: InferenceRequest, options: Mapping[str, Any]) -> Evaluation:
    if options["features"] and options["classifier"]:
        raise InputError("--classifier is another name for --features.", "Give only one.")
    features = options["features"] or options["classifier"]
    scorer = options["prompt_scorer"]
    if options["limit"] is not None and not (features or scorer):
        raise InputError("--limit counts the samples to score.", "Add --features or --prompt-scorer, or leave it out.")
    stages = cascade(request, options["upscaler"])
    from meshwright.models.imagen.evaluation import Judges, evaluate_cascade

    with hosts.together():
        judges = Judges(*(name and _image_model(name) for name in (features, scorer)))
    if judges.prompts and not judges.prompts.reads_text:
        raise InputError(f"{scorer} reads no text.", "Name a SigLIP or a CLIP: google/siglip-base-patch16-224, say.")
    return Evaluation(**evaluate_cascade(stages, judges, options["limit"]))


def _image_model(name: str | Path) -> ImageFamily:
    model = LOADER.open(ImageFamily, name)  # type: ignore[type-abstract]
    if model.medium != "image":
        raise InputError(f"{name} takes clips, not images.", "Name a model such as facebook/dinov2-small.")
    return model


def export_format(name: str, dtype: str | None, shards: int | None, slim: bool) -> tuple[str, str]:
    """The format and the type of an export, checked and in their usual spelling."""
    name = name.lower()
    dtype = (dtype or ("bfloat16" if slim else "float16" if name == "gguf" else "float32")).lower()
    dtype = _OTHER_SPELLINGS.get(dtype, dtype)
    if name not in EXPORTERS:
        raise InputError(f"There is no export format {name!r}.", suggest(name, EXPORTERS))
    if dtype in _GGUF_DTYPES and name != "gguf":
        raise InputError(f"There is no export dtype {dtype!r} for the format {name}.", "Add --format gguf.")
    if dtype not in (*_DTYPES, *_GGUF_DTYPES):
        choices = f"{', '.join(_DTYPES)}; for gguf also {' and '.join(_GGUF_DTYPES)}"
        choices += ". llama-quantize makes llama.cpp's other types from float16" if name == "gguf" else ""
        raise InputError(f"There is no export dtype {dtype!r}.", f"Choose from: {choices}.")
    if name != "mtj" and (slim or shards is not None):
        raise InputError("--shards and --slim are for mesh-transformer-jax's format.", "Add --format mtj.")
    return name, dtype
