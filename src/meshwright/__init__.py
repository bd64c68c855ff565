"""Train, fine-tune, evaluate and serve sharded models on a laptop, GPUs or a TPU.

The names in `__all__` are the public API; every module below this one but `harness` is internal. They load
on first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meshwright.errors import InputError, MeshwrightError

if TYPE_CHECKING:
    from meshwright.api import (
        DiffusionModel,
        Drawing,
        Embeddings,
        Evaluation,
        Generation,
        LanguageModel,
        Loss,
        Match,
        MediaModel,
        Prediction,
        RunComparison,
        TokenScores,
        TrainResult,
        compare,
        draw,
        embed,
        evaluate,
        export,
        finetune,
        load,
        predict,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "DiffusionModel",
    "Drawing",
    "Embeddings",
    "Evaluation",
    "Generation",
    "InputError",
    "LanguageModel",
    "Loss",
    "Match",
    "MediaModel",
    "MeshwrightError",
    "Prediction",
    "RunComparison",
    "TokenScores",
    "TrainResult",
    "compare",
    "draw",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load",
    "predict",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    return getattr(importlib.import_module("meshwright.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
