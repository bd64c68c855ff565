"""DeepSeek-V3: latent attention, and experts that are chosen within the best groups."""

import dataclasses
import math

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.glm import GLM4_MOE
from meshwright.models.decoder.families.llama import Sizes, llama_like, read_sizes, with_layers
from meshwright.models.decoder.hub_experts import with_deepseek_experts
from meshwright.models.decoder.hub_rope import read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys
from meshwright.nn.latent import LatentAttention


def _attention(keys: Keys, sizes: Sizes) -> LatentAttention:
    turned = keys.count("qk_rope_head_dim", 64)
    key_dim = keys.count("qk_nope_head_dim", 128)
    keys.require(head_dim=turned, qk_head_dim=key_dim + turned, num_key_value_heads=sizes.num_heads)
    if turned % 2:
        raise keys.error(f"qk_rope_head_dim is {turned}, and should be even")
    rope = whole_head_rope(keys)
    rotary = read_rotary(keys, rope, turned, sizes.max_positions)
    sharpening = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(rotary.factor, 1))  # YaRN's, on all features.
    return LatentAttention(
        num_heads=sizes.num_heads,
        query_rank=keys.optional_count("q_lora_rank", 1536),
        latent_rank=keys.count("kv_lora_rank", 512),
        key_dim=key_dim,
        value_dim=keys.count("v_head_dim", 128),
        rotary=dataclasses.replace(rotary, interleaved=keys.switch("rope_interleave", True)),
        scale=(key_dim + turned) ** -0.5 * sharpening**2,
        bias=keys.switch("attention_bias", False),
    )


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(129280, 4096, 7168, 18432, 61, 128, 0, 64))
    nothing = [None] * sizes.num_layers
    dense = with_layers(llama_like(keys, sizes, nothing, rotaries=nothing), mixer=_attention(keys, sizes))
    return with_deepseek_experts(keys, dense, count=256, size=2048, scale=2.5, groups=(8, 4), num_dense=3)


DEEPSEEK_V3 = dataclasses.replace(
    GLM4_MOE,
    models="DeepSeek-V3 and R1",
    notes="Experts with a selection bias; latent attention",
    class_name="DeepseekV3ForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(whole_head_rope(keys)) | {"num_nextn_predict_layers": 0},
    block={
        **{theirs: ours for theirs, ours in GLM4_MOE.block.items() if not theirs.startswith("self_attn.")},
        "self_attn.q_a_proj": "attention.query_latent",
        "self_attn.q_a_layernorm": "attention.query_norm",
        "self_attn.q_b_proj": "attention.query_from_latent",
        "self_attn.q_proj": "attention.query",
        "self_attn.kv_a_proj_with_mqa": "attention.latent",
        "self_attn.kv_a_layernorm": "attention.latent_norm",
        "self_attn.kv_b_proj": "attention.key attention.value",
        "self_attn.o_proj": "attention.output",
    },
    fused_by_head=("self_attn.kv_b_proj",),
)
