"""Puts LoRA adapters on a model's layers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from meshwright.errors import InputError, suggest
from meshwright.nn.weights import fill, named

T = TypeVar("T")


class Adaptable(NamedTuple):
    """The layers of a family that can take an adapter."""

    within: tuple[str, ...]  # The parts of the model that hold them.
    kinds: tuple[str, ...]  # What `lora.targets` calls them.
    peft_names: Mapping[str, str]

    def kind(self, name: str, node: Any) -> str | None:
        parts = name.split(".")
        return parts[-1] if _takes_adapter(node) and not set(parts).isdisjoint(self.within) else None


ENCODER_LAYERS = Adaptable(
    ("blocks",),
    ("query", "key", "value", "out", "output", "gate", "up", "down", "expand", "project"),
    {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out", "fc1": "up", "fc2": "down"},
)


def _takes_adapter(node: Any) -> bool:
    return hasattr(node, "with_adapter")


def adapter_targets(blueprint: Any, wanted: Sequence[str] | None, layers: Adaptable = ENCODER_LAYERS) -> list[str]:
    """The kinds of layer to adapt, checked and in our spelling."""
    present = {layers.kind(name, node) for name, node in named(blueprint, _takes_adapter).items()}
    available = [kind for kind in layers.kinds if kind in present]
    targets = [layers.peft_names.get(name.lower(), name.lower()) for name in wanted or available]
    for name in targets:
        if name not in available:
            fix = suggest(name, available)
            raise InputError(f"lora.targets names {name!r}, and this model has no such layer.", fix)
    return [kind for kind in available if kind in targets]


def with_adapters(
    blueprint: T, targets: Sequence[str], rank: int, alpha: float, layers: Adaptable = ENCODER_LAYERS
) -> T:
    nodes = {
        name: node.with_adapter(rank, alpha) if layers.kind(name, node) in targets else node
        for name, node in named(blueprint, _takes_adapter).items()
    }
    return fill(blueprint, nodes, _takes_adapter)
