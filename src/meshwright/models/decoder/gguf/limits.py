"""Refuses a model that llama.cpp would compute differently, and says where it only comes close."""

from collections.abc import Iterator

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.gguf.architectures import Architecture, Bias, period_of, sliding_layers, unsupported
from meshwright.nn.attention import Attention
from meshwright.nn.experts import Experts, ExpertsBesideMlp
from meshwright.nn.latent import LatentAttention
from meshwright.nn.mlp import Mlp
from meshwright.nn.recurrent import GatedDeltaNet, ShortConvolution

_MOST_EXPERTS = 512
_CLIPPED_GATING = (1.702, 7.0)
_LATENT_EPSILON = 1e-6
_DEEPSEEK_LITE_DEPTHS = (26, 27)  # llama.cpp takes a model of such a depth for DeepSeek-V2-Lite.


def check(architecture: Architecture, config: DecoderConfig) -> None:
    for differences in (_layers, _biases, _attention, _windows, _experts, _recurrence):
        if difference := next(differences(architecture, config), None):
            raise unsupported(architecture, difference)


def approximations(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    """Differences that published models have, and that llama.cpp runs them with."""
    if "gelu" in _activations(config):
        yield "llama.cpp has only GELU's tanh approximation, so its logits will differ slightly from this model's."
    if isinstance(config.layers[0].mixer, LatentAttention) and config.norm_epsilon != _LATENT_EPSILON:
        yield (
            f"llama.cpp normalises latent vectors with an epsilon of {config.norm_epsilon:g}, "
            f"and this model with {_LATENT_EPSILON:g}, so its logits will differ slightly."
        )
    if (length := context_length(architecture, config)) < config.max_positions:
        yield (
            f"llama.cpp's {architecture.name} has no sliding window, "
            f"so the file's context is this model's window of {length:,} tokens."
        )


def context_length(architecture: Architecture, config: DecoderConfig) -> int:
    """A window that llama.cpp lacks changes nothing in a text that fits inside it."""
    if config.window and architecture.windows == "never":
        return min(config.window, config.max_positions)
    return config.max_positions


def _activations(config: DecoderConfig) -> set[str]:
    parts = (part.mlp if isinstance(part, ExpertsBesideMlp) else part for part in config.sublayers)
    return {part.activation for part in parts if isinstance(part, Mlp | Experts | GatedDeltaNet)}


def _layers(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    for activation in _activations(config):
        if ("gelu_tanh" if activation == "gelu" else activation) != architecture.activation:
            yield f"always has the activation {architecture.activation}, and this model has {activation}"
    if architecture.head == "tied" and not config.tied_head:
        yield "always ties the head to the embedding, and this model has a head of its own"
    if architecture.name == "gemma2" and not (config.logit_soft_cap and config.attentions[0].soft_cap):
        yield "always soft-caps the attention scores and the logits, and this model does not"


def _biases(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    for part in config.sublayers:
        present: dict[Bias, bool] = {}
        if isinstance(part, Attention):
            present = {"query, key and value": part.query_key_value_bias, "attention output": part.output_bias}
        elif isinstance(part, LatentAttention):
            present = {"attention output": part.bias}
        elif isinstance(part, ShortConvolution):
            present = {"convolution": part.bias}
        elif isinstance(part, Mlp):
            present = {"MLP": part.bias}
        for place, has_bias in present.items():
            if has_bias and place not in architecture.biases:
                yield f"has no bias on the {place}, and this model has one"
            if architecture.needs_biases and not has_bias:
                yield f"needs a bias on the {place}, and this model has none"


def _attention(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    first = config.layers[0].mixer
    if isinstance(first, LatentAttention):
        if first.query_rank and config.num_layers in _DEEPSEEK_LITE_DEPTHS:
            yield f"has no q_lora_rank in a model of {config.num_layers} layers, and this model has one"
        return
    if not config.attentions:
        yield "needs a layer with attention, and this model has none"

    for attention in config.attentions:
        width = attention.num_heads * attention.head_dim
        if architecture.heads_fill_width and width != config.hidden_size:
            yield f"needs heads that add up to the model's width of {config.hidden_size}, and these add up to {width}"
        if architecture.name == "olmoe" and attention.num_kv_heads != attention.num_heads:
            yield "has no grouped queries, and this model has them"
        if architecture.name == "phi2" and attention.query_key_norm:
            yield "has no QK normalisation, and this model has it"
    if architecture.name == "smollm3" and period_of([bool(each.rotary) for each in config.attentions], 4) != 4:
        yield "leaves RoPE out of every fourth layer, and this model has another pattern"


def _windows(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    if architecture.windows == "always" and not config.window:
        yield "needs a layer with a sliding window, and this model has none"
    if architecture.window_period and not period_of(sliding_layers(config), architecture.window_period):
        yield "needs the layers without a window at regular intervals, and this model has another pattern"
    head_dims = {each.window: each.head_dim for each in config.attentions}
    if any(each.head_dim != head_dims[each.window] for each in config.attentions):
        yield "has one head size for the layers with a window and one for the others, and this model has more"

    lenders = {index: layer.keys_from for index, layer in enumerate(config.layers) if layer.keys_from is not None}
    sliding = sliding_layers(config)
    for index, lender in lenders.items():
        if lender != min(lenders) - (2 if sliding[index] else 1):
            yield "shares the keys of a sliding layer and the full one right after it, and this model shares others"


def _experts(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    if architecture.experts == "everywhere" and len(config.routers) < config.num_layers:
        yield "has experts in every layer, and this model has dense layers"
    if architecture.experts == "after_dense" and not config.routers:
        yield "needs a layer with experts, and this model has none"
    if config.num_experts > _MOST_EXPERTS:
        yield f"has at most {_MOST_EXPERTS} experts, and this model has {config.num_experts:,}"
    for part in config.sublayers:
        if not isinstance(part, Experts):
            continue
        if architecture.renormalises not in (None, part.router.renormalise):
            when = "always" if architecture.renormalises else "never"
            yield f"{when} renormalises the chosen experts' shares, and this model's norm_topk_prob says otherwise"
        if part.clipped_gating not in (None, _CLIPPED_GATING):
            yield f"fixes swiglu_alpha and swiglu_limit at {_CLIPPED_GATING}, and this model has {part.clipped_gating}"


def _recurrence(architecture: Architecture, config: DecoderConfig) -> Iterator[str]:
    if not any(each.output_gate for each in config.attentions):  # Only Qwen's hybrids have one.
        return
    if not config.is_recurrent:
        yield "needs a DeltaNet layer, and this model has none"
    if not period_of([isinstance(layer.mixer, GatedDeltaNet) for layer in config.layers], 4):
        yield "needs the layers with attention at regular intervals, and this model has another pattern"
    for part in config.sublayers:
        if isinstance(part, GatedDeltaNet) and part.key_dim != part.value_dim:
            yield f"needs DeltaNet keys and values of one size, and this model has {part.key_dim} and {part.value_dim}"
