"""Mixtral: Mistral with experts in every layer."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes
from meshwright.models.decoder.hub_experts import read_experts, read_router, with_experts
from meshwright.models.decoder.hub_rope import Rope, read_rotary, spelled_both_ways, whole_head_rope
from meshwright.models.hub_keys import Keys


def _rope(keys: Keys) -> Rope:
    return whole_head_rope(keys, rope_theta=1e6)


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(32000, 131072, 4096, 14336, 32, 32, 8, 0))
    keys.expect(router_jitter_noise=0.0)
    rotaries = [read_rotary(keys, _rope(keys), sizes.head_dim, sizes.max_positions)] * sizes.num_layers
    windows = [keys.optional_count("sliding_window")] * sizes.num_layers
    dense = llama_like(keys, sizes, windows, rotaries=rotaries, epsilon=1e-5)
    return with_experts(dense, read_experts(keys, read_router(keys, 8, 2), sizes.mlp_size))


MIXTRAL = dataclasses.replace(
    LLAMA,
    models="Mixtral",
    notes="Experts",
    class_name="MixtralForCausalLM",
    read_config=_read_config,
    exported_keys=lambda keys: spelled_both_ways(_rope(keys)),
    block={
        **LLAMA.block,
        "block_sparse_moe.gate": "mlp.router",
        "block_sparse_moe.experts.{}.w1": "mlp.expert_gate",
        "block_sparse_moe.experts.{}.w3": "mlp.expert_up",
        "block_sparse_moe.experts.{}.w2": "mlp.expert_down",
    },
)
