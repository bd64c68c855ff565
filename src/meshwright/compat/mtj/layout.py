"""mesh-transformer-jax's v1 model: its architecture as our decoder, and how its shards hold each of our weights."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from meshwright.compat.mtj.config import MtjArchitecture
from meshwright.kernels.relative import NUM_BUCKETS
from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.nn.attention import Attention
from meshwright.nn.mlp import Mlp
from meshwright.nn.rotary import Rotary
from meshwright.nn.weights import Copies, Weight, Weights, without_layer
from meshwright.parallel.mesh import divisors

NUM_FILES = 16  # In each shard's folder.
MOMENTS = ("mu", "nu")

# rows, columns: a shard has a slice. Otherwise each has a copy, and the model uses their sum or their mean, the
# first alone, or on each shard its own.
Join = Literal["rows", "columns", "sum", "mean", "first", "own"]


class Leaf(NamedTuple):
    label: tuple[str, str]  # Haiku's module and parameter, by which the leaves are sorted.
    name: str | None  # Ours. None is stored and never used.
    shape: tuple[int, ...]  # In one shard.
    join: Join
    transposed: bool = False


def decoder_config(model: MtjArchitecture) -> DecoderConfig:
    rotary = Rotary(model.rotary_width, interleaved=True) if model.rotary_width else None
    attention = Attention(num_heads=model.n_heads, num_kv_heads=model.n_heads, head_dim=model.head_dim, rotary=rotary)
    mlp = Mlp(size=4 * model.d_model, activation="gelu_tanh", bias=True)
    return DecoderConfig(
        vocab_size=model.n_vocab,
        max_positions=model.seq,
        hidden_size=model.d_model,
        layers=(LayerSpec(attention, mlp, "parallel_shared_norm"),) * model.layers,
        norm="layer" if model.norm.startswith("layernorm") else "l2",
        norm_epsilon=1e-5,
        norm_bias=model.norm not in ("layernorm-nobias", "rmsnorm", "scalenorm"),
        scalar_norm=model.norm.startswith("scalenorm"),
        learned_positions=model.pe == "fixed",
        relative_position_heads=model.n_heads if model.pe == "t5" else 0,
        embedding_bias=True,
        head_bias=True,
    )


def with_original_start(weights: Mapping[str, Weight], config: DecoderConfig) -> dict[str, Weight]:
    def deviation(name: str) -> float:
        if name in ("position_embedding", "relative_embedding"):
            return 0.02
        writes = name.endswith(("output.weight", "down.weight"))
        fan_in = config.vocab_size if name == "embedding" else config.hidden_size
        return (2 / config.num_layers if writes else 1) / fan_in**0.5

    return {
        name: dataclasses.replace(spec, std=deviation(name), truncated=True) if spec.std else spec
        for name, spec in weights.items()
    }


def shard_counts(model: MtjArchitecture) -> list[int]:
    return divisors(math.gcd(model.n_heads, model.n_vocab))


def _norm_leaves(model: MtjArchitecture, parent: str, ours: str) -> list[Leaf]:
    kinds: dict[str, tuple[str, Join]] = {
        "layernorm": ("replicated_layer_norm", "first"),
        "layernorm-nobias": ("replicated_layer_norm", "first"),
        "layernorm-desync": ("layer_norm", "own"),
    }
    module, join = kinds.get(model.norm, ("rms_norm", "mean"))
    shape = () if model.norm.startswith("scalenorm") else (model.d_model,)
    found = [Leaf((f"{parent}/~/{module}", "scale"), f"{ours}.weight", shape, join)]
    if model.norm not in ("rmsnorm", "scalenorm"):
        name = None if model.norm == "layernorm-nobias" else f"{ours}.bias"
        found.append(Leaf((f"{parent}/~/{module}", "offset"), name, shape, join))
    return found


def leaves(model: MtjArchitecture, num_shards: int) -> list[Leaf]:
    """The parameters in the order of the files, which carry no names."""
    width = model.d_model
    part = model.d_model // num_shards
    vocab = model.n_vocab // num_shards
    found = [
        Leaf(("embedding_shard/~/linear", "b"), "embedding_bias", (width,), "sum"),
        Leaf(("embedding_shard/~/linear", "w"), "embedding", (vocab, width), "rows"),
        Leaf(("projection_shard/~/linear", "b"), "head_bias", (vocab,), "rows"),
        Leaf(("projection_shard/~/linear", "w"), "head_weight", (width, vocab), "columns", True),
        *_norm_leaves(model, "projection_shard", "final_norm"),
    ]
    if model.pe == "fixed":
        found.append(Leaf(("embedding_shard", "pos_embs"), "position_embedding", (model.seq, part), "columns"))
    if model.pe == "t5":
        shape = (model.n_heads // num_shards, NUM_BUCKETS)
        found.append(Leaf(("relative_position_embs", "rel_embedding"), "relative_embedding", shape, "rows", True))
    for layer in range(model.layers):
        linear = f"layer_{layer}/~/linear"
        block = f"blocks.{layer}"
        found += [
            Leaf((linear, "w"), f"{block}.attention.query.weight", (width, part), "columns"),
            Leaf((f"{linear}_1", "w"), f"{block}.attention.value.weight", (width, part), "columns"),
            Leaf((f"{linear}_2", "w"), f"{block}.attention.key.weight", (width, part), "columns"),
            Leaf((f"{linear}_3", "w"), f"{block}.attention.output.weight", (part, width), "rows"),
            Leaf((f"{linear}_4", "b"), f"{block}.mlp.up.bias", (4 * part,), "rows"),
            Leaf((f"{linear}_4", "w"), f"{block}.mlp.up.weight", (width, 4 * part), "columns"),
            Leaf((f"{linear}_5", "b"), f"{block}.mlp.down.bias", (width,), "sum"),
            Leaf((f"{linear}_5", "w"), f"{block}.mlp.down.weight", (4 * part, width), "rows"),
            *_norm_leaves(model, f"layer_{layer}", f"{block}.attention_norm"),
        ]
    return sorted(found, key=lambda leaf: leaf.label)


class Slot(NamedTuple):
    """A place in a shard's flat state: a parameter, one of its moments, or without a leaf a counter."""

    part: Literal["weight", "mu", "nu", "adam_count", "schedule_count", "step"]
    leaf: Leaf | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape if self.leaf else ()

    def __str__(self) -> str:
        moment = f"Adam's {self.part} of " if self.part in MOMENTS else ""
        return moment + " ".join(self.leaf.label) if self.leaf else self.part


def slots(model: MtjArchitecture, num_shards: int, full: bool) -> list[Slot]:
    parameters = leaves(model, num_shards)
    moments = [*(Slot("mu", leaf) for leaf in parameters), *(Slot("nu", leaf) for leaf in parameters)]
    optimizer = [Slot("adam_count"), *moments, Slot("schedule_count")] if full else []
    return [*optimizer, *(Slot("weight", leaf) for leaf in parameters), Slot("step")]


def file_places(num_slots: int) -> list[tuple[int, str]]:
    """The file and the member that hold each slot."""
    runs = np.array_split(np.arange(num_slots), NUM_FILES)
    return [(file, f"arr_{index}.npy") for file, run in enumerate(runs) for index in range(len(run))]


def leaf_copies(leaf: Leaf, num_shards: int) -> Copies:
    """How the original's collectives spread a weight's gradient over its shards."""
    if leaf.join == "sum":
        return Copies(count=num_shards, pace=num_shards)
    if leaf.join == "mean":
        return Copies(count=num_shards, share=1 / num_shards)
    # Every shard gathers the whole table of positions, and the transpose of that sums their equal gradients.
    return Copies(share=num_shards) if leaf.name == "position_embedding" else Copies()


def with_copies(weights: Weights, model: MtjArchitecture, num_shards: int) -> Weights:
    """The weights, marked so that they train as they would on the original's shards."""
    copies = {
        without_layer(leaf.name): leaf_copies(leaf, num_shards) for leaf in leaves(model, num_shards) if leaf.name
    }
    return {
        name: dataclasses.replace(spec, copies=copies.get(without_layer(name), Copies()))
        for name, spec in weights.items()
    }


def moment_scale(slot: Slot, num_shards: int) -> float:
    """A stored moment over that of the weight's true gradient."""
    assert slot.leaf
    return leaf_copies(slot.leaf, num_shards).share ** {"weight": 0, "mu": 1, "nu": 2}[slot.part]
