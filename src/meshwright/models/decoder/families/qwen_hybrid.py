"""Qwen3-Next and Qwen3.5: a gated DeltaNet in three layers of four, and gated attention in the fourth."""

import dataclasses
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_layer_types, read_sizes, with_mixer
from meshwright.models.decoder.families.qwen import dense_layers
from meshwright.models.decoder.hub_experts import (
    SEPARATE_EXPERTS,
    note_further_predictions,
    read_experts,
    read_router,
    shared_expert,
    with_experts,
)
from meshwright.models.decoder.hub_family import QUERY_KEY_VALUE
from meshwright.models.decoder.hub_rope import partial_rope, read_rotary, spelled_with_share
from meshwright.models.hub_keys import Keys
from meshwright.nn.experts import Experts
from meshwright.nn.mlp import Mlp
from meshwright.nn.recurrent import GatedDeltaNet
from meshwright.nn.router import Router


def _hybrid(keys: Keys, defaults: Sizes) -> DecoderConfig:
    sizes = read_sizes(keys, defaults)
    keys.expect(attn_output_gate=True, use_sliding_window=False, mamba_ssm_dtype="float32", mlp_only_layers=[])
    keys.ignore("mtp_use_dedicated_embeddings")
    note_further_predictions(keys, "mtp_num_hidden_layers")
    rope = partial_rope(keys, partial_rotary_factor=0.25)
    bias = keys.switch("attention_bias", False)
    config = llama_like(
        keys,
        sizes,
        [None] * sizes.num_layers,
        rotaries=[read_rotary(keys, rope, sizes.head_dim, sizes.max_positions, partial=True)] * sizes.num_layers,
        query_key_norm=True,
        output_gate=True,
        query_key_value_bias=bias,
        output_bias=bias,
    )
    delta_net = GatedDeltaNet(
        num_key_heads=keys.count("linear_num_key_heads", 16),
        num_value_heads=keys.count("linear_num_value_heads", 32),
        key_dim=keys.count("linear_key_head_dim", 128),
        value_dim=keys.count("linear_value_head_dim", 128),
        num_taps=keys.taps("linear_conv_kernel_dim", 4),
        activation=keys.activation("hidden_act", "silu"),
        norm_epsilon=config.norm_epsilon,
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        raise keys.error("linear_num_value_heads should be a multiple of linear_num_key_heads")
    interval = keys.count("full_attention_interval", 4)
    usual = [(layer + 1) % interval != 0 for layer in range(sizes.num_layers)]
    config = with_mixer(config, delta_net, read_layer_types(keys, "linear_attention", usual))
    return dataclasses.replace(config, norm="rms_from_zero")


def _experts(keys: Keys, router: Router) -> Experts:
    size = keys.count("shared_expert_intermediate_size", 512)
    shared = Mlp(size=size, activation=keys.activation("hidden_act", "silu"), gated=True)
    return read_experts(keys, router, keys.count("moe_intermediate_size", 512), shared=shared, shared_sigmoid=True)


def _read_next(keys: Keys) -> DecoderConfig:
    config = _hybrid(keys, Sizes(151936, 32768, 2048, 5632, 48, 16, 2, 256))
    router = read_router(keys, 512, 10, renormalise=keys.switch("norm_topk_prob", True))
    return with_experts(config, _experts(keys, router), dense_layers(keys, config.num_layers))


def _read_qwen3_5_moe(keys: Keys) -> DecoderConfig:
    config = _hybrid(keys, Sizes(248320, 32768, 2048, 512, 40, 16, 2, 256))
    return with_experts(config, _experts(keys, read_router(keys, 256, 8)))


def _exported_keys(keys: Keys) -> dict[str, Any]:
    without_further = {"mtp_num_hidden_layers": 0} if "mtp_num_hidden_layers" in keys.values else {}
    return spelled_with_share(partial_rope(keys, partial_rotary_factor=0.25)) | without_further


_DELTA_NET = {
    "linear_attn.conv1d": "attention.query_taps attention.key_taps attention.value_taps",
    "linear_attn.norm": "attention.norm",
    "linear_attn.out_proj": "attention.output",
}
QWEN3_NEXT = dataclasses.replace(
    LLAMA,
    models="Qwen3-Next",
    notes="Gated DeltaNet; experts",
    class_name="Qwen3NextForCausalLM",
    read_config=_read_next,
    exported_keys=_exported_keys,
    block={
        **LLAMA.block,
        **SEPARATE_EXPERTS,
        **shared_expert("mlp.shared_expert"),
        "mlp.shared_expert_gate": "mlp.shared_sigmoid",
        "self_attn.q_proj": "attention.query attention.output_gate",
    },
    recurrent={
        **_DELTA_NET,
        "linear_attn.in_proj_qkvz": f"{QUERY_KEY_VALUE} attention.output_gate",
        "linear_attn.in_proj_ba": "attention.strength attention.decay",
    },
    parameters={"linear_attn.A_log": "attention.log_decay_rate", "linear_attn.dt_bias": "attention.decay_bias"},
    fused_by_head=("self_attn.q_proj", "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
    unread=lambda config: r"mtp\..*",
)
QWEN3_5 = dataclasses.replace(
    QWEN3_NEXT,
    models="Qwen3.5",
    notes="Gated DeltaNet",
    class_name="Qwen3_5ForCausalLM",
    read_config=lambda keys: _hybrid(keys, Sizes(248320, 32768, 4096, 12288, 32, 16, 4, 256)),
    recurrent={
        **_DELTA_NET,
        "linear_attn.in_proj_qkv": QUERY_KEY_VALUE,
        "linear_attn.in_proj_z": "attention.output_gate",
        "linear_attn.in_proj_b": "attention.strength",
        "linear_attn.in_proj_a": "attention.decay",
    },
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    models="Qwen3.5 with experts, such as 35B-A3B",
    notes="Gated DeltaNet; experts",
    class_name="Qwen3_5MoeForCausalLM",
    read_config=_read_qwen3_5_moe,
)
