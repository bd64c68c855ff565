"""llama.cpp's architectures, with what each one fixes in its code and does not read from the file."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshwright.errors import InputError
from meshwright.models.decoder.config import DecoderConfig
from meshwright.nn.attention import Attention
from meshwright.nn.mlp import Activation

Bias = Literal["query, key and value", "attention output", "MLP", "convolution"]
_QUERY_KEY_VALUE: tuple[Bias, ...] = ("query, key and value",)
_ATTENTION: tuple[Bias, ...] = (*_QUERY_KEY_VALUE, "attention output")
_EVERYWHERE: tuple[Bias, ...] = (*_ATTENTION, "MLP")


@dataclass(frozen=True)
class Architecture:
    name: str
    activation: Activation = "silu"
    biases: tuple[Bias, ...] = _QUERY_KEY_VALUE  # Those that it can add.
    needs_biases: bool = False  # Whether it loads no file without them.
    head: Literal["either", "tied", "separate"] = "either"
    heads_fill_width: bool = False  # Whether the heads together must be as wide as the residual stream.
    fuses_attention: bool = False  # Whether the query, key and value are one tensor.
    renamed: Mapping[str, str] = field(default_factory=dict)  # Its own names for modules of ours.

    turns_neighbours: bool = False  # Whether RoPE pairs neighbouring features, and not the two halves.
    rope_factors: tuple[str, ...] = ()  # The tensors in which it takes a divisor for each frequency.
    # The RoPE of layers with a window: that of the others, that without its scaling, or one with a base of its own.
    sliding_rope: Literal["same", "unscaled", "own_base"] = "same"
    windows: Literal["never", "optional", "always"] = "never"
    window_period: int | None = None  # Its default: every such layer sees everything. Without one, they are listed.

    experts: Literal["optional", "everywhere", "after_dense"] = "optional"
    renormalises: bool | None = True  # The chosen experts' shares. With None, the file says.
    tiles_value_heads: bool = False  # Whether a DeltaNet's value heads take the keys in turn, and not in runs.


_FREQUENCIES = ("rope_freqs",)
_LATE_NORM = {"mlp_norm": "post_attention_norm"}
_LLAMA = Architecture("llama", biases=_EVERYWHERE, turns_neighbours=True, rope_factors=_FREQUENCIES)
_GRANITE = dataclasses.replace(_LLAMA, name="granite")
_GPT2 = Architecture("gpt2", "gelu_tanh", _EVERYWHERE, needs_biases=True, heads_fill_width=True, fuses_attention=True)
_OLMO2 = Architecture(
    "olmo2",
    biases=(),
    head="separate",
    heads_fill_width=True,
    sliding_rope="unscaled",
    windows="optional",
    window_period=4,
)
_QWEN3_5 = Architecture("qwen35", biases=(), renamed=_LATE_NORM, tiles_value_heads=True)

# By the `model_type` of config.json.
ARCHITECTURES: Mapping[str, Architecture] = {
    "gpt2": _GPT2,
    "gpt_neox": dataclasses.replace(_GPT2, name="gptneox", head="separate"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": dataclasses.replace(_LLAMA, name="mistral3"),
    "qwen2": Architecture("qwen2", heads_fill_width=True),
    "qwen3": Architecture("qwen3"),
    "gemma": Architecture("gemma", "gelu_tanh", head="tied"),
    "gemma2": Architecture("gemma2", "gelu_tanh", head="tied", windows="always", window_period=2),
    "gemma3_text": Architecture("gemma3", "gelu_tanh", sliding_rope="own_base", windows="optional", window_period=6),
    "gemma4_text": Architecture(
        "gemma4", "gelu_tanh", biases=(), rope_factors=_FREQUENCIES, sliding_rope="own_base", windows="always"
    ),
    "phi": dataclasses.replace(_GPT2, name="phi2", head="separate", fuses_attention=False),
    "phi3": Architecture(
        "phi3", heads_fill_width=True, fuses_attention=True, rope_factors=("rope_factors_long", "rope_factors_short")
    ),
    "smollm3": Architecture("smollm3", turns_neighbours=True),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2,
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "mixtral": _LLAMA,
    "qwen3_moe": Architecture("qwen3moe", experts="everywhere"),
    "olmoe": Architecture("olmoe", biases=(), head="separate", heads_fill_width=True, renormalises=False),
    "granitemoe": dataclasses.replace(_LLAMA, name="granitemoe"),
    "glm4_moe": Architecture("glm4moe", renamed=_LATE_NORM, experts="after_dense", renormalises=None),
    "gpt_oss": Architecture(
        "gpt-oss",
        biases=_ATTENTION,
        needs_biases=True,
        head="separate",
        renamed=_LATE_NORM,
        windows="always",
        window_period=2,
    ),
    "deepseek_v3": Architecture(
        "deepseek2", biases=(), turns_neighbours=True, experts="after_dense", renormalises=None
    ),
    "qwen3_next": Architecture("qwen3next", biases=(), renamed=_LATE_NORM, experts="everywhere"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(_QWEN3_5, name="qwen35moe"),
    "lfm2": Architecture("lfm2", heads_fill_width=True, renamed={"final_norm": "token_embd_norm"}),
}


def architecture_of(model_type: str) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise InputError(f"llama.cpp cannot run the architecture {model_type!r}.", "Export with --format hf.")
    return ARCHITECTURES[model_type]


def unsupported(architecture: Architecture, difference: str) -> InputError:
    """`difference` goes on from "llama.cpp's NAME"."""
    return InputError(
        f"This model cannot be written as GGUF: llama.cpp's {architecture.name} {difference}.",
        "Export with --format hf, or run it with meshwright serve.",
    )


def sliding_layers(config: DecoderConfig) -> list[bool]:
    return [isinstance(layer.mixer, Attention) and layer.mixer.window is not None for layer in config.layers]


def period_of(pattern: Sequence[bool], usual: int) -> int | None:
    """The n for which the pattern is false at every nth place and nowhere else, if there is one."""
    for period in (usual, *range(1, len(pattern) + 2)):
        if all(each == ((index + 1) % period != 0) for index, each in enumerate(pattern)):
            return period
    return None
