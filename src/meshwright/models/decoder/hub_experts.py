"""What the families with experts share: the keys that describe a router, and the names of the tensors."""

import dataclasses
from collections.abc import Collection
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.hub_keys import Keys
from meshwright.nn.experts import Experts
from meshwright.nn.mlp import Mlp
from meshwright.nn.router import Router

_MOST_EXPERTS = 4096

SEPARATE_EXPERTS = {
    "mlp.gate": "mlp.router",
    **{f"mlp.experts.{{}}.{part}_proj": f"mlp.expert_{part}" for part in ("gate", "up", "down")},
}
SELECTION_BIAS = {"mlp.gate.e_score_correction_bias": "mlp.router.selection_bias"}


def shared_expert(module: str) -> dict[str, str]:
    return {f"{module}.{part}_proj": f"mlp.shared_{part}" for part in ("gate", "up", "down")}


def read_router(keys: Keys, num_experts: int, num_chosen: int, loss_weight: float = 0.001, **options: Any) -> Router:
    """The first three are defaults. transformers has three names for the number of experts."""
    for name in ("n_routed_experts", "num_experts", "num_local_experts"):
        num_experts = keys.count(name, num_experts)
    router = Router(
        num_experts=num_experts,
        num_chosen=keys.count("num_experts_per_tok", num_chosen),
        loss_weight=keys.read("router_aux_loss_coef", loss_weight, NonNegativeFloat | None) or 0.0,
        **options,
    )
    group_size, left_over = divmod(num_experts, router.num_groups)
    if num_experts > _MOST_EXPERTS:
        raise keys.error(f"it has {num_experts:,} experts, and at most {_MOST_EXPERTS:,} are supported")
    if left_over or router.num_chosen_groups > router.num_groups or (router.num_groups > 1 and group_size < 2):
        raise keys.error(f"{num_experts} experts cannot form {router.num_chosen_groups} of {router.num_groups} groups")
    if router.num_chosen > group_size * router.num_chosen_groups:
        raise keys.error(
            f"a token cannot choose {router.num_chosen} of {group_size * router.num_chosen_groups} experts"
        )
    return router


def read_experts(keys: Keys, router: Router, size: int, **options: Any) -> Experts:
    return Experts(router=router, size=size, activation=keys.activation("hidden_act", "silu"), **options)


def with_experts(config: DecoderConfig, experts: Experts, dense: Collection[int] = ()) -> DecoderConfig:
    """In every layer but the `dense` ones."""
    layers = (
        layer if index in dense else dataclasses.replace(layer, feed_forward=experts)
        for index, layer in enumerate(config.layers)
    )
    return dataclasses.replace(config, layers=tuple(layers))


def with_deepseek_experts(
    keys: Keys, config: DecoderConfig, *, count: int, size: int, scale: float, groups: tuple[int, int], num_dense: int
) -> DecoderConfig:
    """Sigmoid scores, a shared expert, and some dense layers first. The keyword arguments are defaults."""
    keys.expect(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    keys.ignore("ep_size", "aux_loss_alpha", "seq_aux")
    router = read_router(
        keys,
        count,
        8,
        loss_weight=0.0,
        scoring="sigmoid",
        renormalise=keys.switch("norm_topk_prob", True),
        scale=keys.number("routed_scaling_factor", scale),
        num_groups=keys.count("n_group", groups[0]),
        num_chosen_groups=keys.count("topk_group", groups[1]),
    )
    experts = read_experts(keys, router, keys.count("moe_intermediate_size", size))
    shared = Mlp(size=experts.size * keys.count("n_shared_experts", 1), activation=experts.activation, gated=True)
    note_further_predictions(keys, "num_nextn_predict_layers")
    dense = range(keys.read("first_k_dense_replace", num_dense, NonNegativeInt))
    return with_experts(config, dataclasses.replace(experts, shared=shared), dense)


def note_further_predictions(keys: Keys, key: str) -> None:
    if keys.read(key, 0, NonNegativeInt | None) and keys.account:
        keys.account.guess("any layers that predict further tokens (MTP) are left out, as transformers leaves them out")


def layer_after_the_last(config: DecoderConfig) -> str:
    """Where DeepSeek and GLM keep the layer that predicts a further token."""
    return rf"layers\.{config.num_layers}\..*"
