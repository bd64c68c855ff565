"""Puts LoRA adapters on the linear layers in an encoder's blocks."""

from collections.abc import Sequence
from typing import Any, TypeVar

from meshwright.errors import InputError, suggest
from meshwright.nn.linear import Linear
from meshwright.nn.weights import fill, named

T = TypeVar("T")
_USUAL = ("query", "key", "value", "out", "output", "gate", "up", "down", "expand", "project")
_PEFT_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out", "fc1": "up", "fc2": "down"}


def _is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def _kind(name: str, node: Any) -> str | None:
    """What `lora.targets` calls this layer, if it can take an adapter."""
    parts = name.split(".")
    return parts[-1] if _is_linear(node) and "blocks" in parts else None


def adapter_targets(blueprint: Any, wanted: Sequence[str] | None) -> list[str]:
    """The kinds of layer to adapt, checked and in our spelling."""
    present = {_kind(name, node) for name, node in named(blueprint, _is_linear).items()}
    available = [kind for kind in _USUAL if kind in present]
    targets = [_PEFT_NAMES.get(name.lower(), name.lower()) for name in wanted or available]
    for name in targets:
        if name not in available:
            fix = suggest(name, available)
            raise InputError(f"lora.targets names {name!r}, and this model has no such layer.", fix)
    return [kind for kind in available if kind in targets]


def with_adapters(blueprint: T, targets: Sequence[str], rank: int, alpha: float) -> T:
    nodes = {
        name: node.with_adapter(rank, alpha) if _kind(name, node) in targets else node
        for name, node in named(blueprint, _is_linear).items()
    }
    return fill(blueprint, nodes, _is_linear)
