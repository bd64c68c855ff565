"""A U-Net's fused attention, against the plain one."""

import functools

import jax
import numpy as np
import pytest

from meshwright.kernels.attention import cudnn
from meshwright.kernels.attention.across import attend_across
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.kernels.test_native import assert_close, normal, with_gradients


def check(kernel, num_keys, dtype="float32", tolerance=2e-5, mesh=MeshShape(data=2, model=2)):  # noqa: B008
    arrays = normal(0, (2, 128, 256), (2, 128, 256), *[(2, num_keys, 256)] * 2)
    cotangent, *arrays = (jax.numpy.asarray(each, dtype) for each in arrays)
    present = None if num_keys == 128 else np.arange(num_keys)[None] < np.array([[num_keys], [num_keys - 4]])
    mesh = build_mesh(mesh, jax.devices()[: int(np.prod(mesh))])
    fused, plain = (
        functools.partial(attend_across, num_heads=2, present=present, execution=Execution(mesh, dtype, attention=each))
        for each in (kernel, "plain")
    )
    assert "shard_map" in str(jax.make_jaxpr(fused)(*arrays))
    assert_close(with_gradients(fused, cotangent, *arrays), with_gradients(plain, cotangent, *arrays), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("num_keys", [5, 128, 133])
def test_splash_in_the_interpreter(num_keys):
    check("splash", num_keys)


def test_the_call_that_cudnn_is_given(monkeypatch):
    monkeypatch.setattr(cudnn, "attend_across", functools.partial(cudnn.attend_across, implementation="xla"))
    check("cudnn", 133)


@pytest.mark.gpu
@pytest.mark.parametrize("num_keys", [5, 133])
def test_cudnn(num_keys):
    check("cudnn", num_keys, "bfloat16", 3e-2, MeshShape())
