"""Rotary settings, in both of their spellings.

transformers 4 has `rope_theta` and `rope_scaling`; version 5 has `rope_parameters`. A reader that knows
only one falls back to a base of 10,000 without a word, so we read both and write both.
"""

import dataclasses
import math
from typing import Any

from meshwright.models.hub_keys import Keys
from meshwright.nn.rotary import Rotary

Rope = dict[str, Any]


def both_as_written(keys: Keys) -> tuple[Rope, Rope]:
    """What the config says in version 4's keys, and in version 5's."""
    new = keys.read("rope_parameters", None, Rope | None) or {}
    scaling = keys.read("rope_scaling", None, Rope | None) or {}
    return {"rope_theta": keys.optional_number("rope_theta"), **scaling}, new


def merged(keys: Keys, old: Rope, new: Rope, **defaults: Any) -> Rope:
    """Both spellings as one, in version 5's keys."""
    old, new = (
        {"rope_type" if key == "type" else key: value for key, value in each.items() if value is not None}
        for each in (old, new)
    )
    if keys.values.get("rope_scaling") and new.get("rope_type") == "default":
        del new["rope_type"]  # Model cards tell people to add rope_scaling by hand.
    for key in old.keys() & new.keys():
        if old[key] != new[key]:
            raise keys.error(f"rope_parameters gives {key} as {new[key]}, and the older keys as {old[key]}")
    return {"rope_type": "default", "rope_theta": 10_000.0, **defaults, **old, **new}


def whole_head_rope(keys: Keys, **defaults: Any) -> Rope:
    """For a family that turns all of each head, alike in every layer."""
    keys.require(partial_rotary_factor=1.0)
    return merged(keys, *both_as_written(keys), **defaults)


def partial_rope(keys: Keys, **defaults: Any) -> Rope:
    """For a family that may turn only the first part of each head."""
    old, new = both_as_written(keys)
    return merged(
        keys, {"partial_rotary_factor": keys.optional_number("partial_rotary_factor"), **old}, new, **defaults
    )


def ropes_by_layer_type(keys: Keys, sliding_theta: float | None, **defaults: Any) -> tuple[Rope, Rope]:
    """For the layers that see everything, and for those with a window, which version 4 never scales."""
    keys.require(partial_rotary_factor=1.0)
    old, new = both_as_written(keys)
    if not set(new) <= {"full_attention", "sliding_attention"}:
        raise keys.error("rope_parameters should have an entry for each type of layer")
    full = merged(keys, old, new.get("full_attention") or {}, **defaults)
    return full, merged(keys, {"rope_theta": sliding_theta}, new.get("sliding_attention") or {})


def read_rotary(keys: Keys, parameters: Rope, head_dim: int, max_positions: int, partial: bool = False) -> Rotary:
    rope = Keys(parameters, f"{keys.place}, rope settings", keys.account)
    if not partial:
        rope.require(partial_rotary_factor=1.0)
    rope.ignore("mrope_section", "mrope_interleaved")  # They share the pairs among axes that agree for text.
    rotary = Rotary(int(head_dim * rope.number("partial_rotary_factor", 1.0)), rope.number("rope_theta"))
    kind = rope.text("rope_type", "default")
    original_length = rope.count("original_max_position_embeddings", max_positions)
    if kind in ("llama3", "yarn"):  # transformers 5 would let this one win, and version 4 would not.
        keys.require(original_max_position_embeddings=original_length)
    if kind == "dynamic":
        rope.ignore("factor")  # It acts only past max_position_embeddings, and we never go there.
    elif kind == "linear":
        rotary = dataclasses.replace(rotary, scaling="linear", factor=rope.number("factor"))
    elif kind == "proportional":
        factor = rope.number("factor", 1.0)
        rotary = Rotary(head_dim, rotary.base, scaling="proportional", factor=factor, num_turning=rotary.width // 2)
    elif kind in ("llama3", "yarn"):
        factor = rope.number("factor")
        if kind == "llama3":
            slow = rope.number("low_freq_factor")
            fast = rope.number("high_freq_factor")
            amplitude = 1.0
        else:
            slow = rope.number("beta_slow", 1)
            fast = rope.number("beta_fast", 32)
            amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))
        if slow >= fast:
            raise rope.error(f"the slow bound {slow} should be below the fast bound {fast}")
        scaling: Any = kind
        rotary = Rotary(rotary.width, rotary.base, False, scaling, factor, original_length, slow, fast, amplitude)
        rotary = dataclasses.replace(rotary, whole_bounds=rope.switch("truncate", True))
    elif kind != "default":
        raise rope.error(
            f"the rope type {kind!r} is not supported (linear, dynamic, llama3, yarn and proportional are)"
        )
    rope.require(full_attention=None, sliding_attention=None)
    rope.close()
    return rotary


def _yarn_amplitude(rope: Keys, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale = rope.read("mscale", None, float | None)
    of_all = rope.read("mscale_all_dim", None, float | None)
    return (1 + mscale * growth) / (1 + of_all * growth) if mscale and of_all else 1 + growth


def spelled_both_ways(parameters: Rope) -> dict[str, Any]:
    scaling = {key: value for key, value in parameters.items() if key not in ("rope_theta", "partial_rotary_factor")}
    return {
        "rope_parameters": parameters,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": None if parameters["rope_type"] == "default" else scaling,
    }


def spelled_with_share(parameters: Rope) -> dict[str, Any]:
    """For a family that turns part of each head."""
    return spelled_both_ways(parameters) | {"partial_rotary_factor": parameters["partial_rotary_factor"]}


def spelled_by_layer_type(full: Rope, sliding: Rope) -> dict[str, Any]:
    return spelled_both_ways(full) | {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
