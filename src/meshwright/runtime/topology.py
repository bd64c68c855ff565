"""Describes TPUs that this machine does not have, for the real TPU compiler to compile for.

It needs `jax[tpu]`, and is the only module that uses `jax.experimental.topologies`.
"""

import os
from typing import Any

from meshwright.runtime.devices import Hardware

# The compiler's name for each slice, and the GiB of a device that it lets a program use.
_SLICES = {"v3-8": ("v3:2x2", 15.48), "v4-8": ("v4:2x2x1", 30.75), "v5e-8": ("v5e:2x4", 15.75)}
# Without these, libtpu asks the cloud metadata server what machine this is.
_NO_METADATA_SERVER = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def absent_tpu(name: str) -> Hardware:
    import jax
    from jax.experimental import topologies

    os.environ.update(_NO_METADATA_SERVER, ALLOW_MULTIPLE_LIBTPU_LOAD="1")  # Compiling holds no chip.
    jax.config.update("jax_platforms", "cpu")
    topology, gibibytes = _SLICES[name]
    # A v4 chip's two cores act as one device, as they do on Cloud TPU.
    options = {"chip_config_name": "megacore"} if name.startswith("v4") else {}
    devices: Any = topologies.get_topology_desc(topology_name=topology, platform="tpu", **options).devices
    return Hardware(tuple(devices), "tpu", devices[0].device_kind, int(gibibytes * 2**30))
