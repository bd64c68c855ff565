"""What Meshwright must know of one of transformers' architectures. `families/` has a file for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.models.hub_keys import Keys
from meshwright.nn.weights import named
from meshwright.store.tensor_map import Tensor

QUERY_KEY_VALUE = "attention.query attention.key attention.value"


@dataclass(frozen=True, kw_only=True)
class HubFamily:
    models: str  # These two are its row on the page of models.
    notes: str = ""
    class_name: str
    read_config: Callable[[Keys], DecoderConfig]  # Defaults for absent keys are transformers' own.
    exported_keys: Callable[[Keys], dict[str, Any]] | None = None  # Those that transformers 4 and 5 spell differently.

    # The names of its tensors. `block` maps each module of a layer to ours, or to several of ours that it fuses.
    block: Mapping[str, str]
    root: str = "model"  # The prefix that a checkpoint saved without its head lacks.
    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: str = "lm_head"
    transposed: bool = True  # torch's Linear stores (outputs, inputs); GPT-2's Conv1D is as ours.
    fused_by_head: bool = False

    def tensors(self, config: DecoderConfig) -> list[Tensor]:
        """Which tensor holds which of our weights. Reading and writing share this one map."""
        weights = named(Decoder.blueprint(config))
        tensors = []

        def add(name: str, parts: Sequence[str], transposed: bool = False) -> None:
            if spec := weights.get(parts[0]):
                shape = tuple(config.vocab_size if axis.name == "vocab" else axis.size for axis in spec.axes)
                run = spec.axes[-1].width if self.fused_by_head and len(parts) > 1 else 0
                widths = tuple(weights[part].shape[-1] for part in parts) if len(parts) > 1 else ()
                tensors.append(Tensor(name, tuple(parts), shape, transposed and len(shape) == 2, run, widths=widths))

        add(f"{self.root}.{self.embedding}.weight", ["embedding"])
        add(f"{self.root}.wpe.weight", ["position_embedding"])
        for leaf in ("weight", "bias"):
            add(f"{self.root}.{self.final_norm}.{leaf}", [f"final_norm.{leaf}"])
            add(f"{self.head}.{leaf}", [f"head_{leaf}"])
            for theirs, ours in self.block.items():
                for layer in range(config.num_layers):
                    parts = [f"blocks.{layer}.{part}.{leaf}" for part in ours.split()]
                    add(f"{self.root}.{self.layers}.{layer}.{theirs}.{leaf}", parts, self.transposed)
        return tensors
