"""Gemma 2 and 3: a norm on each side of every sublayer, a scaled embedding, and windows in most layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.families.llama import LLAMA, Sizes, read_sizes, read_windows
from meshwright.models.decoder.hub_rope import (
    Rope,
    both_as_written,
    merged,
    read_rotary,
    spelled_both_ways,
    whole_head_rope,
)
from meshwright.models.hub_keys import Keys
from meshwright.nn.mlp import Mlp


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
    """For the layers that see everything, and for those with a window."""
    keys.require(partial_rotary_factor=1.0)
    old, new = both_as_written(keys)
    if not set(new) <= {"full_attention", "sliding_attention"}:
        raise keys.error("rope_parameters should have an entry for each type of layer")
    full = merged(keys, old, new.get("full_attention") or {}, rope_theta=1_000_000.0)
    old_sliding = {"rope_theta": keys.optional_number("rope_local_base_freq")}
    return full, merged(keys, old_sliding, new.get("sliding_attention") or {})


def _read_gemma3(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(262208, 131072, 2304, 9216, 26, 8, 4, 256))
    keys.require(attn_logit_softcapping=None)  # transformers would read it and not apply it.
    period = keys.count("sliding_window_pattern", 6)
    return _gemma(keys, sizes, period, *_gemma3_ropes(keys), logit_cap=None, query_key_norm=True)


def _exported_gemma3(keys: Keys) -> dict[str, Any]:
    full, sliding = _gemma3_ropes(keys)
    return spelled_both_ways(full) | {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "rope_local_base_freq": sliding["rope_theta"],
    }


def text_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of a Gemma 3 that also reads images, the language model alone. Any other config stays as it is."""
    if values.get("model_type") != "gemma3":
        return dict(values)
    shared = ("eos_token_id", "dtype", "torch_dtype", "quantization_config")
    outer = {key: values[key] for key in shared if key in values}
    return {**values.get("text_config", {}), **outer, "model_type": "gemma3_text"}


GEMMA2 = dataclasses.replace(
    LLAMA,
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
    GEMMA2, class_name="Gemma3ForCausalLM", read_config=_read_gemma3, exported_keys=_exported_gemma3
)
