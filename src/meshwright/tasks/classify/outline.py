"""A classifier's model and loss from its config alone, without reading data or weights."""

from meshwright.config import ClassifyConfig, revised
from meshwright.models.coatnet.family import source_of
from meshwright.tasks.classify.task import Classification

DEFAULT_BATCH_SIZE = 32


def outline(config: ClassifyConfig) -> tuple[ClassifyConfig, Classification, str]:
    described = source_of(config).description
    num_classes = config.model.num_classes or len(config.data.class_names or ()) or described.num_classes
    described = described.changed(config.data.model_dump(), num_classes=num_classes, class_names=None)
    choices = {
        "batch_size": config.batch_size or DEFAULT_BATCH_SIZE,
        "data.image_size": described.preprocessing.image_size,
    }
    config = revised(config, choices)
    return config, Classification(described.blueprint(), described.preprocessing, config), described.name
