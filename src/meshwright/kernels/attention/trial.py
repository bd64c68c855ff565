"""Tries an accelerator's fused attention on a small input, before an encoder or a U-Net depends on it."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from meshwright.errors import first_line
from meshwright.io.terminal import warn, working
from meshwright.kernels.attention.across import attend_across
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution

_PLACES = 256


def compiles(execution: Execution, head_dims: Collection[int]) -> bool:
    """On this host. If not, it warns."""
    if execution.attention not in ("cudnn", "splash"):
        return True
    mesh = build_mesh(MeshShape(), execution.mesh.local_devices[:1])
    alone = Execution(mesh, execution.dtype, execution.platform, execution.attention)
    attend = jax.jit(functools.partial(attend_across, execution=alone), static_argnums=3)
    try:
        with working("Checking", "the attention kernel"), alone.precision():
            for dim in set(head_dims):
                places = jax.ShapeDtypeStruct((1, _PLACES, 2 * dim), alone.dtype, sharding=alone.sharding())
                for present in (None, jax.ShapeDtypeStruct((1, _PLACES), jnp.bool_, sharding=alone.sharding())):
                    attend.lower(places, places, places, 2, present).compile()
    except Exception as error:  # Pallas and cuDNN raise many kinds.
        warn(f"{execution.attention} attention did not compile, so the slower plain is used: {first_line(error)}")
        return False
    return True
