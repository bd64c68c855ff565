"""Everything in which the supported decoder families differ."""

from dataclasses import dataclass
from typing import Literal

from meshwright.nn.norm import NormKind
from meshwright.nn.rotary import Rotary

Activation = Literal["gelu", "gelu_tanh", "silu", "relu"]

# Tables are padded to a multiple of this on every mesh, so that a checkpoint fits any other mesh.
_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class LayerKind:
    """What may differ from one layer to the next."""

    window: int | None = None
    rotary: Rotary | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    max_positions: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerKind, ...]
    norm: NormKind
    norm_epsilon: float
    activation: Activation
    attention_scale: float
    # sequential: attention, then the MLP. parallel: both read the block's input, through a norm each
    # (GPT-NeoX) or through one (GPT-J). sandwich: sequential, with a norm on each output too (Gemma).
    block: Literal["sequential", "parallel", "parallel_shared_norm", "sandwich"] = "sequential"
    gated_mlp: bool = False
    learned_positions: bool = False
    relative_positions: bool = False
    embedding_bias: bool = False
    norm_bias: bool = False
    scalar_norm: bool = False
    query_key_norm: bool = False
    query_key_value_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    tied_head: bool = False
    embedding_scale: float = 1.0
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    init_std: float = 0.02

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def layer_period(self) -> int:
        """The fewest layers after which the kinds repeat."""
        return next(
            period
            for period in range(1, self.num_layers + 1)
            if self.layers[period:] == self.layers[: self.num_layers - period]
        )
