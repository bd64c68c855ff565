"""Prepares a VATT run: opens the model and the clips, and makes every choice left open."""

import functools
from typing import Any

from meshwright.config.contrastive import ContrastiveConfig
from meshwright.config.load import revised
from meshwright.data.classes import class_weights
from meshwright.data.clips.views import Viewer
from meshwright.data.clips.words import Vocabulary, commonest, table_size, words_of
from meshwright.errors import InputError
from meshwright.io.cache import cache_limit_bytes
from meshwright.io.terminal import abbreviated, counted, memory_size
from meshwright.models.loader import ModelLoader
from meshwright.models.vatt.family import ONLY_TOWER, VattModel
from meshwright.models.vatt.head_start import HeadStartWeights
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.contrastive.batches import ClipBatches, ClipDataset
from meshwright.tasks.contrastive.figures import report_figures
from meshwright.tasks.contrastive.task import DEFAULT_BATCH_SIZE, ClipTask
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_TASKS = {"pretrain": "pretraining", "action": "classifying actions", "sound": "classifying sounds"}


# The default rate of a video tower with a head start. Any faster, the gradients from the new heads undo what it knows.
_PRETRAINED_LR = 2e-6


def prepare(config: ContrastiveConfig, loader: ModelLoader, run: RunFolder | None) -> RunSetup:
    model = loader.starting_model(VattModel, config)  # A bad size is refused before the clips are read.
    # Unless the config or the model says what the task is, the data does.
    wanted = config.task or (model.description.task if model.description.task in ONLY_TOWER else None)
    if wanted or not model.has_towers_only:
        model.check_serves(wanted or "pretrain")
    data = ClipDataset(config, model.description.clip, wanted)
    if data.task == "pretrain":
        model = _with_vocabulary(model, data)
    else:
        model.check_serves(data.task)
        model = model.with_classes(data.classes, config.model.num_classes, data.multi_label)
        model = model.changed(task=data.task, words=[])

    lr = 1e-2 if config.model.freeze_backbone else 1e-4
    config = scheduled(config, len(data.training), len(data.held_out), batch_size=DEFAULT_BATCH_SIZE, epochs=10, lr=lr)
    if data.task == "pretrain":
        _check_negatives(data, config.batch_size or 0)
    config = pinned(config, model, data.sources, data.validation_sources)
    narrations = max(1, *(len(clip.texts) for clip in (*data.training, *data.held_out)))
    choices: dict[str, Any] = {"data.narrations": narrations, "data.cache": _caches(config, model, data, run)}
    if data.multi_label:
        choices["data.multi_label"] = True
    if isinstance(model.weights, HeadStartWeights):
        choices.update(model.weights.references)
    if model.description.architecture.head_start.video and not config.model.video_lr_scale:
        choices["model.video_lr_scale"] = min(1, _PRETRAINED_LR / (config.optimizer.lr or 1))
    weights = class_weights(config.class_weights, data.labels, data.classes) if data.classes else None
    task = ClipTask.for_model(model, revised(config, choices), weights)
    batches = ClipBatches(data, task)
    figures = functools.partial(report_figures, task, batches)
    return RunSetup(task, batches, _facts(task, data), [*model.notes, *data.notes], figures=figures)


def _caches(config: ContrastiveConfig, model: VattModel, data: ClipDataset, run: RunFolder | None) -> bool | None:
    """Clips that do not fit in memory are cached. A run keeps its first choice, as that changes their pixels."""
    if config.data.cache is not None:
        return config.data.cache
    if run and run.has_begun():
        return getattr(run.read()[0].data, "cache", None)
    towers = model.clip_towers
    viewer = Viewer(
        model.description.clip, "video" in towers, "audio" in towers, config.augment.crop_min, data.training
    )
    if viewer.holds_all or viewer.cache_bytes <= cache_limit_bytes():
        return not viewer.holds_all
    data.notes.append(
        f"The clips would take about {memory_size(viewer.cache_bytes)} in the cache, which is over its limit. So "
        "they are decoded each time, and that is slow. Raise MESHWRIGHT_CACHE_GIB, or set data.cache=true."
    )
    return False


def _with_vocabulary(model: VattModel, data: ClipDataset) -> VattModel:
    """A fresh model takes its words from the data. A trained one keeps its own."""
    description = model.description
    texts = [clip.texts[0] for clip in data.training if clip.texts]
    if model.has_text_encoder:
        data.notes += model.check_sentences(texts)
        return model
    if model.stored is None or model.has_towers_only:
        words = commonest(texts, description.architecture.vocab_size)
        if not words:
            data.notes.append("No clip has text, so the model learns from sound alone, and cannot search by sentence.")
        return model.changed(words=words, architecture={"vocab_size": table_size(words)})
    vocabulary = Vocabulary(description.words, description.clip.words)
    unknown = sum(len(vocabulary.unknown(text)) for text in texts)
    total = sum(len(words_of(text)) for text in texts)
    if unknown > 0.05 * total:
        data.notes.append(f"{unknown / total:.0%} of the words are not in the model's vocabulary, and are left out.")
    return model


def _check_negatives(data: ClipDataset, batch_size: int) -> None:
    count = len(data.training)
    if count < 2:
        raise InputError("There is one clip, and pretraining tells clips apart.", "Give it more, or longer videos.")
    if batch_size < 2:
        raise InputError("There is one clip a batch, and pretraining tells clips apart.", "Raise batch_size.")
    if count < batch_size:
        data.notes.append(f"A batch is larger than the {count:,} clips, so some are negatives of themselves.")


def _facts(task: ClipTask, data: ClipDataset) -> dict[str, str]:
    config = task.config
    model = task.model
    form = model.description.clip
    trained = (
        "only the head" if config.model.freeze_backbone else "all but the text" if model.has_text_encoder else "all"
    )
    known = "read by the text encoder" if model.has_text_encoder else f"{len(model.description.words):,} words known"
    with_sound = sum(clip.recording.has_sound for clip in data.training)
    with_text = sum(bool(clip.texts) for clip in data.training)
    kinds = (
        f"of {len(data.classes):,} classes" if data.classes else f"({with_sound:,} with sound, {with_text:,} with text)"
    )
    held_out_from = f" from {data.held_out_from}" if data.held_out else ""
    inputs = {
        "video": f"{form.frames} frames of {form.image_size} pixels",
        "audio": f"sound at {form.sample_rate:,} Hz",
        "text": f"{counted(config.data.narrations, 'narration')}, {known}",
    }
    cached = "; cached at training size" if config.data.cache else ""
    dropped = f"; {config.model.drop_tokens:.0%} of tokens dropped" if task.kept else ""
    return {
        "Model": f"{model.name} {model.provenance}, {_TASKS[data.task]}: "
        f"{abbreviated(task.num_parameters)} parameters, {trained} trained",
        "Data": f"{counted(len(data.training), 'clip')} {kinds} to train on; "
        f"{len(data.held_out):,} held out{held_out_from}",
        "Clips": f"{form.seconds:.3g} s: {'; '.join(inputs[modality] for modality in task.tokens)}{dropped}{cached}",
        "Schedule": schedule_text(config, len(data.training), "clip"),
    }
