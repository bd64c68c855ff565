"""A VATT model and its loss from the config alone, without reading data or weights."""

from typing import Any

from meshwright.config import ContrastiveConfig, revised
from meshwright.errors import InputError
from meshwright.models.vatt.family import Description, source_of
from meshwright.tasks.contrastive.task import ClipClassification, Contrast, objective_for

DEFAULT_BATCH_SIZE = 32


def choices_for(config: ContrastiveConfig, described: Description) -> dict[str, Any]:
    pretraining, dropped = described.task == "pretrain", config.model.drop_tokens
    if pretraining and config.model.freeze_backbone:
        raise InputError(
            "model.freeze_backbone is for classifying, and this run would pretrain.",
            "Give it clips with labels, and task=action or task=sound.",
        )
    return {
        "task": described.task,
        "model.drop_tokens": 0.5 * pretraining if dropped is None else dropped,
        **{f"data.{key}": value for key, value in described.clip.model_dump().items()},
    }


def outline(config: ContrastiveConfig) -> tuple[ContrastiveConfig, Contrast | ClipClassification, str]:
    described = source_of(config.model).description
    num_classes = config.model.num_classes or described.num_classes or 1000
    described = described.changed(config.data.model_dump(), task=config.task or described.task, num_classes=num_classes)
    config = revised(config, choices_for(config, described) | {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
    return config, objective_for(described.blueprint(), config), described.name
