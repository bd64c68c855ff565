"""OLMo 2: Llama with its norms after the sublayers, and on the whole query and key. OLMo 3 adds windows.

OLMoE has experts, and its norms where Llama has them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows, with_layers
from meshwright.models.decoder.hub_experts import SEPARATE_EXPERTS, read_experts, read_router, with_experts
from meshwright.models.decoder.hub_rope import Rope, merged, read_rotary, ropes_by_layer_type, spelled_by_layer_type
from meshwright.models.hub_keys import Keys
from meshwright.nn.rotary import Rotary

_DEFAULTS = Sizes(50304, 2048, 4096, 11008, 32, 32, 0, 0)
_OLMO3_THETA = 500_000.0


def _olmo(
    keys: Keys, sizes: Sizes, windows: Sequence[int | None], rotaries: Sequence[Rotary] | None = None
) -> DecoderConfig:
    bias = keys.switch("attention_bias", False)
    attention: Any = {
        "query_key_value_bias": bias,
        "output_bias": bias,
        "query_key_norm": True,
        "norm_across_heads": True,
    }
    config = llama_like(keys, sizes, windows, rotaries=rotaries, epsilon=1e-5, **attention)
    return with_layers(config, arrangement="output_norms")


def _read_olmo2(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, _DEFAULTS)
    return _olmo(keys, sizes, [None] * sizes.num_layers)


def _read_olmoe(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(50304, 4096, 2048, 2048, 16, 16, 0, 0))
    keys.require(clip_qkv=None)
    router = read_router(keys, 64, 8, loss_weight=0.01, renormalise=keys.switch("norm_topk_prob", False))
    dense = with_layers(_olmo(keys, sizes, [None] * sizes.num_layers), arrangement="sequential")
    return with_experts(dense, read_experts(keys, router, sizes.mlp_size))


def _olmo3_ropes(keys: Keys) -> tuple[Rope, Rope]:
    listed = (keys.read("rope_parameters", None, Rope | None) or {}).get("sliding_attention") or {}
    full, _ = ropes_by_layer_type(keys, None, rope_theta=_OLMO3_THETA)
    return full, merged(keys, {}, listed, rope_theta=_OLMO3_THETA)


def _read_olmo3(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, _DEFAULTS)
    full, sliding = (read_rotary(keys, rope, sizes.head_dim, sizes.max_positions) for rope in _olmo3_ropes(keys))
    slides = [(layer + 1) % 4 != 0 for layer in range(sizes.num_layers)]
    windows = read_windows(keys, keys.optional_count("sliding_window", 4096), slides)
    return _olmo(keys, sizes, windows, [sliding if window else full for window in windows])


def _exported_olmo3(keys: Keys) -> dict[str, Any]:
    return spelled_by_layer_type(*_olmo3_ropes(keys))


OLMO2 = dataclasses.replace(
    LLAMA,
    models="OLMo 2",
    notes="Norms after the sublayers; QK normalisation",
    class_name="Olmo2ForCausalLM",
    read_config=_read_olmo2,
    block={
        **LLAMA.block,
        "post_attention_layernorm": "attention_output_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
OLMO3 = dataclasses.replace(
    OLMO2,
    models="OLMo 3",
    notes="As OLMo 2, with local and global attention",
    class_name="Olmo3ForCausalLM",
    read_config=_read_olmo3,
    exported_keys=_exported_olmo3,
)
OLMOE = dataclasses.replace(
    LLAMA,
    models="OLMoE",
    notes="Experts",
    class_name="OlmoeForCausalLM",
    read_config=_read_olmoe,
    block={**LLAMA.block, **SEPARATE_EXPERTS},
)
