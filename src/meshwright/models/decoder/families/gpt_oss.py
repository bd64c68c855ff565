"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clipped gate."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows
from meshwright.models.decoder.hub_experts import read_experts, read_router, with_experts
from meshwright.models.decoder.hub_family import fused_experts
from meshwright.models.decoder.hub_rope import Rope, read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys

_STRETCHED = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _rope(keys: Keys) -> Rope:
    is_given = keys.values.get("rope_parameters") or keys.values.get("rope_scaling")
    return whole_head_rope(keys, rope_theta=150_000.0, **({} if is_given else _STRETCHED))


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(201088, 131072, 2880, 2880, 36, 64, 8, 64))
    slides = [layer % 2 == 0 for layer in range(sizes.num_layers)]
    bias = keys.switch("attention_bias", True)
    dense = llama_like(
        keys,
        sizes,
        read_windows(keys, keys.optional_count("sliding_window", 128), slides),
        rotaries=[read_rotary(keys, _rope(keys), sizes.head_dim, sizes.max_positions)] * sizes.num_layers,
        epsilon=1e-5,
        query_key_value_bias=bias,
        output_bias=bias,
        sinks=True,
    )
    router = read_router(keys, 128, 4, bias=True)
    keys.expect(experts_per_token=router.num_chosen, initial_context_length=4096)
    gating = keys.number("swiglu_alpha", 1.702), keys.number("swiglu_limit", 7.0)
    return with_experts(dense, read_experts(keys, router, sizes.mlp_size, bias=True, clipped_gating=gating))


GPT_OSS = dataclasses.replace(
    LLAMA,
    models="gpt-oss",
    notes="Experts; attention sinks",
    class_name="GptOssForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(_rope(keys)),
    block={**LLAMA.block, "mlp.router": "mlp.router"},
    parameters={
        **fused_experts("mlp.experts"),
        "mlp.experts.gate_up_proj_bias": "mlp.expert_gate.bias mlp.expert_up.bias",
        "mlp.experts.down_proj_bias": "mlp.expert_down.bias",
        "self_attn.sinks": "attention.sinks",
    },
    untransposed=tuple(fused_experts("mlp.experts")),
    fused_by_head=("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"),
)
