"""A stage's model and loss from its config alone, without reading data or weights."""

from meshwright.config import DiffusionConfig, revised
from meshwright.models.imagen.family import source_of
from meshwright.tasks.denoise.task import Denoising

DEFAULT_BATCH_SIZE = 32


def outline(config: DiffusionConfig) -> tuple[DiffusionConfig, Denoising, str]:
    described = source_of(config).description
    config = revised(config, {"batch_size": config.batch_size or DEFAULT_BATCH_SIZE})
    objective = Denoising(described.blueprint(), config, config.data.max_tokens)
    return config, objective, f"{described.name}, stage {config.stage}"
