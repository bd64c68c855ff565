"""Compares one training step of a small random model of each family, on all the devices, with the plain one."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from meshwright import registry
from meshwright.config.load import finetune_config, load_config, validated
from meshwright.config.pairs import PairsConfig
from meshwright.models.vit.family import DualEncoderModel, VitDescription
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import HostBatch
from meshwright.selftest.comparing import Comparison, difference, plain_execution
from meshwright.store.weight_source import FreshWeights
from meshwright.tasks.pairs.task import PairMatching
from meshwright.training.planner import Planner
from meshwright.training.step import Program
from meshwright.training.task import Task

_BOUNDS = {"float32": 1e-3, "bfloat16": 0.2}
_LEAST_BATCH = 8
_VOCABULARY = 256
LLAMA = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
_STACK = {"layers": 1, "width": 128, "heads": 2, "mlp": 256, "activation": "gelu", "epsilon": 1e-5}
_CLIP = {
    "name": "clip",
    "architecture": {
        "kind": "clip",
        "vision": _STACK | {"patch_size": 8},
        "text": _STACK | {"vocab_size": _VOCABULARY, "length": 16},
        "projection": 64,
    },
    "preprocessing": {"image_size": 32},
}


def from_preset(preset: str, changes: Mapping[str, Any], settings: Mapping[str, Any]) -> Task:
    config = load_config(preset, {"data.path": "unread", **changes, **settings})
    return registry.task_for(config).abstract(config, registry.LOADER)


def _dual_encoder(settings: Mapping[str, Any]) -> Task:
    description = validated(VitDescription, _CLIP, "The self-test's model")
    config = finetune_config("unread", ["unread"], {}, settings, "pairs")
    assert isinstance(config, PairsConfig)
    return PairMatching(DualEncoderModel(description, FreshWeights(0)), config)


_COATNET = {"widths": [32, 64], "depths": [1, 1], "kinds": "CT", "strides": [1, 2]}
_BACKBONE = {"layers": 1, "width": 128, "mlp": 256, "heads": 2}
_VATT = {"video": _BACKBONE, "audio": _BACKBONE, "text": _BACKBONE, "vocab_size": _VOCABULARY}
_UNET = {"widths": [64], "blocks": [1], "attention": ["both"]}
FAMILIES: dict[str, Callable[[Mapping[str, Any]], Task]] = {
    "decoder": functools.partial(from_preset, "decoder-tiny", {"model.architecture": LLAMA}),
    "CoAtNet": functools.partial(
        from_preset, "coatnet-tiny", {"model.architecture": _COATNET, "model.num_classes": 10}
    ),
    "CLIP": _dual_encoder,
    "VATT": functools.partial(from_preset, "vatt-tiny", {"model.architecture": _VATT}),
    "U-Net": functools.partial(from_preset, "imagen-tiny", {"model.architecture": _UNET, "data.max_tokens": 8}),
}


def compare(family: str, hardware: Hardware, dtype: str) -> Comparison:
    """The loss, and the gradient as one vector."""
    count = len(hardware.devices)
    batch_size = count * math.ceil(_LEAST_BATCH / count)
    mesh = f"fsdp={count // 2},model=2" if count % 4 == 0 else f"fsdp={count}"
    layout = {"mesh": mesh, "compute.micro_batch_size": batch_size, "compute.remat": "none", "compute.dtype": dtype}
    task = FAMILIES[family]({"batch_size": batch_size, "optimizer.clip_norm": 0, **layout})
    planner = Planner(task, hardware)
    chosen = planner.attention
    compiled = planner.compile()
    if planner.attention != chosen:
        raise RuntimeError(f"{chosen} attention did not compile, and a run would use {planner.attention}")
    plain = Program(task, compiled.program.optimizer, plain_execution(hardware), batch_size, 1, "float32")
    found = _loss_and_gradient(compiled.program, compiled.executable)
    expected = _loss_and_gradient(plain, plain.compile())
    return Comparison(mesh if count > 1 else "one device", difference(found, expected), _BOUNDS[dtype])


def _loss_and_gradient(program: Program, step: Any) -> tuple[np.ndarray, np.ndarray]:
    state, metrics = jax.device_get(step(*random_inputs(program)))
    first_moments = [each.ravel() for name, each in sorted(state["optimizer"].items()) if name.startswith("mu.")]
    return metrics["loss"], np.concatenate(first_moments)


def random_inputs(program: Program) -> tuple:
    """Those of the step. No weight is left at zero, as that would hide the gradients before it."""
    random = np.random.default_rng(0)
    task = program.task
    specs = {**task.trained, **task.buffers}
    weights = {
        name: spec.mean + (spec.std or 0.05) * random.standard_normal(spec.shape, np.float32)
        for name, spec in sorted(specs.items())
    }
    shapes = program.abstract_state()
    moments = {name: np.zeros(each.shape, np.float32) for name, each in shapes["optimizer"].items()}
    placed = jax.tree.map(lambda shape: shape.sharding, shapes)
    weights = jax.device_put(weights, placed["weights"] | placed.get("buffers", {}))
    state = program.first_state(weights, 0, jax.device_put(moments, placed["optimizer"]))
    count = program.micro_batch_size * program.num_micro_batches
    examples = _random_examples(task.blank(count), random)
    batch = program.place(
        lambda wanted: {name: each[wanted] for name, each in examples.items()}, range(count), program.num_micro_batches
    )
    return state, {}, batch, jax.device_put(np.float32(1e-4), program.execution.sharding())


def _random_examples(blank: HostBatch, random: np.random.Generator) -> HostBatch:
    def filled(name: str, array: np.ndarray) -> np.ndarray:
        if name in ("mask", "shares", "has_audio", "draws"):
            return np.ones(array.shape)
        if name in ("items", "texts") or name.startswith("kept_"):
            return np.broadcast_to(np.arange(array.shape[-1]), array.shape)
        if name in ("labels", "words"):
            return random.integers(1, 8, array.shape)
        if name == "times":
            return random.uniform(0.1, 0.9, array.shape)
        if name in ("pixels", "video"):  # Plain noise looks all alike, which makes a contrastive loss ill-conditioned.
            colours = random.integers(0, 192, (len(array), *[1] * (array.ndim - 2), 3))
            return colours + random.integers(0, 64, array.shape)
        if name == "audio":
            return np.sin(random.uniform(0.1, 3, (len(array), 1)) * np.arange(array.shape[1]))
        if name in ("tokens", "targets", "seeds", "text"):
            is_whole = np.issubdtype(array.dtype, np.integer)
            return random.integers(1, _VOCABULARY, array.shape) if is_whole else random.standard_normal(array.shape)
        return array

    return {name: filled(name, array).astype(array.dtype) for name, array in sorted(blank.items())}
