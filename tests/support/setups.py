"""Models, tasks and prepared runs, below the level of the public functions."""

from meshwright import registry
from meshwright.models.decoder.family import DecoderModel
from meshwright.training.start import prepare


def open_decoder(reference, config=None):
    return registry.LOADER.open(DecoderModel, reference, config)


def abstract_task(config):
    return registry.task_for(config).abstract(config, registry.LOADER)


def prepared(config, out=None):
    task = registry.task_for(config)
    return prepare(task, config, registry.LOADER, task.find_run(config, out) if out else None, scan=False)
