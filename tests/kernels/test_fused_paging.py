"""The accelerators' paged kernels: interpreted against the plain loop, lowered for their platform, and on a GPU run."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.engine.placement import Placement
from meshwright.engine.programs import Programs, step_arguments
from meshwright.engine.shapes import Chunk, Shapes
from meshwright.kernels.attention import paged
from meshwright.kernels.attention.paged import hopper, ragged
from meshwright.kernels.attention.plain import Pattern
from meshwright.kernels.tuning import TUNING
from meshwright.nn.attention import Attention
from meshwright.nn.weights import abstract, fill, named
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.support import tiny

PLATFORMS = {"ragged": "tpu", "hopper": "gpu"}
WIDE_HEADS = tiny.LLAMA | {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


@contextlib.contextmanager
def interpreting(kernel, monkeypatch):
    """Neither interpreter has a public way to run these kernels yet."""
    if kernel == "ragged":
        from jax._src.literals import TypedInt
        from jax.experimental.pallas.tpu import force_tpu_interpret_mode

        monkeypatch.setattr(TypedInt, "shape", (), raising=False)  # The interpreter asks a plain index for its shape.
        mode = force_tpu_interpret_mode(True)
    else:
        if jax.__version_info__ < (0, 12):
            pytest.skip("needs JAX 0.12 or later")
        from jax._src.pallas.mosaic_gpu.interpret import params

        mode = params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True))
    with mode, jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def two_steps(layer, execution, prompts):
    """The prompts but the last, in scattered pages; then a token of each beside that last prompt."""
    shapes = Shapes(execution.platform, 4, 512, 128)
    pages = np.random.default_rng(0).permutation(128).reshape(4, 32)
    first = [Chunk([0] * count, 0, pages[text]) for text, count in enumerate(prompts[:-1])]
    second = [Chunk([0], len(each.tokens), each.pages) for each in first] + [Chunk([0] * prompts[-1], 0, pages[-1])]
    cache = jax.tree.map(lambda spec: jnp.full(spec.shape, 9, execution.dtype), layer.cache(128, execution))
    random = np.random.default_rng(1)
    for chunks, size in ((first, 512), (second, 32)):
        _, paging = shapes.lay_out(chunks, size)
        inputs = [
            (scale * random.standard_normal((size, heads, layer.head_dim))).astype(execution.dtype)
            for heads, scale in ((layer.num_heads, 0.3), (layer.num_kv_heads, 1), (layer.num_kv_heads, 1))
        ]
        pattern = Pattern(layer.window, layer.soft_cap)
        mixed, cache = jax.jit(paged.attend, static_argnums=(5, 6))(*inputs, cache, paging, pattern, execution)
        yield np.asarray(mixed, np.float32)[paging.slots >= 0]


def assert_like_the_loop(layer, execution, prompts):
    expected = two_steps(layer, dataclasses.replace(execution, paged_attention="loop"), prompts)
    for got, wanted in zip(two_steps(layer, execution, prompts), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.04, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", PLATFORMS)
@pytest.mark.parametrize(("window", "soft_cap", "prompts"), [(None, None, (401, 63, 1, 9)), (70, 3.0, (300, 64, 17))])
def test_interpreted(kernel, window, soft_cap, prompts, monkeypatch):
    monkeypatch.setattr(ragged, "_MOST_TABLE_ENTRIES", 96)  # Three slots a call.
    monkeypatch.setattr(hopper, "_MOST_SPLITS", 2)  # So that a split has more blocks than buffers.
    mesh = build_mesh(MeshShape(), jax.devices("cpu")[:1])
    execution = Execution(mesh, jnp.dtype("bfloat16"), PLATFORMS[kernel], paged_attention=kernel)
    layer = Attention(num_heads=4, num_kv_heads=2 if window else 1, head_dim=64, window=window, soft_cap=soft_cap)
    with interpreting(kernel, monkeypatch):
        assert_like_the_loop(layer, execution, prompts)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "window"), [(64, None), (128, 70), (256, None)])
def test_on_a_gpu(dim, window):
    if not jax.devices()[0].compute_capability.startswith("9."):
        pytest.skip("needs an NVIDIA GPU of the Hopper generation")
    execution = Execution(build_mesh(MeshShape(), jax.devices()[:1]), jnp.bfloat16, "gpu", paged_attention="hopper")
    assert_like_the_loop(Attention(num_heads=8, num_kv_heads=2, head_dim=dim, window=window), execution, (401, 63, 9))


def placed(kernel, monkeypatch, architecture=WIDE_HEADS, mesh=None, dtype=None, quantize=None):
    monkeypatch.setattr(Hardware, "generation", {"ragged": 5.0, "hopper": 9.0}[kernel])
    hardware = Hardware(tuple(jax.devices("cpu")[:2]), PLATFORMS[kernel], "mock", 2**34)
    return Placement.choose(tiny.decoder_config(architecture), hardware, mesh, dtype, quantize)


@pytest.mark.parametrize(("mesh", "quantize"), [(None, None), ("model=2", "int4")])
@pytest.mark.parametrize(("kernel", "call"), [("ragged", "tpu_custom_call"), ("hopper", "mosaic_gpu")])
def test_a_whole_decoding_step_lowers_as_one_program(kernel, call, mesh, quantize, monkeypatch):
    placement = placed(kernel, monkeypatch, mesh=mesh, quantize=quantize)
    execution = placement.execution
    model = fill(placement.blueprint, abstract(named(placement.blueprint), execution.mesh, execution.dtype))
    programs = Programs(model.config, execution, tiny.VOCAB_SIZE)
    caches, feed, reading = step_arguments(programs, Shapes(execution.platform, 16, 128, 64), 16)
    with as_if_on_a_tpu(monkeypatch), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        traced = jax.jit(programs.whole_step).trace(caches, model, feed, reading)
        assert call in traced.lower(lowering_platforms=("tpu" if kernel == "ragged" else "cuda",)).as_text()


@contextlib.contextmanager
def as_if_on_a_tpu(monkeypatch):
    """Pallas asks the device for its kind."""
    from jax.experimental.pallas import tpu

    namespace = tpu.get_tpu_info.__wrapped__.__globals__
    monkeypatch.setitem(namespace, "get_device_kind", lambda: "TPU v5 lite")
    monkeypatch.setitem(namespace, "get_num_device_cores", lambda: 1)
    yield


@pytest.mark.parametrize("kernel", PLATFORMS)
def test_a_kernel_that_does_not_fit_or_is_not_wanted_is_not_chosen(kernel, monkeypatch):
    odd = tiny.LLAMA | {"num_attention_heads": 3, "num_key_value_heads": 3}
    assert placed(kernel, monkeypatch, odd).execution.paged_attention == "loop"
    monkeypatch.setenv("MESHWRIGHT_KERNELS", "plain")
    assert placed(kernel, monkeypatch).execution.paged_attention == "loop"


@pytest.mark.parametrize("fault", ["does not compile", "is wrong", None])
def test_a_kernel_is_tried_before_it_is_trusted(fault, monkeypatch, capsys):
    def stand_in(query, cache, paging, pattern):
        blocking = paged.loop.Blocking(1, 256, 4)
        right = paged.loop._attend_blocks(query, cache, paging, paging.single_blocks, None, None, pattern, blocking)
        return right * 2 if fault else right

    if fault != "does not compile":  # The real one cannot, on a CPU.
        monkeypatch.setattr(hopper, "attend_singles", stand_in)
    monkeypatch.setitem(TUNING, "gpu", dataclasses.replace(TUNING["gpu"], decoding_options={}))
    assert placed("hopper", monkeypatch).tried(False).execution.paged_attention == ("loop" if fault else "hopper")
    assert ("is not in use" in capsys.readouterr().err) == bool(fault)
