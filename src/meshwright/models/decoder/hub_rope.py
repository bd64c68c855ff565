"""Rotary settings, in both of their spellings.

transformers 4 has `rope_theta` and `rope_scaling`; version 5 has `rope_parameters`. A reader that knows
only one falls back to a base of 10,000 without a word, so we read both and write both.
"""

import dataclasses
import math
from typing import Any

from meshwright.models.decoder.hub_keys import Keys
from meshwright.nn.rotary import Rotary


def _parameters(keys: Keys, layer_type: str) -> dict[str, Any]:
    """One kind of layer's settings, as version 5 spells them."""
    new = keys.read("rope_parameters", None, dict[str, Any] | None) or {}
    scaling = keys.read("rope_scaling", None, dict[str, Any] | None) or {}
    old = {"rope_theta": keys.optional_number("rope_theta"), **scaling}
    defaults: dict[str, Any] = {"rope_type": "default", "rope_theta": 10_000.0}
    if keys.family == "gpt_neox":
        old["rope_theta"] = keys.optional_number("rotary_emb_base") or old["rope_theta"]
        old["partial_rotary_factor"] = keys.optional_number("rotary_pct", keys.optional_number("partial_rotary_factor"))
        defaults["partial_rotary_factor"] = 0.25
    else:
        keys.require(partial_rotary_factor=1.0)
    if keys.family == "gemma3_text":
        if not set(new) <= {"full_attention", "sliding_attention"}:
            raise keys.error("rope_parameters should have an entry for each type of layer")
        new = new.get(layer_type) or {}
        if layer_type == "sliding_attention":
            old = {"rope_theta": keys.optional_number("rope_local_base_freq")}
        else:
            defaults["rope_theta"] = 1_000_000.0
    old, new = (
        {"rope_type" if key == "type" else key: value for key, value in each.items() if value is not None}
        for each in (old, new)
    )
    if scaling and new.get("rope_type") == "default":
        del new["rope_type"]  # Model cards tell people to add rope_scaling by hand.
    for key in old.keys() & new.keys():
        if old[key] != new[key]:
            raise keys.error(f"rope_parameters gives {key} as {new[key]}, and the older keys as {old[key]}")
    return {**defaults, **old, **new}


def read_rotary(keys: Keys, head_dim: int, max_positions: int, layer_type: str = "full_attention") -> Rotary:
    rope = Keys(_parameters(keys, layer_type), f"{keys.place}, rope settings", keys.account)
    if keys.family != "gpt_neox":
        rope.require(partial_rotary_factor=1.0)
    rotary = Rotary(int(head_dim * rope.number("partial_rotary_factor", 1.0)), rope.number("rope_theta"))
    kind = rope.text("rope_type", "default")
    original_length = rope.count("original_max_position_embeddings", max_positions)
    if kind in ("llama3", "yarn"):  # transformers 5 would let this one win, and version 4 would not.
        keys.require(original_max_position_embeddings=original_length)
    if kind == "dynamic":
        rope.ignore("factor")  # It acts only past max_position_embeddings, and we never go there.
    elif kind == "linear":
        rotary = dataclasses.replace(rotary, scaling="linear", factor=rope.number("factor"))
    elif kind in ("llama3", "yarn"):
        factor = rope.number("factor")
        if kind == "llama3":
            slow, fast, amplitude = rope.number("low_freq_factor"), rope.number("high_freq_factor"), 1.0
        else:
            rope.require(truncate=True, mscale=None, mscale_all_dim=None)
            slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
            amplitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        if slow >= fast:
            raise rope.error(f"the slow bound {slow} should be below the fast bound {fast}")
        scaling: Any = kind
        rotary = Rotary(rotary.width, rotary.base, False, scaling, factor, original_length, slow, fast, amplitude)
    elif kind != "default":
        raise rope.error(f"the rope type {kind!r} is not supported (default, linear, dynamic, llama3 and yarn are)")
    rope.require(full_attention=None, sliding_attention=None)
    rope.close()
    return rotary


def spell_both_ways(keys: Keys) -> dict[str, Any]:
    full = _parameters(keys, "full_attention")
    scaling = {key: value for key, value in full.items() if key not in ("rope_theta", "partial_rotary_factor")}
    result = {
        "rope_parameters": full,
        "rope_theta": full["rope_theta"],
        "rope_scaling": None if full["rope_type"] == "default" else scaling,
    }
    if keys.family == "gpt_neox":
        result.update(rotary_emb_base=full["rope_theta"], rotary_pct=full["partial_rotary_factor"])
    if keys.family == "gemma3_text":
        sliding = _parameters(keys, "sliding_attention")
        result["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
        result["rope_local_base_freq"] = sliding["rope_theta"]
    return result
