"""Compiles the gptj-6b training step for TPUs that are not here, and lowers it for CUDA.

Usage: compile_gptj.py v3-8|v4-8|v5e-8|cuda [KEY=VALUE...]

The TPU targets need `jax[tpu]`. Nothing is run, and no weight is allocated.
"""

import json
import sys
import time

import jax

from meshwright.config.load import load_config
from meshwright.config.overrides import parse_overrides
from meshwright.parallel.devices import Hardware
from meshwright.parallel.topology import find_target
from meshwright.registry import LOADER
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.planner import Planner


def main(target: str, settings: list[str]) -> None:
    chosen = {"data.path": "unread", "compute.scan": True}
    if target == "cuda":
        # cuDNN's attention can be traced only where cuDNN is installed.
        chosen |= {"compute.dtype": "bfloat16", "compute.attention": "blockwise"}
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        hardware = Hardware(tuple(jax.devices()), "gpu", "NVIDIA A100", 30 * 2**30)
    else:
        hardware = find_target(target).for_compiler()
    config = load_config("gptj-6b", chosen | parse_overrides(settings))
    planner = Planner(NextToken.abstract(config, LOADER), hardware)
    start = time.perf_counter()
    if target == "cuda":
        layout = planner.candidates[0]
        result = {"stablehlo_chars": len(planner.program(layout).lower("cuda").as_text())}
    else:
        compiled = planner.compile()
        layout = compiled.layout
        result = {
            "gib_a_device": round(compiled.bytes_per_device / 2**30, 2),
            "gib_allowed": round(hardware.bytes_per_device / 2**30, 2),
        }
    seconds = round(time.perf_counter() - start)
    print(json.dumps({"target": target, "layout": str(layout), "attention": planner.attention, **result, "s": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
