"""Runs inside the environment under examination, as `python -c`. It needs only Python 3.6 and its standard library.

Each result is a line of JSON after `MARK`, so that what it found before a crash is not lost.
"""

import email.parser
import faulthandler
import importlib
import importlib.util
import json
import os
import platform
import re
import sys
import time
import traceback
from typing import Any  # Later typing syntax is quoted, for old Pythons.

MARK = "@meshwright "


def tell(**result: Any) -> None:
    print("\n" + MARK + json.dumps(result), flush=True)


def distributions() -> "list[dict[str, Any]]":
    """In the order of the search path, so the first of a name is the one that is imported."""
    found = []
    for folder in filter(os.path.isdir, dict.fromkeys(os.path.realpath(each) for each in sys.path)):
        for entry in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
            file = os.path.join(folder, entry, "METADATA" if entry.endswith(".dist-info") else "PKG-INFO")
            if not (entry.endswith((".dist-info", ".egg-info")) and os.path.isfile(file)):
                continue
            with open(file, encoding="utf-8", errors="replace") as stream:
                headers = email.parser.Parser().parsestr(stream.read(2**17).partition("\n\n")[0], headersonly=True)
            name = re.sub(r"[-_.]+", "-", headers.get("Name", "")).lower()
            requires = headers.get_all("Requires-Dist", [])
            python = headers.get("Requires-Python", "")
            found.append(
                {
                    "name": name,
                    "version": headers.get("Version", ""),
                    "folder": folder,
                    "requires": requires,
                    "python": python,
                }
            )
    return found


def origin(module: str) -> "str | None":
    spec = importlib.util.find_spec(module)
    return spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))  # type: ignore[return-value]


def facts(modules: "list[str]") -> None:
    tell(
        executable=sys.executable,
        python=platform.python_version(),
        system=platform.system(),
        machine=platform.machine(),
        distributions=distributions(),
        origins={module: origin(module) for module in modules},
    )


def arithmetic() -> "dict[str, Any]":
    """A matmul whose inner axis is split over the devices, so that its sum is an all-reduce."""
    import jax
    import numpy as np

    devices = jax.local_devices()
    size = 128
    count = len(devices)
    random = np.random.RandomState(0)
    left, right = (
        random.randint(-2, 3, shape).astype("float32") for shape in ((size, count, size), (count, size, size))
    )
    if hasattr(getattr(jax, "sharding", None), "NamedSharding"):
        mesh = jax.sharding.Mesh(np.array(devices), ("x",))
        spec = jax.sharding.PartitionSpec
        split = [
            jax.device_put(each, jax.sharding.NamedSharding(mesh, spec(*axes)))
            for each, axes in ((left, (None, "x")), (right, ("x",)))
        ]
        product = jax.jit(lambda a, b: jax.numpy.einsum("ick,ckj->ij", a, b))(*split)
    else:
        product = jax.pmap(lambda a, b: jax.lax.psum(a @ b, "x"), "x")(left.swapaxes(0, 1), right)[0]
    error = float(
        np.abs(np.asarray(product) - np.einsum("ick,ckj->ij", left, right)).max()
    )  # Small integers are exact.
    return {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": count, "error": error}


def attempt(steps: "list[str]", limit_s: float) -> None:
    """A step is a module to import, or `arithmetic`."""
    faulthandler.enable()
    for step in steps:
        tell(started=step)
        faulthandler.dump_traceback_later(limit_s, exit=True)
        start = time.time()
        try:
            result = arithmetic() if step == "arithmetic" else {"imported": bool(importlib.import_module(step))}
        except (Exception, SystemExit):
            tell(failed=step, traceback=traceback.format_exc())
            if step == "jax":
                return
        else:
            tell(passed=step, seconds=time.time() - start, **result)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    if sys.argv[1] == "facts":
        facts(sys.argv[2:])
    else:
        attempt(sys.argv[2:], float(sys.argv[1]))
    sys.stderr.flush()
    os._exit(0)  # A runtime's own shutdown can be slow, or hang.
