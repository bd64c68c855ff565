"""Prepares a classifier's run: opens the model and the images, and makes every choice left open."""

import functools

from meshwright.config.classify import ClassifyConfig
from meshwright.config.load import flattened, revised
from meshwright.io.terminal import abbreviated, counted
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.loader import ModelLoader
from meshwright.tasks.classify.batches import ImageBatches, ImageDataset
from meshwright.tasks.classify.figures import report_figures
from meshwright.tasks.classify.task import DEFAULT_BATCH_SIZE, Classification
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled


def prepare(config: ClassifyConfig, loader: ModelLoader) -> RunSetup:
    model = loader.starting_model(CoAtNetModel, config)  # A bad size is refused before the images are read.
    data = ImageDataset(config.data)
    model = model.with_classes(data.classes, config.model.num_classes)

    count = len(data.training.images)
    num_held_out = len(data.held_out.images)
    lr = 1e-4 if config.model.path and not config.model.freeze_backbone else 1e-3
    config = scheduled(config, count, num_held_out, batch_size=DEFAULT_BATCH_SIZE, epochs=5, lr=lr)
    config = pinned(config, model, data.sources, data.validation_sources)
    config = revised(config, flattened(model.description.preprocessing.model_dump(), "data."))
    task = Classification(model, config)
    batches = ImageBatches(data, task)

    head = "" if model.stored is None else ", with a new head" if model.new_head else ", with its own head"
    trained = "all" if task.whole_batch else abbreviated(sum(spec.size for spec in task.trained.values()))
    held_out_from = f" from {data.held_out_from}" if num_held_out else ""
    facts = {
        "Model": f"{model.name} {model.provenance}{head}: {abbreviated(task.num_parameters)} parameters, "
        f"{trained} trained; {task.image_size} pixels",
        "Data": f"{counted(count, 'image')} of {len(data.classes):,} classes to train on; "
        f"{num_held_out:,} held out{held_out_from}",
        "Schedule": schedule_text(config, count, "image"),
    }
    return RunSetup(task, batches, facts, data.notes, figures=functools.partial(report_figures, task, batches))
