"""What Meshwright must know of one of transformers' architectures. `families/` has a file for each."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.models.hub_keys import Keys
from meshwright.nn.sublayers import keeps
from meshwright.nn.weights import Weights, named
from meshwright.store.tensor_map import Tensor

QUERY_KEY_VALUE = "attention.query attention.key attention.value"


def fused_experts(module: str) -> dict[str, str]:
    """The `parameters` of a module that holds all the experts."""
    return {
        f"{module}.gate_up_proj": "mlp.expert_gate.weight mlp.expert_up.weight",
        f"{module}.down_proj": "mlp.expert_down.weight",
    }


@dataclass(frozen=True, kw_only=True)
class HubFamily:
    models: str  # These two are its row on the page of models.
    notes: str = ""
    class_name: str
    read_config: Callable[[Keys], DecoderConfig]  # Defaults for absent keys are transformers' own.
    exported_keys: Callable[[Keys], dict[str, Any]] | None = None  # Those that transformers 4 and 5 spell differently.

    # The names of its tensors. `block` maps each module of a layer to ours, or to several of ours that it fuses.
    # A name with `{}` is that of one module for each expert.
    block: Mapping[str, str]
    recurrent: Mapping[str, str] = field(default_factory=dict)  # In a recurrent layer, these replace attention's.
    parameters: Mapping[str, str] = field(default_factory=dict)  # As `block`, for a layer's single tensors.
    before_layers: Mapping[str, str] = field(default_factory=dict)  # Any tensors there beside the embedding.
    root: str = "model"  # The prefix that a checkpoint saved without its head lacks.
    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: str = "lm_head"
    transposed: bool = True  # torch's Linear stores (outputs, inputs); GPT-2's Conv1D is as ours.
    untransposed: tuple[str, ...] = ()  # The exceptions.
    fused_by_head: tuple[str, ...] = ()  # The modules whose parts take turns, a head at a time.
    experts_module: str = "mlp.experts"  # Where transformers 5 holds them in memory, whatever the file calls them.
    unread: Callable[[DecoderConfig], str] | None = None  # A pattern for tensors that transformers leaves out too.

    def plain_name(self, name: str) -> str:
        """One spelling for a tensor's name, of those that checkpoints have."""
        name = name.replace("language_model.", "").removeprefix(f"{self.root}.")
        return name.replace("embed_out.", "lm_head.").replace("block_sparse_moe.", "mlp.")

    def with_fused_experts(self) -> Self:
        """As transformers 5 holds the experts in memory, and some checkpoints do: all in two tensors."""
        block = {theirs: ours for theirs, ours in self.block.items() if "{}" not in theirs}
        if block == self.block:
            return self
        return dataclasses.replace(
            self, block=block, parameters={**self.parameters, **fused_experts(self.experts_module)}
        )

    def tensors(self, config: DecoderConfig) -> list[Tensor]:
        """Which tensor holds which of our weights. Reading and writing share this one map."""
        weights = named(Decoder.blueprint(config))
        tensors: list[Tensor] = []

        def add(name: str, parts: Sequence[str], transposed: bool = False, in_turns: bool = False) -> None:
            if parts[0] in weights:
                tensors.extend(_tensors(name, {part: weights[part] for part in parts}, config, transposed, in_turns))

        def add_to_layer(layer: int, theirs: str, ours: str, leaf: str = "") -> None:
            parts = [f"blocks.{layer}.{part}{leaf}" for part in ours.split()]
            transposed = self.transposed and theirs not in self.untransposed
            add(f"{self.root}.{self.layers}.{layer}.{theirs}{leaf}", parts, transposed, theirs in self.fused_by_head)

        is_recurrent = [keeps(layer.mixer) == "state" for layer in config.layers]
        add(f"{self.root}.{self.embedding}.weight", ["embedding"])
        add(f"{self.root}.wpe.weight", ["position_embedding"])
        for theirs, ours in self.before_layers.items():
            add(f"{self.root}.{theirs}", [ours], self.transposed)
        for leaf in (".weight", ".bias"):
            add(f"{self.root}.{self.final_norm}{leaf}", [f"final_norm{leaf}"])
            add(f"{self.head}{leaf}", [f"head_{leaf[1:]}"])
            for (theirs, ours), layer in itertools.product(self.block.items(), range(config.num_layers)):
                if not (is_recurrent[layer] and ours.startswith("attention.")):
                    add_to_layer(layer, theirs, ours, leaf)
            for (theirs, ours), layer in itertools.product(self.recurrent.items(), range(config.num_layers)):
                if is_recurrent[layer]:
                    add_to_layer(layer, theirs, ours, leaf)
        for (theirs, ours), layer in itertools.product(self.parameters.items(), range(config.num_layers)):
            add_to_layer(layer, theirs, ours)
        return tensors


def _tensors(name: str, parts: Weights, config: DecoderConfig, transposed: bool, in_turns: bool) -> list[Tensor]:
    """The tensor of this name, or one for each expert if the name has a place for its number."""
    spec = next(iter(parts.values()))
    shape = tuple(config.vocab_size if axis.name == "vocab" else axis.size for axis in spec.axes)
    widths = tuple(each.shape[-1] for each in parts.values()) if len(parts) > 1 else ()
    run = spec.axes[-1].width if in_turns else 0
    tensor = Tensor(name, tuple(parts), shape, transposed and spec.is_projection, run, widths=widths, dtype=spec.dtype)
    if spec.axes[0].name == "taps":
        return [dataclasses.replace(tensor, file_shape=(tensor.joined_shape[1], 1, shape[0]))]
    if "{}" not in name:
        return [tensor]
    return [
        dataclasses.replace(tensor, name=name.format(each), shape=shape[1:], expert=each) for each in range(shape[0])
    ]
