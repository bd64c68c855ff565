"""The sizes of one published model of each family, and its parameters in billions, as its makers give them."""

from typing import NamedTuple


class Published(NamedTuple):
    name: str
    billions: float
    values: dict
    active_billions: float | None = None


def sizes(vocab, context, width, mlp, layers, heads, kv_heads, **more):
    return {
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **({"num_key_value_heads": kv_heads} if kv_heads else {}),
        **more,
    }


TIED = {"tie_word_embeddings": True}
_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
_DENSE_GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 2048, "layer_types": ["attention"] * 28}
# Where there are no values, transformers' defaults are that model's.
PUBLISHED = {
    "gpt2": Published("gpt2", 0.124, {"vocab_size": 50257}),
    "gptj": Published("gpt-j-6b", 6.05, {"vocab_size": 50400}),
    "gpt_neox": Published("gpt-neox-20b", 20.6, {"vocab_size": 50432}),
    "llama": Published("Llama-3.1-8B", 8.03, sizes(128256, 131072, 4096, 14336, 32, 32, 8)),
    "mistral": Published("Mistral-7B-v0.1", 7.24, {"vocab_size": 32000}),
    "ministral3": Published("Ministral-3-8B", 8.4, {"vocab_size": 131072}),
    "qwen2": Published("Qwen2.5-7B", 7.61, sizes(152064, 131072, 3584, 18944, 28, 28, 4)),
    "qwen3": Published("Qwen3-8B", 8.2, sizes(151936, 40960, 4096, 12288, 36, 32, 8)),
    "gemma": Published("gemma-7b", 8.54, {"vocab_size": 256000}),
    "gemma2": Published("gemma-2-2b", 2.61, {"vocab_size": 256000}),
    "gemma3_text": Published("gemma-3-1b", 1.0, sizes(262144, 32768, 1152, 6912, 26, 4, 1)),
    "gemma4_text": Published("gemma-4-E2B", 4.63, sizes(262144, 131072, 1536, 6144, 35, 8, 1, **_E2B)),
    "phi": Published("phi-1_5", 1.42, {"vocab_size": 51200}),
    "phi3": Published("Phi-3-mini-4k", 3.82, {"vocab_size": 32064}),
    "smollm3": Published("SmolLM3-3B", 3.08, {"vocab_size": 128256}),
    "olmo2": Published("OLMo-2-7B", 7.3, {"vocab_size": 100352}),
    "olmo3": Published("Olmo-3-7B", 7.3, {"vocab_size": 100278}),
    "granite": Published("granite-3.1-8b", 8.17, sizes(49155, 131072, 4096, 12800, 40, 32, 8, **TIED)),
    "granitemoehybrid": Published(
        "granite-4.0-350m", 0.352, sizes(100352, 32768, 1024, 2048, 28, 16, 4, **TIED, **_DENSE_GRANITE)
    ),
    "mixtral": Published("Mixtral-8x7B", 46.7, {"vocab_size": 32000}, 12.9),
    "qwen3_moe": Published("Qwen3-30B-A3B", 30.5, sizes(151936, 40960, 2048, 6144, 48, 32, 4, head_dim=128), 3.3),
    "olmoe": Published("OLMoE-1B-7B", 6.9, {"vocab_size": 50304, "intermediate_size": 1024}, 1.3),
    "granitemoe": Published(
        "granite-3.1-1b-a400m",
        1.33,
        sizes(49155, 131072, 1024, 512, 24, 16, 8, num_local_experts=32, num_experts_per_tok=8, **TIED),
    ),
    "glm4_moe": Published("GLM-4.5-Air", 106, {"vocab_size": 151552, "head_dim": 128, "attention_bias": True}),
    "gpt_oss": Published(
        "gpt-oss-20b",
        20.9,
        {"vocab_size": 201088, "num_hidden_layers": 24, "num_local_experts": 32, "router_aux_loss_coef": 0.9},
    ),
    "deepseek_v3": Published("DeepSeek-V3", 671, {"vocab_size": 129280, "max_position_embeddings": 163840}, 37),
    "qwen3_next": Published("Qwen3-Next-80B-A3B", 80, {"vocab_size": 151936, "max_position_embeddings": 262144}),
    "qwen3_5_text": Published("Qwen3.5-9B", 9, {"vocab_size": 248320}),
    "qwen3_5_moe_text": Published("Qwen3.5-35B-A3B", 35, {"vocab_size": 248320}),
    "lfm2": Published(
        "LFM2-350M", 0.354, sizes(65536, 128000, 1024, 6656, 16, 16, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])
    ),
}
