"""Qwen 2 is Llama with biases on the query, key and value. Qwen 3 normalises the query and the key instead."""

import dataclasses
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows
from meshwright.models.decoder.hub_experts import SEPARATE_EXPERTS, read_experts, read_router, with_experts
from meshwright.models.decoder.hub_rope import spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys


def _windows(keys: Keys, num_layers: int) -> list[int | None]:
    window = keys.optional_count("sliding_window", 4096)
    first_sliding = keys.read("max_window_layers", 28, int | None) or 0
    sliding = [layer >= first_sliding for layer in range(num_layers)]
    return read_windows(keys, window if keys.switch("use_sliding_window", False) else None, sliding)


def _read_qwen2(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(151936, 32768, 4096, 22016, 32, 32, 32, 0))
    keys.expect(attention_bias=True)
    return llama_like(keys, sizes, _windows(keys, sizes.num_layers), query_key_value_bias=True)


def _read_qwen3(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(151936, 32768, 4096, 22016, 32, 32, 32, 128))
    return _qwen3(keys, sizes, _windows(keys, sizes.num_layers))


def _qwen3(keys: Keys, sizes: Sizes, windows: list[int | None]) -> DecoderConfig:
    bias = keys.switch("attention_bias", False)
    return llama_like(keys, sizes, windows, query_key_norm=True, query_key_value_bias=bias, output_bias=bias)


def dense_layers(keys: Keys, num_layers: int) -> list[int]:
    """Of a model with experts."""
    step = keys.count("decoder_sparse_step", 1)
    listed = keys.read("mlp_only_layers", None, list[int] | None) or []
    return [layer for layer in range(num_layers) if layer in listed or (layer + 1) % step]


def _read_qwen3_moe(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(151936, 32768, 2048, 6144, 24, 32, 4, 0))
    keys.ignore("max_window_layers")
    window = keys.optional_count("sliding_window", 4096)
    dense = _qwen3(keys, sizes, [window if keys.switch("use_sliding_window", False) else None] * sizes.num_layers)
    router = read_router(keys, 128, 8, renormalise=keys.switch("norm_topk_prob", False))
    experts = read_experts(keys, router, keys.count("moe_intermediate_size", 768))
    return with_experts(dense, experts, dense_layers(keys, sizes.num_layers))


def _exported_qwen3_moe(keys: Keys) -> dict[str, Any]:
    """transformers 4 knows the number of experts by only one of its names."""
    return spelled_both_ways(whole_head_rope(keys)) | {"num_experts": read_router(keys, 128, 8).num_experts}


QWEN2 = dataclasses.replace(LLAMA, models="Qwen 2 and 2.5", class_name="Qwen2ForCausalLM", read_config=_read_qwen2)
QWEN3 = dataclasses.replace(
    LLAMA, models="Qwen 3", notes="QK normalisation", class_name="Qwen3ForCausalLM", read_config=_read_qwen3
)
QWEN3_MOE = dataclasses.replace(
    LLAMA,
    models="Qwen 3 with experts, such as 30B-A3B",
    notes="Experts",
    class_name="Qwen3MoeForCausalLM",
    read_config=_read_qwen3_moe,
    exported_keys=_exported_qwen3_moe,
    block={**LLAMA.block, **SEPARATE_EXPERTS},
)
