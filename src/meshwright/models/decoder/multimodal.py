"""Checkpoints that hold a language model beside encoders of images or sound. Only the language model is read."""

from collections.abc import Mapping
from typing import Any

# The `model_type` of each, and that of its language model unless its config names another.
LANGUAGE_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_SHARED_KEYS = ("eos_token_id", "dtype", "torch_dtype", "quantization_config")


def text_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Any other config stays as it is."""
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in LANGUAGE_MODELS:
        return dict(values)
    shared = _SHARED_KEYS if model_type == "gemma3" else (*_SHARED_KEYS, "tie_word_embeddings")
    outer = {key: values[key] for key in shared if key in values}
    return {"model_type": LANGUAGE_MODELS[model_type], **values.get("text_config", {}), **outer}
