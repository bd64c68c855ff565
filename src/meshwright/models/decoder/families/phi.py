"""Phi 1 and 2: layer norms, rotary positions on part of each head, and attention and the MLP in parallel."""

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.families.llama import Sizes, read_sizes
from meshwright.models.decoder.hub_family import HubFamily
from meshwright.models.decoder.hub_rope import partial_rope, read_rotary, spelled_with_share
from meshwright.models.hub_keys import Keys
from meshwright.nn.mlp import Mlp


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(51200, 2048, 2048, 8192, 24, 32, 0, 0))
    rope = partial_rope(keys, partial_rotary_factor=0.5)
    attention = sizes.attention(
        rotary=read_rotary(keys, rope, sizes.head_dim, sizes.max_positions, partial=True),
        query_key_norm=keys.switch("qk_layernorm", False),
        query_key_value_bias=True,
        output_bias=True,
    )
    mlp = Mlp(size=sizes.mlp_size, activation=keys.activation("hidden_act", "gelu_new"), bias=True)
    return DecoderConfig(
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_positions,
        hidden_size=sizes.hidden_size,
        layers=(LayerSpec(attention, mlp, "parallel_shared_norm"),) * sizes.num_layers,
        norm="layer",
        norm_bias=True,
        norm_epsilon=keys.number("layer_norm_eps", 1e-5),
        head_bias=True,
        tied_head=keys.switch("tie_word_embeddings", False),
        init_std=keys.number("initializer_range", 0.02),
    )


PHI = HubFamily(
    models="Phi 1, 1.5 and 2",
    notes="Attention and MLP in parallel",
    class_name="PhiForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_with_share(partial_rope(keys, partial_rotary_factor=0.5)),
    final_norm="final_layernorm",
    block={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.dense": "attention.output",
        "self_attn.q_layernorm": "attention.query_norm",
        "self_attn.k_layernorm": "attention.key_norm",
        "mlp.fc1": "mlp.up",
        "mlp.fc2": "mlp.down",
    },
)
