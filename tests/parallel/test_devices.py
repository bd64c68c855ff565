import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.parallel import devices
from meshwright.parallel.mesh import MeshShape, all_shapes, parse_mesh
from meshwright.parallel.sharding import Axis, mesh_axes


@given(st.integers(1, 512), st.data())
def test_every_mesh_reads_back_from_its_name(count, data):
    shape = data.draw(st.sampled_from(all_shapes(count)))
    assert (
        parse_mesh(str(shape), count) == parse_mesh(f"Model = {shape.model}, FSDP=-1 data={shape.data}", count) == shape
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data=3", "needs 3 devices, and this machine has 8"),
        ("fdsp=8", "'fsdp'"),
        ("data=0", "positive"),
        ("data=-1,model=-1", "more than one"),
    ],
)
def test_impossible_meshes(text, message):
    with pytest.raises(InputError, match=message):
        parse_mesh(text, 8)


def test_an_axis_that_does_not_divide_is_replicated():
    sizes = MeshShape(2, 2, 2)._asdict()
    assert mesh_axes([Axis("embed", 576), Axis("heads", 9, 64)], sizes) == [("fsdp",), ()]
    assert mesh_axes([Axis("batch", 8), Axis("embed", 576), Axis("mlp", 4)], sizes) == [
        ("data", "fsdp"),
        (),
        ("model",),
    ]


def test_attached_accelerators_are_seen_without_their_libraries(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    card = tmp_path / "sys/bus/pci/devices/0000:00:04.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x1ae0\n")
    for product, expected in (("0x0042", None), ("0x005e", "tpu")):  # Google's network card, then a v4.
        (card / "device").write_text(product)
        assert devices._attached_accelerator(tmp_path) == expected
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    assert devices._attached_accelerator(tmp_path) == "gpu"


def test_there_is_no_silent_fall_back_to_the_cpu():
    # JAX is made to find only the CPU without being started, so that it probes for nothing.
    script = """
import types, jax
from meshwright.parallel import devices
jax.devices = lambda platform: [types.SimpleNamespace(platform="cpu")]
devices._attached_accelerator = lambda: "gpu"
devices.find_hardware()
"""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "has a GPU, but JAX found only the CPU" in result.stderr
    assert ".[cuda]" in result.stderr


@pytest.mark.parametrize(
    ("kind", "teraflops"), [("TPU v4", 275), ("TPU v5 lite", 197), ("TPU v5", 459), ("NVIDIA H100 80GB HBM3", 989)]
)
def test_published_peaks(kind, teraflops):
    hardware = devices.Hardware((None, None), "tpu" if "TPU" in kind else "gpu", kind, 0)
    assert devices.peak_flops(hardware, "bfloat16") == 2e12 * teraflops


@pytest.mark.parametrize(
    ("kind", "dtype", "flops"),
    [
        ("NVIDIA RTX A1000", "bfloat16", None),
        ("Tesla T4", "float32", 8.1e12),
        ("NVIDIA A100-SXM4-40GB", "float32", 19.5e12),
    ],
)
def test_a_peak_is_of_that_gpu_in_that_type(kind, dtype, flops):
    assert devices.published_flops(kind, dtype) == flops


@pytest.mark.parametrize(("platform", "num_hosts", "is_on"), [("gpu", 1, True), ("gpu", 2, False), ("tpu", 2, True)])
def test_several_gpu_hosts_get_no_compile_cache_of_their_own(monkeypatch, platform, num_hosts, is_on):
    config = Mock(values={"jax_compilation_cache_dir": None})
    monkeypatch.setattr(devices, "jax", Mock(config=config))
    devices._use_compile_cache(platform, num_hosts)
    assert config.update.called == is_on
