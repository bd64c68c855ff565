"""LFM2: a short gated convolution in most layers, and attention in the rest."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import Sizes, llama_like, read_layer_types, read_sizes, with_mixer
from meshwright.models.decoder.hub_family import HubFamily
from meshwright.models.decoder.hub_rope import Rope, read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys
from meshwright.nn.recurrent import ShortConvolution


def _rope(keys: Keys) -> Rope:
    return whole_head_rope(keys, rope_theta=1e6)


def _mlp_size(keys: Keys, size: int) -> int:
    multiplier = keys.optional_number("block_ffn_dim_multiplier", 1.0)
    unit = keys.count("block_multiple_of", 256)
    if not keys.switch("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    return size if multiplier is None else -(-int(multiplier * size) // unit) * unit


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(65536, 128000, 2560, 12288, 32, 32, 8, 0))
    sizes = sizes._replace(mlp_size=_mlp_size(keys, keys.count("block_ff_dim", sizes.mlp_size)))
    width = sizes.hidden_size
    epsilon = keys.number("norm_eps", 1e-5)
    keys.require(hidden_act="silu")
    keys.expect(block_dim=width, conv_dim=width, conv_dim_out=width, num_heads=sizes.num_heads, block_norm_eps=epsilon)
    keys.expect(block_use_swiglu=True, use_pos_enc=True)
    keys.ignore("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init")
    rotaries = [read_rotary(keys, _rope(keys), sizes.head_dim, sizes.max_positions)] * sizes.num_layers
    config = llama_like(keys, sizes, [None] * sizes.num_layers, rotaries=rotaries, tied=True, query_key_norm=True)

    attending = keys.read("full_attn_idxs", None, list[int] | None)
    usual = [attending is not None and layer not in attending for layer in range(sizes.num_layers)]
    mixer = ShortConvolution(width=width, num_taps=keys.taps("conv_L_cache", 3), bias=keys.switch("conv_bias", False))
    config = with_mixer(config, mixer, read_layer_types(keys, "conv", usual))
    return dataclasses.replace(config, norm_epsilon=epsilon, tied_head=keys.switch("tie_embedding", config.tied_head))


LFM2 = HubFamily(
    models="LFM2 and 2.5",
    notes="Short convolutions",
    class_name="Lfm2ForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(_rope(keys)),
    final_norm="embedding_norm",
    block={
        "operator_norm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.out_proj": "attention.output",
        "self_attn.q_layernorm": "attention.query_norm",
        "self_attn.k_layernorm": "attention.key_norm",
        "ffn_norm": "mlp_norm",
        "feed_forward.w1": "mlp.gate",
        "feed_forward.w3": "mlp.up",
        "feed_forward.w2": "mlp.down",
    },
    recurrent={
        "conv.in_proj": "attention.input_gate attention.output_gate attention.value",
        "conv.conv": "attention.taps",
        "conv.out_proj": "attention.output",
    },
)
