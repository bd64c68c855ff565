"""Logs written for these tests, around the messages that the libraries print."""

PACKAGES = "/opt/env/lib/python3.11/site-packages"
HARMLESS = """\
I0102 09:00:00.100000 77 xla_bridge.py:260] Unable to initialize backend 'tpu_driver': NOT_FOUND: Unable to find driver in registry given worker:
INFO:jax._src.xla_bridge:Unable to initialize backend 'rocm': module 'jaxlib.xla_extension' has no attribute 'GpuAllocatorConfig'
INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so: libtpu.so: cannot open shared object file
2026-01-02 09:00:00.2: E external/local_xla/xla/stream_executor/cuda/cuda_dnn.cc:9261] Unable to register cuDNN factory: one has already been registered
2026-01-02 09:00:00.3: W tensorflow/stream_executor/platform/default/dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: cannot open shared object file
2026-01-02 09:00:00.4: E tensorflow/stream_executor/cuda/cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected
2026-01-02 09:00:00.5: W external/tsl/bfc_allocator.cc:296] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.1GiB with freed_by_count=0. The caller indicates that this is not a failure
09:00:00.6 [I] Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices.
xla_bridge.py:841] Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so
train.py:9: DeprecationWarning: jax.tree_map is deprecated: use jax.tree.map
tcmalloc: large alloc 1073741824 bytes == 0x5566aa000000 @  0x7f11
step 1 loss 4.21 error_rate 0.5
"""  # noqa: E501


def traceback(error, *frames):
    lines = [f'  File "{path}", line 12, in run\n    work()\n' for path in ("/home/me/train.py", *frames)]
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def inside(package, error):
    return traceback(error, f"{PACKAGES}/{package}/core.py")
