"""Qwen 2 is Llama with biases on the query, key and value. Qwen 3 normalises the query and the key instead."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows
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
    bias = keys.switch("attention_bias", False)
    windows = _windows(keys, sizes.num_layers)
    return llama_like(keys, sizes, windows, query_key_norm=True, query_key_value_bias=bias, output_bias=bias)


QWEN2 = dataclasses.replace(LLAMA, models="Qwen 2 and 2.5", class_name="Qwen2ForCausalLM", read_config=_read_qwen2)
QWEN3 = dataclasses.replace(
    LLAMA, models="Qwen 3", notes="QK normalisation", class_name="Qwen3ForCausalLM", read_config=_read_qwen3
)
