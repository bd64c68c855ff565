"""Each weight is described once; its sharding, its start and its memory all follow from that.

A *blueprint* is a model whose leaves are `Weight` descriptions. Putting arrays in their place gives
the model itself. Outside the model, weights travel as a flat mapping from dotted names to arrays,
which is also what checkpoints hold.
"""

import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meshwright.parallel.sharding import Axis, sharding_for, size_per_device

T = TypeVar("T")
Arrays = dict[str, jax.Array]
Weights = Mapping[str, "Weight"]


@dataclass(frozen=True)
class Copies:
    """Trains a weight as if it were `count` copies, each of which gets `share` of its gradient.

    The weight moves `pace` times as far as one copy does.
    """

    count: int = 1
    share: float = 1.0
    pace: float = 1.0


@dataclass(frozen=True)
class Weight:
    """Starts as `mean` plus normal noise of deviation `std`, which `truncated` keeps within two deviations."""

    axes: tuple[Axis, ...]
    mean: float = 0.0
    std: float = 0.0
    dtype: str | None = None  # Of one that is quantised, or that must stay in float32.
    truncated: bool = False
    decayed: bool = True  # Weight decay applies to matrices, unless they say otherwise.
    table: bool = False  # Whether its rows are looked up, as an embedding's are.
    layers: tuple[int, ...] = ()  # Of a stacked weight, the layers that its first axis runs over.
    copies: Copies = Copies()
    trained: bool = True  # Or else it is a buffer, which has no gradient.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked(self) -> bool:
        return bool(self.layers)

    @property
    def by_expert(self) -> bool:
        return len(self.axes) > self.stacked + 1 and self.axes[self.stacked].name == "experts"

    @property
    def by_token(self) -> bool:
        return bool(self.axes) and self.axes[0].name == "vocab"

    @property
    def num_leading(self) -> int:
        """How many of its first axes run over layers and experts, each of which has a weight of its own."""
        return self.stacked + self.by_expert

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) - self.num_leading >= 2

    @property
    def is_projection(self) -> bool:
        """A matrix that is only ever multiplied."""
        return self.is_matrix and not self.table


def weight(*axes: Axis, mean: float = 0.0, std: float = 0.0, table: bool = False) -> Any:
    """A `Weight`, typed so that it can stand where the array will."""
    return Weight(axes, mean, std, table=table)


def exact_weight(*axes: Axis, mean: float = 0.0, std: float = 0.0, trained: bool = True) -> Any:
    """A small one that stays in float32, whatever the compute type is."""
    return Weight(axes, mean, std, "float32", trained=trained)


def static(**options: Any) -> Any:
    """Marks a field of a module as a setting, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def module(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves of a tree by dotted name, such as `blocks.attention.query.weight`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def fill(blueprint: T, arrays: Mapping[str, Any], is_leaf: Callable[[Any], bool] | None = None) -> T:
    """The inverse of `named`."""
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], blueprint, is_leaf=is_leaf)


def bytes_per_device(weights: Mapping[str, Weight], mesh_sizes: Mapping[str, int], dtype: Any) -> int:
    return sum(
        jnp.dtype(spec.dtype or dtype).itemsize * size_per_device(spec.axes, mesh_sizes) for spec in weights.values()
    )


def abstract(weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> dict[str, Any]:
    """Stand-ins for the arrays, to compile with or restore into."""
    return {
        name: jax.ShapeDtypeStruct(spec.shape, spec.dtype or dtype, sharding=sharding_for(spec.axes, mesh))
        for name, spec in weights.items()
    }


def stack(blueprint: T, layers: tuple[int, ...]) -> T:
    """Gives every weight a leading axis over these layers."""
    axis = Axis("layers", len(layers))
    return jax.tree.map(lambda leaf: dataclasses.replace(leaf, axes=(axis, *leaf.axes), layers=layers), blueprint)


def unstack(stacked: T) -> list[T]:
    leaves, structure = jax.tree.flatten(stacked)
    return [jax.tree.unflatten(structure, arrays) for arrays in zip(*map(jnp.unstack, leaves), strict=True)]


def layer_names(name: str, spec: Weight) -> list[str]:
    """What the layers of a stacked weight are called when they are separate. Any other weight keeps its name."""
    root, _, rest = without_layer(name).partition(".")
    return [f"{root}.{layer}.{rest}" for layer in spec.layers] or [name]


def layer_places(weights: Mapping[str, Weight]) -> dict[str, tuple[str, int | None]]:
    """The inverse of `layer_names`: the weight that holds each separate one, and its index if that is a stack."""
    return {
        separate: (name, index if spec.stacked else None)
        for name, spec in weights.items()
        for index, separate in enumerate(layer_names(name, spec))
    }


def without_layer(name: str) -> str:
    """Gives `blocks.mlp.up.bias` for the layer `blocks.3.mlp.up.bias`, and the stack `blocks.from_3.mlp.up.bias`."""
    return re.sub(r"^(\w+)\.(from_)?\d+\.", r"\1.", name)


def initialise(weights: Mapping[str, Weight], mesh: Mesh, seed: int) -> Arrays:
    """Fresh weights, each device drawing its own slice. Mesh and stacking leave them the same."""
    arrays = {}
    for name, spec in weights.items():
        salts = np.array([zlib.crc32(each.encode()) for each in layer_names(name, spec)], np.uint32)
        arrays[name] = _draw(spec, mesh)(np.uint32(seed), salts)
    return arrays


@functools.lru_cache(maxsize=64)
def _draw(spec: Weight, mesh: Mesh) -> Callable[..., jax.Array]:
    def draw(seed: jax.Array, salts: jax.Array) -> jax.Array:
        if not spec.std:
            return jnp.full(spec.shape, spec.mean, spec.dtype or jnp.float32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), salts)
        normal: Any = (
            functools.partial(jax.random.truncated_normal, lower=-2, upper=2) if spec.truncated else jax.random.normal
        )
        noise = jax.vmap(lambda key: normal(key, shape=spec.shape[spec.stacked :], dtype=jnp.float32))(keys)
        return spec.mean + spec.std * noise.reshape(spec.shape)

    return jax.jit(draw, out_shardings=sharding_for(spec.axes, mesh))
