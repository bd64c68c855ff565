"""GPT-2: learned positions, layer norms, and biases everywhere."""

from typing import Any

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.families.llama import Sizes
from meshwright.models.decoder.hub_family import QUERY_KEY_VALUE, HubFamily
from meshwright.models.hub_keys import Keys
from meshwright.nn.attention import Attention
from meshwright.nn.mlp import Mlp


def read_gpt_sizes(keys: Keys, vocab_size: int, max_positions: int, width: int, depth: int, heads: int) -> Sizes:
    """The arguments are defaults. transformers also takes other families' names for these keys, and lets them win."""
    width = keys.count("hidden_size", keys.count("n_embd", width))
    heads = keys.count("num_attention_heads", keys.count("n_head", heads))
    keys.ignore("n_ctx", "reorder_and_upcast_attn")
    return Sizes(
        vocab_size=keys.count("vocab_size", vocab_size),
        max_positions=keys.count("max_position_embeddings", keys.count("n_positions", max_positions)),
        hidden_size=width,
        mlp_size=keys.optional_count("n_inner") or 4 * width,
        num_layers=keys.depth("num_hidden_layers", keys.depth("n_layer", depth)),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=keys.head_dim(width, heads),
    )


def gpt_like(keys: Keys, sizes: Sizes, attention: Attention, arrangement: Any, **options: Any) -> DecoderConfig:
    mlp = Mlp(size=sizes.mlp_size, activation=keys.activation("activation_function", "gelu_new"), bias=True)
    return DecoderConfig(
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_positions,
        hidden_size=sizes.hidden_size,
        layers=(LayerSpec(attention, mlp, arrangement),) * sizes.num_layers,
        norm="layer",
        norm_bias=True,
        norm_epsilon=keys.number("layer_norm_epsilon", 1e-5),
        init_std=keys.number("initializer_range", 0.02),
        **options,
    )


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_gpt_sizes(keys, vocab_size=50257, max_positions=1024, width=768, depth=12, heads=12)
    keys.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    attention = sizes.attention(query_key_value_bias=True, output_bias=True)
    tied_head = keys.switch("tie_word_embeddings", True)
    return gpt_like(keys, sizes, attention, "sequential", learned_positions=True, tied_head=tied_head)


GPT2 = HubFamily(
    models="GPT-2",
    notes="Learned position embeddings",
    class_name="GPT2LMHeadModel",
    read_config=_read_config,
    block={
        "ln_1": "attention_norm",
        "attn.c_attn": QUERY_KEY_VALUE,
        "attn.c_proj": "attention.output",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp.up",
        "mlp.c_proj": "mlp.down",
    },
    root="transformer",
    layers="h",
    embedding="wte",
    final_norm="ln_f",
    transposed=False,
)
