"""Gemma is Llama with a scaled embedding. 2 and 3 add a norm after every sublayer, and windows in most layers."""

import dataclasses
import functools
from typing import Any

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, read_windows, with_layers
from meshwright.models.decoder.hub_rope import (
    Rope,
    read_rotary,
    ropes_by_layer_type,
    spelled_by_layer_type,
    whole_head_rope,
)
from meshwright.models.hub_keys import Keys
from meshwright.nn.mlp import Mlp


def _read_gemma1(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(256000, 8192, 3072, 24576, 28, 16, 16, 256))
    keys.require(use_bidirectional_attention=False)
    keys.expect(hidden_activation="gelu_pytorch_tanh")
    bias = keys.switch("attention_bias", False)
    activation = keys.activation("hidden_act", "gelu_pytorch_tanh")
    # The published configs say gelu, and mean its approximation.
    mlp = Mlp(size=sizes.mlp_size, activation="gelu_tanh" if activation == "gelu" else activation, gated=True)
    config = llama_like(keys, sizes, [None] * sizes.num_layers, tied=True, query_key_value_bias=bias, output_bias=bias)
    return dataclasses.replace(
        with_layers(config, feed_forward=mlp), norm="rms_from_zero", embedding_scale=sizes.hidden_size**0.5
    )


def _gemma(
    keys: Keys,
    sizes: Sizes,
    period: int,
    full_rope: Rope,
    sliding_rope: Rope,
    logit_cap: float | None,
    **attention: Any,
) -> DecoderConfig:
    """Every `period`th layer sees the whole context."""
    keys.require(use_bidirectional_attention=False)
    keys.ignore("hidden_act")  # transformers reads only hidden_activation.
    full, sliding = (read_rotary(keys, rope, sizes.head_dim, sizes.max_positions) for rope in (full_rope, sliding_rope))
    slides = [(layer + 1) % period != 0 for layer in range(sizes.num_layers)]
    windows = read_windows(keys, keys.optional_count("sliding_window", 4096), slides)
    bias = keys.switch("attention_bias", False)
    scale = keys.number("query_pre_attn_scalar", 256) ** -0.5
    mixer = functools.partial(sizes.attention, scale=scale, query_key_value_bias=bias, output_bias=bias, **attention)
    mlp = Mlp(size=sizes.mlp_size, activation=keys.activation("hidden_activation", "gelu_pytorch_tanh"), gated=True)
    return DecoderConfig(
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_positions,
        hidden_size=sizes.hidden_size,
        layers=tuple(
            LayerSpec(mixer(window=window, rotary=sliding if window else full), mlp, "sandwich") for window in windows
        ),
        norm="rms_from_zero",
        norm_epsilon=keys.number("rms_norm_eps", 1e-6),
        embedding_scale=sizes.hidden_size**0.5,
        tied_head=keys.switch("tie_word_embeddings", True),
        logit_soft_cap=keys.optional_number("final_logit_softcapping", logit_cap),
        init_std=keys.number("initializer_range", 0.02),
    )


def _read_gemma2(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(256000, 8192, 2304, 9216, 26, 8, 4, 256))
    rope = whole_head_rope(keys)
    soft_cap = keys.optional_number("attn_logit_softcapping", 50.0)
    return _gemma(keys, sizes, 2, rope, rope, logit_cap=30.0, soft_cap=soft_cap)


def _gemma3_ropes(keys: Keys) -> tuple[Rope, Rope]:
    return ropes_by_layer_type(keys, keys.optional_number("rope_local_base_freq"), rope_theta=1_000_000.0)


def _read_gemma3(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(262208, 131072, 2304, 9216, 26, 8, 4, 256))
    keys.require(attn_logit_softcapping=None)  # transformers would read it and not apply it.
    period = keys.count("sliding_window_pattern", 6)
    return _gemma(keys, sizes, period, *_gemma3_ropes(keys), logit_cap=None, query_key_norm=True)


def _exported_gemma3(keys: Keys) -> dict[str, Any]:
    full, sliding = _gemma3_ropes(keys)
    return spelled_by_layer_type(full, sliding) | {"rope_local_base_freq": sliding["rope_theta"]}


GEMMA = dataclasses.replace(LLAMA, models="Gemma", class_name="GemmaForCausalLM", read_config=_read_gemma1)
GEMMA2 = dataclasses.replace(
    LLAMA,
    models="Gemma 2",
    notes="Alternating local and global attention; soft-capping",
    class_name="Gemma2ForCausalLM",
    read_config=_read_gemma2,
    block={
        **LLAMA.block,
        "post_attention_layernorm": "attention_output_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    models="Gemma 3",
    notes="Local and global attention; QK normalisation",
    class_name="Gemma3ForCausalLM",
    read_config=_read_gemma3,
    exported_keys=_exported_gemma3,
)
