"""Llama: RMS norms, rotary positions, grouped queries and a gated MLP. Most later families start from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.hub_family import HubFamily
from meshwright.models.decoder.hub_rope import read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys
from meshwright.nn.attention import Attention
from meshwright.nn.mlp import Mlp
from meshwright.nn.rotary import Rotary
from meshwright.nn.sublayers import Mixer


class Sizes(NamedTuple):
    vocab_size: int
    max_positions: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int  # Among defaults, 0 is as many as there are heads.
    head_dim: int  # Among defaults, 0 is the width over the heads.

    def attention(self, **options: Any) -> Attention:
        return Attention(num_heads=self.num_heads, num_kv_heads=self.num_kv_heads, head_dim=self.head_dim, **options)


def read_sizes(keys: Keys, defaults: Sizes) -> Sizes:
    hidden_size = keys.count("hidden_size", defaults.hidden_size)
    num_heads = keys.count("num_attention_heads", defaults.num_heads)
    keys.expect(rope_interleaved=False, use_mrope=False, mlp_bias=False)
    return Sizes(
        vocab_size=keys.count("vocab_size", defaults.vocab_size),
        max_positions=keys.count("max_position_embeddings", defaults.max_positions),
        hidden_size=hidden_size,
        mlp_size=keys.count("intermediate_size", defaults.mlp_size),
        num_layers=keys.depth("num_hidden_layers", defaults.num_layers),
        num_heads=num_heads,
        num_kv_heads=keys.optional_count("num_key_value_heads", defaults.num_kv_heads or None) or num_heads,
        head_dim=keys.optional_count("head_dim", defaults.head_dim or None) or keys.head_dim(hidden_size, num_heads),
    )


def read_windows(keys: Keys, window: int | None, sliding: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `sliding` says which layers have one, unless the config lists them."""
    return [window if slides else None for slides in read_layer_types(keys, "sliding_attention", sliding)]


def read_layer_types(keys: Keys, kind: str, usual: Sequence[bool]) -> Sequence[bool]:
    """Which layers are of this kind, and not full attention."""
    listed = keys.read("layer_types", None, list[str] | None)
    if listed is None:
        return usual
    if len(listed) != len(usual) or not set(listed) <= {"full_attention", kind}:
        raise keys.error(f"layer_types should list one of full_attention and {kind} for each of {len(usual)} layers")
    return [each == kind for each in listed]


def llama_like(
    keys: Keys,
    sizes: Sizes,
    windows: Sequence[int | None],
    mlp_bias: bool = False,
    *,
    rotaries: Sequence[Rotary | None] | None = None,
    epsilon: float = 1e-6,
    tied: bool = False,
    **attention: Any,
) -> DecoderConfig:
    """`windows` and `rotaries` are for each layer. `epsilon` and `tied` are the family's defaults."""
    rotaries = rotaries or [read_rotary(keys, whole_head_rope(keys), sizes.head_dim, sizes.max_positions)] * len(
        windows
    )
    mixers = (
        sizes.attention(window=window, rotary=rotary, **attention)
        for window, rotary in zip(windows, rotaries, strict=True)
    )
    mlp = Mlp(size=sizes.mlp_size, activation=keys.activation("hidden_act", "silu"), gated=True, bias=mlp_bias)
    return DecoderConfig(
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_positions,
        hidden_size=sizes.hidden_size,
        layers=tuple(LayerSpec(mixer, mlp) for mixer in mixers),
        norm="rms",
        norm_epsilon=keys.number("rms_norm_eps", epsilon),
        tied_head=keys.switch("tie_word_embeddings", tied),
        init_std=keys.number("initializer_range", 0.02),
    )


def with_layers(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    """With these fields changed in every layer's spec."""
    return dataclasses.replace(config, layers=tuple(dataclasses.replace(each, **changes) for each in config.layers))


def with_mixer(config: DecoderConfig, mixer: Mixer, where: Sequence[bool]) -> DecoderConfig:
    pairs = zip(config.layers, where, strict=True)
    layers = tuple(dataclasses.replace(layer, mixer=mixer) if is_there else layer for layer, is_there in pairs)
    return dataclasses.replace(config, layers=layers)


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(32000, 2048, 4096, 11008, 32, 32, 0, 0))
    bias = keys.switch("attention_bias", False)
    mlp_bias = keys.switch("mlp_bias", False)
    return llama_like(keys, sizes, [None] * sizes.num_layers, mlp_bias, query_key_value_bias=bias, output_bias=bias)


LLAMA = HubFamily(
    models="Llama, SmolLM2",
    class_name="LlamaForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(whole_head_rope(keys)),
    block={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.o_proj": "attention.output",
        "self_attn.q_norm": "attention.query_norm",
        "self_attn.k_norm": "attention.key_norm",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "mlp.gate",
        "mlp.up_proj": "mlp.up",
        "mlp.down_proj": "mlp.down",
    },
)
