"""Prepares a run on pairs: reads them, and makes every choice left open."""

import functools

import numpy as np

from meshwright.config.classify import PREPROCESSING_SETTINGS
from meshwright.config.load import flattened, revised
from meshwright.config.pairs import PairsConfig
from meshwright.data.classes import class_numbers
from meshwright.errors import InputError
from meshwright.io.terminal import abbreviated, counted
from meshwright.models.media.judging import Judgement
from meshwright.models.media.labelling import Labeller
from meshwright.models.vit.family import DualEncoderModel
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.pairs.batches import PairBatches
from meshwright.tasks.pairs.datasets import CaptionPairs, ClipPairs
from meshwright.tasks.pairs.task import DEFAULT_BATCH_SIZE, PairMatching
from meshwright.training.figures import Figure, gallery
from meshwright.training.media_figures import judged_figures, retrieval_figures
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_NUM_SHOWN = 8


def prepare(model: DualEncoderModel, config: PairsConfig) -> RunSetup:
    config = model.with_lora_chosen(config)
    _ = model.tokenizer  # One that is missing is named before the data is read.
    data = (CaptionPairs if model.medium == "image" else ClipPairs)(config.data)
    model = model.changed(class_names=data.classes or None)
    if data.classes:
        class_numbers(data.held_out.texts, data.classes, data.held_out_from)

    count = len(data.training.items)
    num_held_out = len(data.held_out.items)
    lr = 1e-4 if config.lora.rank or config.model.freeze_backbone else 1e-5
    config = scheduled(config, count, num_held_out, batch_size=DEFAULT_BATCH_SIZE, epochs=3, lr=lr)
    if config.batch_size == 1:
        raise InputError("There is one pair a batch, and training tells pairs apart.", "Raise batch_size.")
    config = pinned(config, model, data.sources, data.validation_sources)
    config = revised(config, flattened(model.preprocessing.model_dump(include=set(PREPROCESSING_SETTINGS)), "data."))
    task = PairMatching(model, config)
    batches = PairBatches(data, task)

    num_trained = sum(spec.size for spec in task.trained.values())
    trained = "all" if num_trained == task.num_parameters else abbreviated(num_trained)
    texts = f"{len(data.classes):,} labels" if data.classes else "text"
    held_out_from = f" from {data.held_out_from}" if num_held_out else ""
    facts = {
        "Model": f"{model.name} {model.provenance}: {abbreviated(task.num_parameters)} parameters, "
        f"{trained} trained; {task.image_size} pixels",
        "Data": f"{counted(count, 'pair')} of {model.medium}s and {texts} to train on; "
        f"{num_held_out:,} held out{held_out_from}",
        "Schedule": schedule_text(config, count, "pair"),
    }
    notes = [*model.notes, *data.notes, *model.check_sentences(list(dict.fromkeys(data.training.texts)))]
    return RunSetup(task, batches, facts, notes, figures=functools.partial(_figures, task, batches))


def _figures(
    task: PairMatching, batches: PairBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    data = batches.data
    figures: list[Figure] = []
    if not trained:
        positions = np.arange(_NUM_SHOWN)
        pixels = batches.training(positions)["pixels"]
        shown = pixels[:, pixels.shape[1] // 2] if task.model.medium == "clip" else pixels
        figures.append(
            gallery("The first training pairs", shown, [text[:100] for _, text in batches.listing(positions)])
        )
    if not data.held_out.items:
        return figures
    encoder = task.model.encoder(execution, task.config.data, fill(task.blueprint, weights))
    if not data.classes:
        return figures + retrieval_figures(encoder, *data.held_out, trained)
    if trained:
        labeller = Labeller(encoder, data.classes, None)
        labeller.prepare()
        labels = class_numbers(data.held_out.texts, data.classes, data.held_out_from)
        return judged_figures(
            encoder, Judgement.of(encoder, data.held_out.items, labels, data.classes, labeller.logits)
        )
    return figures
