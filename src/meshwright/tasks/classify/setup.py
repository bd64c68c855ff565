"""Prepares a classifier's run: opens the model and the images, and makes every choice left open."""

import functools
from typing import Any

from meshwright.config.classify import PREPROCESSING_SETTINGS, ClassifyConfig
from meshwright.config.load import flattened, revised
from meshwright.data.classes import class_weights
from meshwright.io.terminal import abbreviated, counted
from meshwright.models.loader import ModelLoader
from meshwright.models.media.family import ImageFamily
from meshwright.tasks.classify.batches import ImageBatches, ImageDataset
from meshwright.tasks.classify.figures import report_figures
from meshwright.tasks.classify.task import DEFAULT_BATCH_SIZE, Classification, starting_classifier
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_FEW_HELD_OUT = 10


def prepare(config: ClassifyConfig, loader: ModelLoader) -> RunSetup:
    model = starting_classifier(config, loader)  # A bad size is refused before the images are read.
    config = model.with_lora_chosen(config)
    data = ImageDataset(config.data)
    model = model.with_classes(data.classes, config.model.num_classes, data.multi_label)

    count = len(data.training.images)
    num_held_out = len(data.held_out.images)
    config = scheduled(
        config, count, num_held_out, batch_size=DEFAULT_BATCH_SIZE, epochs=5, lr=_usual_lr(config, model)
    )
    config = pinned(config, model, data.sources, data.validation_sources)
    config = revised(config, _choices(config, model))
    task = Classification(model, config, class_weights(config.class_weights, data.training.labels, data.classes))
    batches = ImageBatches(data, task)

    head = "" if model.stored is None else ", with a new head" if model.new_head else ", with its own head"
    num_trained = sum(spec.size for spec in task.trained.values())
    trained = "all" if num_trained == task.num_parameters else abbreviated(num_trained)
    several = ", any number each," if data.multi_label else ""
    held_out_from = f" from {data.held_out_from}" if num_held_out else ""
    facts = {
        "Model": f"{model.name} {model.provenance}{head}: {abbreviated(task.num_parameters)} parameters, "
        f"{trained} trained; {task.image_size} pixels",
        "Data": f"{counted(count, 'image')} of {len(data.classes):,} classes{several} to train on; "
        f"{num_held_out:,} held out{held_out_from}",
        "Schedule": schedule_text(config, count, "image"),
    }
    figures = functools.partial(report_figures, task, batches)
    notes = [*model.notes, *data.notes]
    if 0 < num_held_out < max(_FEW_HELD_OUT, len(data.classes)):
        notes.append(
            f"With {counted(num_held_out, 'image')} held out, the held-out figures say little. "
            "Raise data.validation_fraction, or give a data.validation_path."
        )
    return RunSetup(task, batches, facts, notes, figures=figures)


def _usual_lr(config: ClassifyConfig, model: ImageFamily) -> float:
    if config.lora.rank:
        return 10 * model.fine_tuning_lr
    return model.fine_tuning_lr if config.model.path and not config.model.freeze_backbone else 1e-3


def _choices(config: ClassifyConfig, model: ImageFamily) -> dict[str, Any]:
    choices = flattened(model.preprocessing.model_dump(include=set(PREPROCESSING_SETTINGS)), "data.")
    if model.multi_label:
        choices.update({"data.multi_label": True, "loss": "bce"})
    if model.head_lr_scale and model.new_head and not (config.model.freeze_backbone or config.model.head_lr_scale):
        choices["model.head_lr_scale"] = model.head_lr_scale / (10 if config.lora.rank else 1)
    return choices
