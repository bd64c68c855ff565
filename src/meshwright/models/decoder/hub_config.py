"""Reads a Hugging Face `config.json` into a `DecoderConfig`, and refuses what transformers would compute differently.

Defaults for absent keys are transformers' own, family by family.
"""

from collections.abc import Callable, Mapping
from typing import Any

from meshwright.errors import InputError, suggest
from meshwright.io.account import Account
from meshwright.models.decoder.config import Activation, DecoderConfig, LayerKind
from meshwright.models.decoder.hub_keys import Keys
from meshwright.models.decoder.hub_rope import read_rotary, spell_both_ways
from meshwright.nn.rotary import Rotary

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def text_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of a Gemma 3 that also reads pictures, the language model alone."""
    if values.get("model_type") != "gemma3":
        return dict(values)
    shared = ("eos_token_id", "dtype", "torch_dtype", "quantization_config")
    outer = {key: values[key] for key in shared if key in values}
    return {**values.get("text_config", {}), **outer, "model_type": "gemma3_text"}


def read_config(values: Mapping[str, Any], place: str, account: Account | None = None) -> DecoderConfig:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in _READERS:
        raise InputError(
            f"{place}: the architecture {family!r} is not supported.",
            f"Use a model whose model_type is one of: {', '.join(_READERS)}.",
        )
    if values.get("quantization_config"):
        raise InputError(f"{place}: the weights are quantised.", "Use the unquantised release of this model.")
    keys = Keys(values, place, account)
    config = _READERS[family](keys)
    _require_plain_decoder(keys, config)
    keys.close()
    if config.num_heads % config.num_kv_heads:
        raise keys.error(f"{config.num_heads} heads cannot share {config.num_kv_heads} key heads evenly")
    for kind in config.layers:
        if kind.rotary and (kind.rotary.width % 2 or kind.rotary.width > config.head_dim):
            raise keys.error(f"a rotary width of {kind.rotary.width} is odd, or wider than a head")
    return config


def _require_plain_decoder(keys: Keys, config: DecoderConfig) -> None:
    """The keys that transformers' shared code reads for every family: its masks, caches and loader."""
    keys.require(add_cross_attention=False, is_encoder_decoder=False, tie_encoder_decoder=False, is_causal=True)
    keys.require(cross_attention_hidden_size=None, pruned_heads={}, quantization_config=None)
    keys.require(attention_chunk_size=None, per_layer_config={}, num_kv_shared_layers=0, kv_sharing_modes=None)
    keys.require(transformers_weights=None, configuration_files=None, fusion_config=None)
    if keys.family in ("gpt2", "gptj", "gpt_neox", "llama"):
        keys.require(sliding_window=None)
    kinds = [_LAYER_TYPES[kind.window is not None] for kind in config.layers]
    if not keys.family.startswith(("qwen", "gemma")):  # Those have read it.
        keys.require(layer_types=kinds)


def exported_config(values: Mapping[str, Any], config: DecoderConfig, dtype: str) -> dict[str, Any]:
    """A config that transformers 4 and 5 both read as `config`."""
    family = values["model_type"]
    result = {**values, "architectures": [_CLASSES[family]], "dtype": dtype, "torch_dtype": dtype}
    result.update(vocab_size=config.vocab_size, tie_word_embeddings=config.tied_head)
    if family not in ("gpt2", "gptj"):
        result.update(spell_both_ways(Keys(values, "config.json")))
    return result


def _activation(keys: Keys, key: str, default: str) -> Activation:
    name = keys.text(key, default)
    if name not in _ACTIVATIONS:
        raise InputError(f"{keys.place}: the activation {name!r} is not supported.", suggest(name, _ACTIVATIONS))
    return _ACTIVATIONS[name]


def _head_dim(keys: Keys, hidden_size: int, num_heads: int) -> int:
    if hidden_size % num_heads:
        raise keys.error(f"a width of {hidden_size} does not divide into {num_heads} heads")
    return hidden_size // num_heads


def _gpt(keys: Keys) -> DecoderConfig:
    is_gptj = keys.family == "gptj"
    vocab, positions, width, depth, heads = (50400, 2048, 4096, 28, 16) if is_gptj else (50257, 1024, 768, 12, 12)
    # transformers also takes other families' names for these four, and lets them win.
    width = keys.count("hidden_size", keys.count("n_embd", width))
    heads = keys.count("num_attention_heads", keys.count("n_head", heads))
    positions = keys.count("max_position_embeddings", keys.count("n_positions", positions))
    depth = keys.depth("num_hidden_layers", keys.depth("n_layer", depth))
    head_dim = _head_dim(keys, width, heads)
    keys.ignore("n_ctx", "reorder_and_upcast_attn")
    rotary = None
    if is_gptj:
        keys.expect(rotary=True, scale_attn_weights=True)
        rotary = Rotary(keys.optional_count("rotary_dim", 64) or width, interleaved=True)
    else:
        keys.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    return DecoderConfig(
        vocab_size=keys.count("vocab_size", vocab),
        max_positions=positions,
        hidden_size=width,
        mlp_size=keys.optional_count("n_inner") or 4 * width,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        layers=(LayerKind(rotary=rotary),) * depth,
        norm="layer",
        norm_bias=True,
        norm_epsilon=keys.number("layer_norm_epsilon", 1e-5),
        activation=_activation(keys, "activation_function", "gelu_new"),
        attention_scale=head_dim**-0.5,
        block="parallel_shared_norm" if is_gptj else "sequential",
        learned_positions=not is_gptj,
        query_key_value_bias=not is_gptj,
        attention_output_bias=not is_gptj,
        mlp_bias=True,
        head_bias=is_gptj,
        tied_head=keys.switch("tie_word_embeddings", not is_gptj),
        init_std=keys.number("initializer_range", 0.02),
    )


def _gpt_neox(keys: Keys) -> DecoderConfig:
    width, heads = keys.count("hidden_size", 6144), keys.count("num_attention_heads", 64)
    head_dim = _head_dim(keys, width, heads)
    keys.require(head_dim=head_dim)
    positions, bias = keys.count("max_position_embeddings", 2048), keys.switch("attention_bias", True)
    return DecoderConfig(
        vocab_size=keys.count("vocab_size", 50432),
        max_positions=positions,
        hidden_size=width,
        mlp_size=keys.count("intermediate_size", 24576),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        layers=(LayerKind(rotary=read_rotary(keys, head_dim, positions)),) * keys.depth("num_hidden_layers", 44),
        norm="layer",
        norm_bias=True,
        norm_epsilon=keys.number("layer_norm_eps", 1e-5),
        activation=_activation(keys, "hidden_act", "gelu"),
        attention_scale=head_dim**-0.5,
        block="parallel" if keys.switch("use_parallel_residual", True) else "sequential",
        query_key_value_bias=bias,
        attention_output_bias=bias,
        mlp_bias=True,
        tied_head=keys.switch("tie_word_embeddings", False),
        init_std=keys.number("initializer_range", 0.02),
    )


# vocabulary, positions, width, MLP width, layers, heads, key heads, head width
_LLAMA_LIKE_DEFAULTS: Mapping[str, tuple[int, int, int, int, int, int, int | None, int | None]] = {
    "llama": (32000, 2048, 4096, 11008, 32, 32, None, None),
    "mistral": (32000, 131072, 4096, 14336, 32, 32, 8, None),
    "qwen2": (151936, 32768, 4096, 22016, 32, 32, 32, None),
    "qwen3": (151936, 32768, 4096, 22016, 32, 32, 32, 128),
    "gemma2": (256000, 8192, 2304, 9216, 26, 8, 4, 256),
    "gemma3_text": (262208, 131072, 2304, 9216, 26, 8, 4, 256),
}


def _llama_like(keys: Keys) -> DecoderConfig:
    family = keys.family
    vocab, positions, width, mlp, depth, heads, kv_heads, head_dim = _LLAMA_LIKE_DEFAULTS[family]
    width, heads = keys.count("hidden_size", width), keys.count("num_attention_heads", heads)
    head_dim = keys.optional_count("head_dim", head_dim) or _head_dim(keys, width, heads)
    positions = keys.count("max_position_embeddings", positions)
    is_gemma = family.startswith("gemma")
    keys.expect(rope_interleaved=False, use_mrope=False, mlp_bias=False, attention_bias=family == "qwen2")
    bias = family not in ("mistral", "qwen2") and keys.switch("attention_bias", False)
    if is_gemma:
        keys.require(use_bidirectional_attention=False)
        keys.ignore("hidden_act")  # transformers reads only hidden_activation.
    if family == "gemma3_text":
        keys.require(attn_logit_softcapping=None)  # transformers would read it and not apply it.
    rotaries = [read_rotary(keys, head_dim, positions, kind) for kind in _LAYER_TYPES]
    windows = _windows(keys, keys.depth("num_hidden_layers", depth))
    return DecoderConfig(
        vocab_size=keys.count("vocab_size", vocab),
        max_positions=positions,
        hidden_size=width,
        mlp_size=keys.count("intermediate_size", mlp),
        num_heads=heads,
        num_kv_heads=keys.optional_count("num_key_value_heads", kv_heads) or heads,
        head_dim=head_dim,
        layers=tuple(LayerKind(window, rotaries[window is not None]) for window in windows),
        norm="rms_from_zero" if is_gemma else "rms",
        norm_epsilon=keys.number("rms_norm_eps", 1e-6),
        activation=_activation(
            keys, *(("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu"))
        ),
        attention_scale=(keys.number("query_pre_attn_scalar", 256) if is_gemma else head_dim) ** -0.5,
        block="sandwich" if is_gemma else "sequential",
        gated_mlp=True,
        query_key_norm=family in ("qwen3", "gemma3_text"),
        query_key_value_bias=bias or family == "qwen2",
        attention_output_bias=bias,
        mlp_bias=family == "llama" and keys.switch("mlp_bias", False),
        tied_head=keys.switch("tie_word_embeddings", is_gemma),
        embedding_scale=width**0.5 if is_gemma else 1.0,
        attention_soft_cap=keys.optional_number("attn_logit_softcapping", 50.0) if family == "gemma2" else None,
        logit_soft_cap=keys.optional_number("final_logit_softcapping", 30.0 if family == "gemma2" else None)
        if is_gemma
        else None,
        init_std=keys.number("initializer_range", 0.02),
    )


def _windows(keys: Keys, depth: int) -> list[int | None]:
    if keys.family == "llama":
        return [None] * depth
    window = keys.optional_count("sliding_window", 4096)
    if keys.family == "mistral":
        return [window] * depth
    if keys.family.startswith("qwen"):
        first = keys.read("max_window_layers", 28, int | None) or 0
        window = window if keys.switch("use_sliding_window", False) else None
        sliding = [index >= first for index in range(depth)]
    else:
        period = 2 if keys.family == "gemma2" else keys.count("sliding_window_pattern", 6)
        sliding = [(index + 1) % period != 0 for index in range(depth)]
    listed = keys.read("layer_types", None, list[str] | None)
    if listed is not None:
        if len(listed) != depth or not set(listed) <= set(_LAYER_TYPES):
            raise keys.error(f"layer_types should list one of {' and '.join(_LAYER_TYPES)} for each of {depth} layers")
        sliding = [kind == "sliding_attention" for kind in listed]
    return [window if each else None for each in sliding]


_READERS: Mapping[str, Callable[[Keys], DecoderConfig]] = {
    "gpt2": _gpt,
    "gptj": _gpt,
    "gpt_neox": _gpt_neox,
    **dict.fromkeys(_LLAMA_LIKE_DEFAULTS, _llama_like),
}
_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "gptj": "GPTJForCausalLM",
    "gpt_neox": "GPTNeoXForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
