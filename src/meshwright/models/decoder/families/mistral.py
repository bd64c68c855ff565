"""Mistral: Llama with a sliding window in every layer. Ministral 3 lets its queries grow with their position."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes
from meshwright.models.decoder.hub_rope import Rope, read_rotary, whole_head_rope
from meshwright.models.hub_keys import Keys


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(32000, 131072, 4096, 14336, 32, 32, 8, 0))
    keys.expect(attention_bias=False)
    return llama_like(keys, sizes, [keys.optional_count("sliding_window", 4096)] * sizes.num_layers)


def _ministral3_rope(keys: Keys) -> Rope:
    if keys.values.get("rope_parameters") or keys.values.get("rope_scaling"):
        return whole_head_rope(keys)
    stretched = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
    return {**stretched, "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def _read_ministral3(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(131072, 262144, 4096, 14336, 34, 32, 8, 128))
    rope = _ministral3_rope(keys)
    of_queries = Keys(rope, f"{keys.place}, rope settings")
    length = of_queries.count("original_max_position_embeddings", sizes.max_positions)
    growth = (of_queries.read("llama_4_scaling_beta", None, float), length)
    turning = {
        key: value for key, value in rope.items() if key not in ("llama_4_scaling_beta", "max_position_embeddings")
    }
    rotaries = [read_rotary(keys, turning, sizes.head_dim, sizes.max_positions)] * sizes.num_layers
    windows = [keys.optional_count("sliding_window")] * sizes.num_layers
    return llama_like(keys, sizes, windows, rotaries=rotaries, epsilon=1e-5, query_growth=growth)


MISTRAL = dataclasses.replace(
    LLAMA, models="Mistral", notes="Sliding-window attention", class_name="MistralForCausalLM", read_config=_read_config
)
MINISTRAL3 = dataclasses.replace(
    LLAMA,
    models="Ministral 3",
    class_name="Ministral3ForCausalLM",
    read_config=_read_ministral3,
    exported_keys=None,  # transformers 4 does not have it.
)
