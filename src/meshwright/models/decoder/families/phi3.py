"""Phi 3 and 4: Llama with fused projections, and perhaps LongRoPE."""

import math
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import Sizes, llama_like, read_sizes
from meshwright.models.decoder.hub_family import QUERY_KEY_VALUE, HubFamily
from meshwright.models.decoder.hub_rope import Rope, partial_rope, read_rotary, spelled_with_share
from meshwright.models.hub_keys import Keys
from meshwright.nn.rotary import Rotary

_LONGROPE = ("longrope", "su", "yarn")  # Early releases had the other two names for it.


def _longrope(keys: Keys, parameters: Rope, sizes: Sizes, original_length: int) -> tuple[Rotary, int]:
    """With the context that it holds for.

    transformers changes to the long factors, for every token, once a text outgrows the original length.
    """
    rope = Keys(parameters, f"{keys.place}, rope settings", keys.account)
    rope.ignore("rope_type")
    original_length = rope.count("original_max_position_embeddings", original_length)
    width = int(sizes.head_dim * rope.number("partial_rotary_factor"))
    short, long = (tuple(rope.read(key, None, list[float])) for key in ("short_factor", "long_factor"))
    if len(short) != width // 2 or min(short, default=0) <= 0:
        raise rope.error(f"short_factor should be {width // 2} positive numbers")
    stretch = rope.number("factor", sizes.max_positions / original_length)
    usual = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(original_length, 2)))
    amplitude = rope.number("attention_factor", usual)
    rotary = Rotary(width, rope.number("rope_theta"), scaling="longrope", amplitude=amplitude, factors=short)
    rope.close()
    if short == long or sizes.max_positions <= original_length:
        return rotary, sizes.max_positions
    if keys.account:
        keys.account.guess(f"its context is held to {original_length:,} tokens, for which its short_factor applies")
    return rotary, original_length


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(32064, 4096, 3072, 8192, 32, 32, 0, 0))
    keys.expect(attention_bias=False, lm_head_bias=False)
    original_length = keys.count("original_max_position_embeddings", 4096)
    rope = partial_rope(keys, partial_rotary_factor=1.0)
    if rope["rope_type"] in _LONGROPE:
        rotary, context = _longrope(keys, rope, sizes, original_length)
        sizes = sizes._replace(max_positions=context)
    else:
        rotary = read_rotary(keys, rope, sizes.head_dim, sizes.max_positions, partial=True)
    windows = [keys.optional_count("sliding_window")] * sizes.num_layers
    return llama_like(keys, sizes, windows, rotaries=[rotary] * sizes.num_layers, epsilon=1e-5)


def _exported_keys(keys: Keys) -> dict[str, Any]:
    rope = partial_rope(keys, partial_rotary_factor=1.0)
    exported = spelled_with_share(rope)
    if rope["rope_type"] in _LONGROPE:  # transformers 4 takes exactly these three.
        exported["rope_scaling"] = {"type": "longrope", **{key: rope[key] for key in ("short_factor", "long_factor")}}
    return exported


PHI3 = HubFamily(
    models="Phi 3, 3.5 and 4",
    notes="With LongRoPE, the context is its original length",
    class_name="Phi3ForCausalLM",
    read_config=_read_config,
    exported_keys=_exported_keys,
    block={
        "input_layernorm": "attention_norm",
        "self_attn.qkv_proj": QUERY_KEY_VALUE,
        "self_attn.o_proj": "attention.output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_up_proj": "mlp.gate mlp.up",
        "mlp.down_proj": "mlp.down",
    },
)
