"""Which Hugging Face tensor holds which of our weights. Reading and writing share this one map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named

_QUERY_KEY_VALUE = "attention.query attention.key attention.value"
_LLAMA_BLOCK = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "self_attn.q_norm": "attention.query_norm",
    "self_attn.k_norm": "attention.key_norm",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}


@dataclass(frozen=True)
class _Family:
    block: Mapping[str, str]
    root: str = "model"
    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: str = "lm_head"


_GEMMA = _Family(
    _LLAMA_BLOCK
    | {
        "post_attention_layernorm": "attention_output_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    }
)
_FAMILIES = {
    "gpt2": _Family(
        {
            "ln_1": "attention_norm",
            "attn.c_attn": _QUERY_KEY_VALUE,
            "attn.c_proj": "attention.output",
            "ln_2": "mlp_norm",
            "mlp.c_fc": "mlp.up",
            "mlp.c_proj": "mlp.down",
        },
        *("transformer", "h", "wte", "ln_f"),
    ),
    "gptj": _Family(
        {
            "ln_1": "attention_norm",
            "attn.q_proj": "attention.query",
            "attn.k_proj": "attention.key",
            "attn.v_proj": "attention.value",
            "attn.out_proj": "attention.output",
            "mlp.fc_in": "mlp.up",
            "mlp.fc_out": "mlp.down",
        },
        *("transformer", "h", "wte", "ln_f"),
    ),
    "gpt_neox": _Family(
        {
            "input_layernorm": "attention_norm",
            "attention.query_key_value": _QUERY_KEY_VALUE,
            "attention.dense": "attention.output",
            "post_attention_layernorm": "mlp_norm",
            "mlp.dense_h_to_4h": "mlp.up",
            "mlp.dense_4h_to_h": "mlp.down",
        },
        *("gpt_neox", "layers", "embed_in", "final_layer_norm", "embed_out"),
    ),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _Family(_LLAMA_BLOCK)),
}


@dataclass(frozen=True)
class HubTensor:
    """`parts` are our weights, joined along their last axis in runs of `run` elements (0: whole)."""

    name: str
    parts: tuple[str, ...]
    shape: tuple[int, ...]  # Of one part, in our orientation, without the vocabulary's padding.
    transposed: bool = False
    run: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = (*self.shape[:-1], self.shape[-1] * len(self.parts))
        return shape[::-1] if self.transposed else shape

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Our arrays side by side, still in our orientation."""
        if len(arrays) == 1:
            return arrays[0]
        runs = [array.reshape(*array.shape[:-1], -1, self.run or array.shape[-1]) for array in arrays]
        return np.concatenate(runs, axis=-1).reshape(*arrays[0].shape[:-1], -1)


def name_root(family: str) -> str:
    """The prefix that a checkpoint saved without its head lacks."""
    return f"{_FAMILIES[family].root}."


def hub_tensors(family: str, config: DecoderConfig) -> list[HubTensor]:
    names = _FAMILIES[family]
    weights = named(Decoder.blueprint(config))
    tensors = []

    def add(name: str, parts: Sequence[str], transposed: bool = False) -> None:
        if spec := weights.get(parts[0]):
            shape = tuple(config.vocab_size if axis.name == "vocab" else axis.size for axis in spec.axes)
            run = config.head_dim if family == "gpt_neox" and len(parts) > 1 else 0
            tensors.append(HubTensor(name, tuple(parts), shape, transposed and len(shape) == 2, run))

    add(f"{names.root}.{names.embedding}.weight", ["embedding"])
    add(f"{names.root}.wpe.weight", ["position_embedding"])
    for leaf in ("weight", "bias"):
        add(f"{names.root}.{names.final_norm}.{leaf}", [f"final_norm.{leaf}"])
        add(f"{names.head}.{leaf}", [f"head_{leaf}"])
        for theirs, ours in names.block.items():
            for layer in range(config.num_layers):
                parts = [f"blocks.{layer}.{part}.{leaf}" for part in ours.split()]
                # torch's Linear stores (outputs, inputs); GPT-2's Conv1D is as ours.
                add(f"{names.root}.{names.layers}.{layer}.{theirs}.{leaf}", parts, family != "gpt2")
    return tensors
