"""What a decoder is: its layers' specs, and what stands before and after them."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshwright.nn.attention import Attention
from meshwright.nn.experts import Experts, ExpertsBesideMlp
from meshwright.nn.layer_inputs import LayerInputSpec
from meshwright.nn.norm import Norm, NormKind
from meshwright.nn.router import Router
from meshwright.nn.sublayers import FeedForward, Mixer, ResidualStream, keeps
from meshwright.parallel.sharding import Axis

# Tables are padded to a multiple of this on every mesh, so that a checkpoint fits any other mesh.
_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    feed_forward: FeedForward
    # sequential: the mixer, then the feed-forward. parallel: both read the layer's input, through a norm each
    # (GPT-NeoX) or through one (GPT-J). sandwich: sequential, with a norm on each output too (Gemma).
    # output_norms: sequential, with those norms alone (OLMo 2).
    arrangement: Literal["sequential", "parallel", "parallel_shared_norm", "sandwich", "output_norms"] = "sequential"
    branch_scale: float = 1.0  # Of what each of the two adds to the residual stream.
    keys_from: int | None = None  # The layer whose keys and values its attention borrows.
    own_input: LayerInputSpec | None = None
    scaled_output: bool = False  # Whether a stored number scales the whole stream after the layer.

    @property
    def router(self) -> Router | None:
        return self.feed_forward.router if isinstance(self.feed_forward, Experts | ExpertsBesideMlp) else None


class LayerGroup(NamedTuple):
    """Consecutive layers in which a pattern of `period` specs repeats. One compiled pattern serves them all."""

    layers: range
    period: int


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm: NormKind
    norm_epsilon: float
    norm_bias: bool = False
    scalar_norm: bool = False
    learned_positions: bool = False
    relative_position_heads: int = 0  # With any, attention gets T5's bias by distance.
    embedding_bias: bool = False
    embedding_scale: float = 1.0
    head_bias: bool = False
    tied_head: bool = False
    head_input_scale: float = 1.0
    logit_soft_cap: float | None = None
    init_std: float = 0.02

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def sublayers(self) -> list[Mixer | FeedForward]:
        """Of each kind of layer."""
        return [part for spec in dict.fromkeys(self.layers) for part in (spec.mixer, spec.feed_forward)]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def routers(self) -> dict[int, Router]:
        """By layer. They all have the same number of experts."""
        return {index: layer.router for index, layer in enumerate(self.layers) if layer.router}

    @property
    def num_experts(self) -> int:
        return max((router.num_experts for router in self.routers.values()), default=0)

    @property
    def window(self) -> int | None:
        """The longest of those that layers have."""
        return max((each.window for each in self.attentions if each.window), default=None)

    @property
    def is_recurrent(self) -> bool:
        return any(keeps(layer.mixer) == "state" for layer in self.layers)

    @property
    def is_chain(self) -> bool:
        """Whether a layer needs nothing from before it but the residual stream."""
        return all(layer.keys_from is None and layer.own_input is None for layer in self.layers)

    @property
    def stream(self) -> ResidualStream:
        norm = functools.partial(
            Norm.blueprint, kind=self.norm, epsilon=self.norm_epsilon, bias=self.norm_bias, scalar=self.scalar_norm
        )
        return ResidualStream(Axis("embed", self.hidden_size), self.init_std, self.num_layers, norm)

    @functools.cached_property
    def groups(self) -> list[LayerGroup]:
        """From the first layer on, the pattern whose repeats cover the most layers, and so on with the rest."""
        numbers: dict[LayerSpec, int] = {}
        specs = [numbers.setdefault(layer, len(numbers)) for layer in self.layers]
        groups: list[LayerGroup] = []
        start = 0
        while start < len(specs):
            best = LayerGroup(range(start, start + 1), 1)
            for period in range(1, (len(specs) - start) // 2 + 1):
                stop = start + period
                while specs[stop : stop + period] == specs[start : start + period]:
                    stop += period
                if stop - start > max(period, len(best.layers)):
                    best = LayerGroup(range(start, stop), period)
            groups.append(best)
            start = best.layers.stop
        return groups
