"""GPT-NeoX and Pythia: attention and the MLP side by side, and rotary positions on part of each head."""

from typing import Any

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.hub_family import QUERY_KEY_VALUE, HubFamily
from meshwright.models.decoder.hub_rope import Rope, both_as_written, merged, read_rotary, spelled_both_ways
from meshwright.models.hub_keys import Keys
from meshwright.nn.attention import Attention
from meshwright.nn.mlp import Mlp


def _rope(keys: Keys) -> Rope:
    old, new = both_as_written(keys)
    old["rope_theta"] = keys.optional_number("rotary_emb_base") or old["rope_theta"]
    old["partial_rotary_factor"] = keys.optional_number("rotary_pct", keys.optional_number("partial_rotary_factor"))
    return merged(keys, old, new, partial_rotary_factor=0.25)


def _read_config(keys: Keys) -> DecoderConfig:
    width = keys.count("hidden_size", 6144)
    heads = keys.count("num_attention_heads", 64)
    head_dim = keys.head_dim(width, heads)
    keys.require(head_dim=head_dim)
    max_positions = keys.count("max_position_embeddings", 2048)
    bias = keys.switch("attention_bias", True)
    attention = Attention(
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        rotary=read_rotary(keys, _rope(keys), head_dim, max_positions, partial=True),
        query_key_value_bias=bias,
        output_bias=bias,
    )
    mlp = Mlp(size=keys.count("intermediate_size", 24576), activation=keys.activation("hidden_act", "gelu"), bias=True)
    layer = LayerSpec(attention, mlp, "parallel" if keys.switch("use_parallel_residual", True) else "sequential")
    return DecoderConfig(
        vocab_size=keys.count("vocab_size", 50432),
        max_positions=max_positions,
        hidden_size=width,
        layers=(layer,) * keys.depth("num_hidden_layers", 44),
        norm="layer",
        norm_bias=True,
        norm_epsilon=keys.number("layer_norm_eps", 1e-5),
        tied_head=keys.switch("tie_word_embeddings", False),
        init_std=keys.number("initializer_range", 0.02),
    )


def _exported_keys(keys: Keys) -> dict[str, Any]:
    rope = _rope(keys)
    older = {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    return spelled_both_ways(rope) | older


GPT_NEOX = HubFamily(
    models="GPT-NeoX, Pythia",
    notes="Attention and MLP in parallel or in sequence",
    class_name="GPTNeoXForCausalLM",
    read_config=_read_config,
    exported_keys=_exported_keys,
    block={
        "input_layernorm": "attention_norm",
        "attention.query_key_value": QUERY_KEY_VALUE,
        "attention.dense": "attention.output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.dense_h_to_4h": "mlp.up",
        "mlp.dense_4h_to_h": "mlp.down",
    },
    root="gpt_neox",
    embedding="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    fused_by_head=("attention.query_key_value",),
)
