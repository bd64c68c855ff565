"""Rotary positions in llama.cpp's terms: by name where it has the scaling, or else as a divisor for each frequency."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.gguf.architectures import Architecture, unsupported
from meshwright.nn.latent import LatentAttention
from meshwright.nn.rotary import Rotary

_YARN_TURNS = (1, 32)  # beta_slow and beta_fast, which few architectures read from the file.
_STILL = 1e30  # The divisor of a pair that does not turn.
_MULTIMODAL = ("qwen35", "qwen35moe")


@dataclass
class Rope:
    metadata: dict[str, Any] = field(default_factory=dict)  # Without the architecture's prefix.
    factors: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)


def describe_rope(architecture: Architecture, config: DecoderConfig) -> Rope:
    first = config.layers[0].mixer
    if isinstance(first, LatentAttention):
        return _latent(architecture, first)
    rotaries = {each.window: each.rotary for each in config.attentions if each.rotary}
    if not rotaries:
        return Rope({} if config.learned_positions else {"rope.scaling.finetuned": False})  # Granite's switch.

    full = rotaries.get(None) or rotaries[config.window]
    rope = _scaled(architecture, full)
    if config.window and architecture.sliding_rope != "same":
        rope.metadata |= _sliding(architecture, rotaries[config.window], rope)
    if growth := config.attentions[0].query_growth:
        rope.metadata |= _ministral3(full, *growth)
    if architecture.name in _MULTIMODAL:  # The pairs are dealt out to three axes, which agree for text.
        num_pairs = full.width // 2
        rope.metadata["rope.dimension_sections"] = [*(len(range(axis, num_pairs, 3)) for axis in range(3)), 0]
    return rope


def _scaled(architecture: Architecture, rotary: Rotary) -> Rope:
    rope = Rope({"rope.dimension_count": rotary.width, "rope.freq_base": float(rotary.base)})
    amplitude = rotary.amplitude
    needs_factors = architecture.name == "gemma4"
    is_usual_yarn = rotary.scaling == "yarn" and (rotary.slow_turns, rotary.fast_turns) == _YARN_TURNS
    by_name = rotary.scaling == "linear" or (is_usual_yarn and (rotary.whole_bounds or not architecture.rope_factors))

    if by_name and not needs_factors:
        rope.metadata["rope.scaling.type"] = rotary.scaling
        rope.metadata["rope.scaling.factor"] = float(rotary.factor)
        if is_usual_yarn:
            rope.metadata["rope.scaling.original_context_length"] = rotary.original_length
            amplitude /= 1 + 0.1 * math.log(rotary.factor)  # llama.cpp multiplies by this itself.
        if not rotary.whole_bounds:
            rope.notes.append(
                "llama.cpp rounds the ends of YaRN's blend to whole pairs and this model does not, "
                "so its logits will differ, and more so in long texts."
            )
    elif rotary.scaling != "default" or needs_factors:
        if not architecture.rope_factors:
            kind = "yarn with its own beta_fast or beta_slow" if rotary.scaling == "yarn" else rotary.scaling
            raise unsupported(architecture, f"lacks this model's RoPE scaling, {kind}")
        rope.factors = _divisors(rotary)

    if not math.isclose(amplitude, 1):
        rope.metadata["rope.scaling.attn_factor"] = float(amplitude)
    return rope


def _divisors(rotary: Rotary) -> np.ndarray:
    plain = Rotary(rotary.width, rotary.base).frequencies()
    scaled = rotary.frequencies()
    return np.divide(plain, scaled, out=np.full_like(plain, _STILL), where=scaled > 0)


def _sliding(architecture: Architecture, rotary: Rotary, full: Rope) -> dict[str, Any]:
    if rotary.scaling != "default":
        raise unsupported(architecture, "does not scale RoPE in the layers with a window, and this model does")
    if architecture.sliding_rope == "unscaled":
        if rotary.base != full.metadata["rope.freq_base"]:
            raise unsupported(architecture, "has one RoPE base for all layers, and this model has two")
        return {}
    if "rope.scaling.attn_factor" in full.metadata:
        raise unsupported(architecture, "applies RoPE's attention factor to every layer, and this model does not")
    return {"rope.freq_base_swa": float(rotary.base), "rope.dimension_count_swa": rotary.width}


def _ministral3(rotary: Rotary, growth_rate: float, length: int) -> dict[str, Any]:
    values = {"attention.temperature_scale": float(growth_rate), "rope.scaling.original_context_length": length}
    # Ollama's own engine has other keys for the growth, and for YaRN that leaves the vectors' lengths alone.
    values["rope.scaling_beta"] = float(growth_rate)
    if rotary.scaling == "yarn" and math.isclose(rotary.amplitude, 1):
        values |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    return values


def _latent(architecture: Architecture, attention: LatentAttention) -> Rope:
    """Here llama.cpp derives the attention's scale from the RoPE settings, in DeepSeek's way."""
    rotary = attention.rotary
    if rotary.factor == 1 and rotary.amplitude == 1:
        return _scaled(architecture, Rotary(rotary.width, rotary.base))
    sharpening = math.sqrt(attention.scale * math.sqrt(attention.key_dim + rotary.width))
    if rotary.scaling != "yarn" or not math.isclose(rotary.amplitude, 1) or math.isclose(sharpening, 1):
        raise unsupported(architecture, "scales RoPE only by yarn with mscale equal to mscale_all_dim")
    rope = _scaled(architecture, dataclasses.replace(rotary, amplitude=1 + 0.1 * math.log(rotary.factor)))
    rope.metadata["rope.scaling.yarn_log_multiplier"] = (sharpening - 1) / math.log(rotary.factor)
    return rope
