"""A run's settings: what they are, and how they are read from files and the command line."""

from meshwright.config.classify import ClassifyConfig
from meshwright.config.contrastive import ContrastiveConfig
from meshwright.config.diffusion import DiffusionConfig
from meshwright.config.load import (
    AnyConfig,
    build_config,
    finetune_config,
    load_config,
    preset_names,
    read_mtj_config,
    revised,
    train_config,
)
from meshwright.config.overrides import parse_overrides
from meshwright.config.run import ComputeConfig, OptimizerConfig, RunConfig
from meshwright.config.schema import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE, Config, DataConfig, LoraConfig

__all__ = [
    "DEFAULT_MAX_TOKENS",
    "DEFAULT_TEMPERATURE",
    "AnyConfig",
    "ClassifyConfig",
    "ComputeConfig",
    "Config",
    "ContrastiveConfig",
    "DataConfig",
    "DiffusionConfig",
    "LoraConfig",
    "OptimizerConfig",
    "RunConfig",
    "build_config",
    "finetune_config",
    "load_config",
    "parse_overrides",
    "preset_names",
    "read_mtj_config",
    "revised",
    "train_config",
]
