"""Gemma 4: wider heads in the layers that see everything, and normalised values.

The small models add per-layer embeddings, and their later layers borrow earlier ones' keys. One model has experts.
"""

import dataclasses
from typing import Any

from pydantic import NonNegativeInt

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.families.gemma import GEMMA2
from meshwright.models.decoder.families.llama import Sizes, read_layer_types, read_sizes
from meshwright.models.decoder.hub_experts import read_router
from meshwright.models.decoder.hub_family import fused_experts
from meshwright.models.decoder.hub_rope import Rope, read_rotary
from meshwright.models.hub_keys import Keys
from meshwright.nn.attention import Attention
from meshwright.nn.experts import Experts, ExpertsBesideMlp
from meshwright.nn.layer_inputs import LayerInputSpec
from meshwright.nn.mlp import Mlp

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _attentions(keys: Keys, sizes: Sizes) -> list[Attention]:
    usual = [(layer + 1) % 6 != 0 for layer in range(sizes.num_layers)]
    slides = [*read_layer_types(keys, "sliding_attention", usual)[:-1], False]
    ropes = _ROPES | (keys.read("rope_parameters", None, dict[str, Rope] | None) or {})
    keys_as_values = keys.switch("attention_k_eq_v", False)
    bias = keys.switch("attention_bias", False)
    window = keys.count("sliding_window", 512)

    # The published configs give the sizes of the layers without a window. transformers lists them by layer.
    of_full = {"head_dim": keys.count("global_head_dim", 512)}
    if (num_kv_heads := keys.optional_count("num_global_key_value_heads")) and keys_as_values:
        of_full["num_key_value_heads"] = num_kv_heads
    by_layer = {layer: of_full for layer, each in enumerate(slides) if not each}
    by_layer = keys.read("per_layer_config", by_layer, dict[int, dict[str, Any]] | None) or {}

    def attention(layer: int) -> Attention:
        own = Keys(by_layer.get(layer, {}), f"{keys.place}, per_layer_config")
        head_dim = own.count("head_dim", sizes.head_dim)
        num_kv_heads = own.count("num_key_value_heads", sizes.num_kv_heads)
        own.close()
        rope = ropes["sliding_attention" if slides[layer] else "full_attention"]
        partial = rope.get("rope_type") == "proportional"
        return sizes._replace(head_dim=head_dim, num_kv_heads=num_kv_heads).attention(
            scale=1.0,
            window=window if slides[layer] else None,
            rotary=read_rotary(keys, rope, head_dim, sizes.max_positions, partial),
            query_key_norm=True,
            value_norm=True,
            keys_as_values=keys_as_values and not slides[layer],
            query_key_value_bias=bias,
            output_bias=bias,
        )

    return list(map(attention, range(sizes.num_layers)))


def _lenders(keys: Keys, attentions: list[Attention]) -> dict[int, int]:
    """For each of the last layers, the latest of its own kind before them all."""
    first = len(attentions) - keys.read("num_kv_shared_layers", 0, NonNegativeInt)
    latest = {each.window: layer for layer, each in enumerate(attentions[: max(first, 0)])}
    if any(each.window not in latest for each in attentions):
        raise keys.error("num_kv_shared_layers leaves some layers none of their kind to borrow from")
    return {layer: latest[attentions[layer].window] for layer in range(first, len(attentions))}


def _experts(keys: Keys, mlp: Mlp) -> Experts | None:
    if not keys.switch("enable_moe_block", False):
        keys.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
        return None
    router = read_router(keys, keys.count("num_experts", 0), keys.count("top_k_experts", 0), loss_weight=0.0)
    return Experts(router=router, size=keys.count("moe_intermediate_size", 0), activation=mlp.activation)


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(262144, 131072, 2304, 9216, 30, 8, 4, 256))
    if keys.read("use_bidirectional_attention", None, str | None) not in (None, "vision"):
        raise keys.error("attention that looks ahead (use_bidirectional_attention) is not supported")
    attentions = _attentions(keys, sizes)
    lenders = _lenders(keys, attentions)
    mlp = Mlp(size=sizes.mlp_size, activation=keys.activation("hidden_activation", "gelu_pytorch_tanh"), gated=True)
    borrowers_mlp = dataclasses.replace(mlp, size=mlp.size * (2 if keys.switch("use_double_wide_mlp", False) else 1))
    experts = _experts(keys, mlp)
    input_size = keys.read("hidden_size_per_layer_input", 256, NonNegativeInt | None)
    if keys.count("vocab_size_per_layer_input", 262144) != sizes.vocab_size and input_size:
        raise keys.error("vocab_size_per_layer_input should equal vocab_size")

    def spec(layer: int) -> LayerSpec:
        sharing: Any = "borrows" if layer in lenders else "lends" if layer in lenders.values() else None
        own_mlp = borrowers_mlp if layer in lenders else mlp
        return LayerSpec(
            dataclasses.replace(attentions[layer], sharing=sharing),
            ExpertsBesideMlp(own_mlp, experts) if experts else own_mlp,
            "sandwich",
            keys_from=lenders.get(layer),
            own_input=LayerInputSpec(input_size, mlp.activation) if input_size else None,
            scaled_output=True,
        )

    return DecoderConfig(
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_positions,
        hidden_size=sizes.hidden_size,
        layers=tuple(map(spec, range(sizes.num_layers))),
        norm="rms",
        norm_epsilon=keys.number("rms_norm_eps", 1e-6),
        embedding_scale=sizes.hidden_size**0.5,
        tied_head=keys.switch("tie_word_embeddings", True),
        logit_soft_cap=keys.optional_number("final_logit_softcapping"),
        init_std=keys.number("initializer_range", 0.02),
    )


def _unused_projections(config: DecoderConfig) -> str:
    """The published checkpoints have keys and values for the layers that borrow them."""
    borrowers = "|".join(str(index) for index, layer in enumerate(config.layers) if layer.keys_from is not None)
    return rf"layers\.({borrowers})\.self_attn\.[kv]_(proj|norm)\..*"


GEMMA4 = dataclasses.replace(
    GEMMA2,
    models="Gemma 4",
    notes="Per-layer embeddings and shared keys in E2B and E4B; experts in 26B-A4B",
    class_name="Gemma4ForCausalLM",
    read_config=_read_config,
    exported_keys=None,  # transformers 4 does not have it.
    block={
        **GEMMA2.block,
        "per_layer_input_gate": "own_input.opening",
        "per_layer_projection": "own_input.projection",
        "post_per_layer_input_norm": "own_input.norm",
        "router.proj": "mlp.router",
        "post_feedforward_layernorm_1": "mlp.output_norm",
        "pre_feedforward_layernorm_2": "mlp.experts_norm",
        "post_feedforward_layernorm_2": "mlp.experts_output_norm",
    },
    parameters={
        **fused_experts("experts"),
        "pre_feedforward_layernorm.weight": "mlp.norm.weight",
        "router.scale": "mlp.router_scale",
        "router.per_expert_scale": "mlp.expert_scales",
        "layer_scalar": "output_scale",
    },
    before_layers={
        "embed_tokens_per_layer.weight": "layer_inputs.embedding",
        "per_layer_model_projection.weight": "layer_inputs.projection.weight",
        "per_layer_projection_norm.weight": "layer_inputs.norm.weight",
    },
    experts_module="experts",
    unread=_unused_projections,
)
