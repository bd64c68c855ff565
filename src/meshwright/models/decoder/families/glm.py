"""GLM-4.5 and its successors: DeepSeek's experts behind ordinary attention, which turns half of each head."""

import dataclasses
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes
from meshwright.models.decoder.hub_experts import (
    SELECTION_BIAS,
    SEPARATE_EXPERTS,
    layer_after_the_last,
    shared_expert,
    with_deepseek_experts,
)
from meshwright.models.decoder.hub_rope import partial_rope, read_rotary, spelled_with_share
from meshwright.models.hub_keys import Keys


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(151552, 131072, 4096, 10944, 46, 96, 8, 0))
    rope = partial_rope(keys, partial_rotary_factor=0.5)
    dense = llama_like(
        keys,
        sizes,
        [None] * sizes.num_layers,
        rotaries=[read_rotary(keys, rope, sizes.head_dim, sizes.max_positions, partial=True)] * sizes.num_layers,
        epsilon=1e-5,
        query_key_norm=keys.switch("use_qk_norm", False),
        query_key_value_bias=keys.switch("attention_bias", False),
    )
    return with_deepseek_experts(keys, dense, count=128, size=1408, scale=1.0, groups=(1, 1), num_dense=1)


def _exported_keys(keys: Keys) -> dict[str, Any]:
    return spelled_with_share(partial_rope(keys, partial_rotary_factor=0.5)) | {"num_nextn_predict_layers": 0}


GLM4_MOE = dataclasses.replace(
    LLAMA,
    models="GLM-4.5 to 4.7",
    notes="Experts with a selection bias",
    class_name="Glm4MoeForCausalLM",
    read_config=_read_config,
    exported_keys=_exported_keys,
    block={**LLAMA.block, **SEPARATE_EXPERTS, **shared_expert("mlp.shared_experts")},
    parameters=SELECTION_BIAS,
    unread=layer_after_the_last,
)
