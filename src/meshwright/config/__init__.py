"""A run's settings: what they are, and how they are read from files and the command line."""

from meshwright.config.load import (
    build_config,
    finetune_config,
    load_config,
    parse_overrides,
    preset_names,
    read_mtj_config,
    train_config,
)
from meshwright.config.schema import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_TEMPERATURE,
    ComputeConfig,
    Config,
    DataConfig,
    LoraConfig,
    OptimizerConfig,
)

__all__ = [
    "DEFAULT_MAX_TOKENS",
    "DEFAULT_TEMPERATURE",
    "ComputeConfig",
    "Config",
    "DataConfig",
    "LoraConfig",
    "OptimizerConfig",
    "build_config",
    "finetune_config",
    "load_config",
    "parse_overrides",
    "preset_names",
    "read_mtj_config",
    "train_config",
]
