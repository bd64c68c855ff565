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


@dataclass(frozen=True)
class Weight:
    """Starts as `mean` plus normal noise of deviation `std`, which `truncated` keeps within two deviations.

    Only a quantised weight has a `dtype` of its own.
    """

    axes: tuple[Axis, ...]
    mean: float = 0.0
    std: float = 0.0
    dtype: str | None = None
    truncated: bool = False
    decayed: bool = True  # Weight decay applies to matrices, unless they say otherwise.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked(self) -> bool:
        """Whether the first axis runs over layers."""
        return self.axes[0].name == "layers"

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) - self.stacked >= 2

    @property
    def is_projection(self) -> bool:
        """A matrix that is multiplied, not a table whose rows are looked up."""
        return self.is_matrix and self.axes[0].name not in ("vocab", "positions")


@dataclass(frozen=True)
class Copies:
    """Trains a weight as if it were `count` copies, each of which gets `share` of its gradient.

    The weight moves `pace` times as far as one copy does.
    """

    count: int = 1
    share: float = 1.0
    pace: float = 1.0


def weight(*axes: Axis, mean: float = 0.0, std: float = 0.0) -> Any:
    """A `Weight`, typed so that it can stand where the array will."""
    return Weight(axes, mean, std)


def static(**options: Any) -> Any:
    """Marks a field of a module as a setting, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def module(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named(tree: Any) -> dict[str, Any]:
    """The leaves of a tree by dotted name, such as `blocks.attention.query.weight`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def fill(blueprint: T, arrays: Mapping[str, Any]) -> T:
    """The inverse of `named`."""
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], blueprint)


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


def stack(blueprint: T, num_layers: int) -> T:
    """Gives every weight a leading axis of layers."""
    layers = Axis("layers", num_layers)
    return jax.tree.map(lambda leaf: dataclasses.replace(leaf, axes=(layers, *leaf.axes)), blueprint)


def layer_name(name: str, layer: int) -> str:
    """What one layer of a stacked weight is called when the layers are separate."""
    return name.replace(".", f".{layer}.", 1)


def stacked_name(name: str) -> tuple[str, int | None]:
    """The inverse of `layer_name`. A weight outside the layers keeps its name."""
    match = re.fullmatch(r"(\w+)\.(\d+)\.(.+)", name)
    return (f"{match[1]}.{match[3]}", int(match[2])) if match else (name, None)


def initialise(weights: Mapping[str, Weight], mesh: Mesh, seed: int) -> Arrays:
    """Fresh float32 weights, each device drawing its own slice. Mesh and stacking leave them the same."""
    arrays = {}
    for name, spec in weights.items():
        names = [layer_name(name, layer) for layer in range(spec.shape[0])] if spec.stacked else [name]
        salts = np.array([zlib.crc32(each.encode()) for each in names], np.uint32)
        arrays[name] = _draw(spec, mesh)(np.uint32(seed), salts)
    return arrays


@functools.lru_cache(maxsize=64)
def _draw(spec: Weight, mesh: Mesh) -> Callable[..., jax.Array]:
    def draw(seed: jax.Array, salts: jax.Array) -> jax.Array:
        if not spec.std:
            return jnp.full(spec.shape, spec.mean, jnp.float32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), salts)
        normal: Any = (
            functools.partial(jax.random.truncated_normal, lower=-2, upper=2) if spec.truncated else jax.random.normal
        )
        noise = jax.vmap(lambda key: normal(key, shape=spec.shape[spec.stacked :], dtype=jnp.float32))(keys)
        return spec.mean + spec.std * noise.reshape(spec.shape)

    return jax.jit(draw, out_shardings=sharding_for(spec.axes, mesh))
