"""The sizes and settings that llama.cpp reads, from a `DecoderConfig`. The keys lack the architecture's prefix."""

from collections.abc import Sequence
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.gguf.architectures import Architecture, period_of, sliding_layers
from meshwright.models.decoder.gguf.limits import context_length
from meshwright.nn.attention import Attention
from meshwright.nn.experts import Experts, ExpertsBesideMlp
from meshwright.nn.latent import LatentAttention
from meshwright.nn.mlp import Mlp
from meshwright.nn.recurrent import GatedDeltaNet, ShortConvolution

_SIGMOID_GATING = 2


def hyperparameters(architecture: Architecture, config: DecoderConfig) -> dict[str, Any]:
    """A value's Python type decides its type in the file, so a float must not be left as an int."""
    epsilon = "layer_norm_epsilon" if config.norm == "layer" else "layer_norm_rms_epsilon"
    first = config.layers[0].mixer
    values: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": context_length(architecture, config),
        "embedding_length": config.hidden_size,
        "block_count": config.num_layers,
        f"attention.{epsilon}": float(config.norm_epsilon),
        **(_latent_attention(first) if isinstance(first, LatentAttention) else _attention(config)),
        **_windows(architecture, config),
        **_recurrence(config),
        **_feed_forward(architecture, config),
        **_particulars(architecture, config),
    }
    if config.logit_soft_cap:
        values["final_logit_softcapping"] = float(config.logit_soft_cap)
    return values


def _by_layer(values: Sequence[int]) -> int | Sequence[int]:
    return values[0] if len(set(values)) == 1 else values


def _attention(config: DecoderConfig) -> dict[str, Any]:
    full = next((each for each in config.attentions if not each.window), config.attentions[0])

    def num_kv_heads(mixer: object) -> int:
        if isinstance(mixer, ShortConvolution):  # This is how llama.cpp knows LFM2's convolutions.
            return 0
        return mixer.num_kv_heads if isinstance(mixer, Attention) else full.num_kv_heads

    values: dict[str, Any] = {
        "attention.head_count": full.num_heads,
        "attention.head_count_kv": _by_layer([num_kv_heads(layer.mixer) for layer in config.layers]),
        "attention.key_length": full.head_dim,
        "attention.value_length": full.head_dim,
    }
    if full.soft_cap:
        values["attn_logit_softcapping"] = float(full.soft_cap)
    return values


def _latent_attention(attention: LatentAttention) -> dict[str, Any]:
    """llama.cpp caches the latent vector as the key and value of a single head."""
    return {
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": 1,
        "attention.key_length": attention.latent_rank + attention.rotary.width,
        "attention.value_length": attention.latent_rank,
        "attention.key_length_mla": attention.key_dim + attention.rotary.width,
        "attention.value_length_mla": attention.value_dim,
        "attention.q_lora_rank": attention.query_rank or 0,
        "attention.kv_lora_rank": attention.latent_rank,
    }


def _windows(architecture: Architecture, config: DecoderConfig) -> dict[str, Any]:
    if not config.window or architecture.windows == "never":
        return {}
    values: dict[str, Any] = {"attention.sliding_window": config.window}
    sliding = sliding_layers(config)
    if architecture.window_period is None:
        values["attention.sliding_window_pattern"] = sliding
    elif (period := period_of(sliding, architecture.window_period)) != architecture.window_period:
        values["attention.sliding_window_pattern"] = period
    return values


def _recurrence(config: DecoderConfig) -> dict[str, Any]:
    for part in config.sublayers:
        if isinstance(part, ShortConvolution):
            return {"shortconv.l_cache": part.num_taps}
        if isinstance(part, GatedDeltaNet):
            return {
                "full_attention_interval": period_of([layer.mixer == part for layer in config.layers], 4),
                "ssm.conv_kernel": part.num_taps,
                "ssm.state_size": part.key_dim,
                "ssm.group_count": part.num_key_heads,
                "ssm.time_step_rank": part.num_value_heads,
                "ssm.inner_size": part.num_value_heads * part.value_dim,
            }
    return {}


def _feed_forward(architecture: Architecture, config: DecoderConfig) -> dict[str, Any]:
    parts = [layer.feed_forward for layer in config.layers]
    mlps = [part.mlp if isinstance(part, ExpertsBesideMlp) else part for part in parts]
    dense_sizes = [each.size for each in mlps if isinstance(each, Mlp)]
    experts = parts[-1].experts if isinstance(parts[-1], ExpertsBesideMlp) else parts[-1]
    if not isinstance(experts, Experts):
        return {"feed_forward_length": _by_layer(dense_sizes)}

    router = experts.router
    values: dict[str, Any] = {
        "feed_forward_length": _by_layer(dense_sizes or [experts.size]),
        "expert_feed_forward_length": experts.size,
        "expert_count": router.num_experts,
        "expert_used_count": router.num_chosen,
    }
    if experts.shared and experts.shared_sigmoid:
        values["expert_shared_feed_forward_length"] = experts.shared.size
    elif experts.shared:
        values["expert_shared_count"] = experts.shared.size // experts.size
    if architecture.experts == "after_dense":
        values["leading_dense_block_count"] = len(dense_sizes)
    if router.scoring == "sigmoid":
        values["expert_gating_func"] = _SIGMOID_GATING
        values["expert_weights_norm"] = router.renormalise
        values["expert_weights_scale"] = float(router.scale)
    if router.num_chosen_groups < router.num_groups:
        values["expert_group_count"] = router.num_groups
        values["expert_group_used_count"] = router.num_chosen_groups
    return values


def _particulars(architecture: Architecture, config: DecoderConfig) -> dict[str, Any]:
    """The keys that a single architecture reads."""
    layer = config.layers[0]
    match architecture.name:
        case "gptneox":
            return {"use_parallel_residual": layer.arrangement == "parallel"}
        case "granite" | "granitemoe":
            return {
                "embedding_scale": float(config.embedding_scale),
                "residual_scale": float(layer.branch_scale),
                "attention.scale": float(config.attentions[0].scale or 0),
                "logit_scale": 1 / config.head_input_scale,
            }
        case "gemma4":
            sliding = next(each for each in config.attentions if each.window)
            return {
                "attention.key_length_swa": sliding.head_dim,
                "attention.value_length_swa": sliding.head_dim,
                "attention.shared_kv_layers": sum(each.keys_from is not None for each in config.layers),
                "embedding_length_per_layer_input": layer.own_input.size if layer.own_input else 0,
            }
    return {}
