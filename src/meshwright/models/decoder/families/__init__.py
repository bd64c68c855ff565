"""transformers' architectures, by the `model_type` of their config.json."""

from meshwright.models.decoder.families import (
    gemma,
    gpt2,
    gpt_neox,
    gptj,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    phi3,
    qwen,
    smollm3,
)
from meshwright.models.decoder.hub_family import HubFamily

HUB_FAMILIES: dict[str, HubFamily] = {
    "gpt2": gpt2.GPT2,
    "gptj": gptj.GPTJ,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "phi": phi.PHI,
    "phi3": phi3.PHI3,
    "smollm3": smollm3.SMOLLM3,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE4,
}
