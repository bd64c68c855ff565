"""Granite: Llama with fixed multipliers on the embedding, the attention scores, the branches and the logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshwright.errors import InputError
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes, with_layers
from meshwright.models.decoder.hub_experts import read_experts, read_router, with_experts
from meshwright.models.decoder.hub_rope import spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys

_DEFAULTS = Sizes(32000, 2048, 4096, 11008, 32, 32, 0, 0)


def _granite(keys: Keys, sizes: Sizes, mlp_bias: bool, rotaries: Sequence[None] | None = None) -> DecoderConfig:
    bias = keys.switch("attention_bias", False)
    config = llama_like(
        keys,
        sizes,
        [None] * sizes.num_layers,
        mlp_bias,
        rotaries=rotaries,
        scale=keys.number("attention_multiplier", 1.0),
        query_key_value_bias=bias,
        output_bias=bias,
    )
    return dataclasses.replace(
        with_layers(config, branch_scale=keys.number("residual_multiplier", 1.0)),
        embedding_scale=keys.number("embedding_multiplier", 1.0),
        head_input_scale=1 / keys.number("logits_scaling", 1.0),
    )


def _read_granite3(keys: Keys) -> DecoderConfig:
    return _granite(keys, read_sizes(keys, _DEFAULTS), keys.switch("mlp_bias", False))


def _read_granite_moe(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, _DEFAULTS)
    experts = read_experts(keys, read_router(keys, 8, 2), sizes.mlp_size)
    return with_experts(_granite(keys, sizes, mlp_bias=False), experts)


def _read_granite4(keys: Keys) -> DecoderConfig:
    """One config class serves Granite 4's dense models, and those with Mamba layers or experts."""
    sizes = read_sizes(keys, _DEFAULTS)._replace(mlp_size=keys.count("shared_intermediate_size", 1024))
    layer_types = keys.read("layer_types", None, list[str] | None) or ["mamba"]
    has_mamba = not set(layer_types) <= {"attention", "full_attention"}
    if keys.read("num_local_experts", 8, int | None) or has_mamba:
        raise InputError(
            f"{keys.place}: this Granite 4 has {'Mamba layers' if has_mamba else 'experts'}, which are not supported.",
            "Use one without -h- in its name, such as ibm-granite/granite-4.0-350m. Granite 3's experts work too.",
        )
    keys.ignore("num_experts_per_tok", "router_aux_loss_coef", "init_method", "normalization_function")
    keys.ignore(*(key for key in keys.values if key.startswith(("mamba_", "time_step_"))))
    if keys.read("position_embedding_type", None, str | None) == "rope":
        return _granite(keys, sizes, mlp_bias=False)
    whole_head_rope(keys)  # Its keys are there, and unused.
    return _granite(keys, sizes, mlp_bias=False, rotaries=[None] * sizes.num_layers)


def _exported_granite4(keys: Keys) -> dict[str, Any]:
    """transformers 4 knows the layers only by their older name."""
    return spelled_both_ways(whole_head_rope(keys)) | {"layer_types": ["attention"] * len(keys.values["layer_types"])}


GRANITE = dataclasses.replace(LLAMA, models="Granite 3", class_name="GraniteForCausalLM", read_config=_read_granite3)
GRANITE_MOE = dataclasses.replace(
    LLAMA,
    models="Granite 3 with experts, such as 1b-a400m",
    notes="Experts",
    class_name="GraniteMoeForCausalLM",
    read_config=_read_granite_moe,
    block={
        **LLAMA.block,
        "block_sparse_moe.router.layer": "mlp.router",
        "block_sparse_moe.input_linear": "mlp.expert_gate mlp.expert_up",
        "block_sparse_moe.output_linear": "mlp.expert_down",
    },
    experts_module="block_sparse_moe.experts",
)
GRANITE4 = dataclasses.replace(
    LLAMA,
    models="Granite 4",
    notes="Only the dense models, without Mamba layers or experts",
    class_name="GraniteMoeHybridForCausalLM",
    read_config=_read_granite4,
    exported_keys=_exported_granite4,
    block={
        **{theirs: ours for theirs, ours in LLAMA.block.items() if not theirs.startswith("mlp.")},
        "shared_mlp.input_linear": "mlp.gate mlp.up",
        "shared_mlp.output_linear": "mlp.down",
    },
)
