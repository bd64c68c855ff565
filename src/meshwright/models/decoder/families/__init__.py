"""transformers' architectures, by the `model_type` of their config.json."""

from meshwright.models.decoder.families import gemma, gpt2, gpt_neox, gptj, llama, mistral, qwen
from meshwright.models.decoder.hub_family import HubFamily

HUB_FAMILIES: dict[str, HubFamily] = {
    "gpt2": gpt2.GPT2,
    "gptj": gptj.GPTJ,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
}
