"""SmolLM3: Llama in which every fourth layer has no rotary positions."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows
from meshwright.models.decoder.hub_rope import Rope, read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys


def _rope(keys: Keys) -> Rope:
    return whole_head_rope(keys, rope_theta=2_000_000.0)


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(128256, 32768, 2048, 11008, 36, 16, 4, 0))
    keys.ignore("max_window_layers")  # The published config has it from Qwen's.
    interval = keys.count("no_rope_layer_interval", 4)
    usual = [int((layer + 1) % interval != 0) for layer in range(sizes.num_layers)]
    turns = (keys.read("no_rope_layers", None, list[int] | None) or usual)[: sizes.num_layers]  # 1 means with RoPE.
    if len(turns) < sizes.num_layers:
        raise keys.error(f"no_rope_layers should have an entry for each of {sizes.num_layers} layers")
    rotary = read_rotary(keys, _rope(keys), sizes.head_dim, sizes.max_positions)
    slides = keys.switch("use_sliding_window", False)
    windows = read_windows(keys, keys.optional_count("sliding_window"), [slides and not each for each in turns])
    bias = keys.switch("attention_bias", False)
    return llama_like(
        keys,
        sizes,
        windows,
        keys.switch("mlp_bias", False),
        rotaries=[rotary if each else None for each in turns],
        tied=True,
        query_key_value_bias=bias,
        output_bias=bias,
    )


SMOLLM3 = dataclasses.replace(
    LLAMA,
    models="SmolLM3",
    notes="No RoPE in every fourth layer",
    class_name="SmolLM3ForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(_rope(keys)),
)
