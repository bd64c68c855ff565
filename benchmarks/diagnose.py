"""Times `doctor`, and `explain` on logs from 20 kB to 1 GB."""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from measure import measure

_FAILURE = b"""Traceback (most recent call last):
  File "train.py", line 9, in <module>
jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes.
"""
_LINES = (
    "[rank{0}]: \x1b[32mINFO\x1b[0m step {1} loss {2:.4f}\r\n",
    " {0}%|####  | {1}/999999 [00:01<09:59, {2:.2f}it/s]\r",
    "I0102 09:00:00.{1} {0} xla_bridge.py:1] Unable to initialize backend 'tpu': Failed to open libtpu.so\n",
    '[rank{0}]:   File "loader.py", line {1}, in retry\n[rank{0}]: ConnectionError: Connection reset by peer\n',
)


def write_log(path: Path, size: int, kind: str) -> None:
    draw = random.Random(0)
    lines = (draw.choice(_LINES).format(draw.randrange(99), draw.randrange(10**6), draw.random()) for _ in range(10**5))
    noise = "".join(lines).encode()
    filler = {"mixed": noise + draw.randbytes(2**16), "one line": noise.translate(None, b"\r\n")}[kind]
    with path.open("wb") as file:
        for start in range(0, size, len(filler)):
            file.write(filler[: size - start])
        file.write(b"\n" + _FAILURE)


def main() -> None:
    command = [sys.executable, "-m", "meshwright"]
    print(f"doctor: {statistics.median(measure([*command, 'doctor'], {}).seconds for _ in range(3)):.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        for size, kind in ((2 * 10**4, "mixed"), (10**8, "mixed"), (10**9, "mixed"), (10**9, "one line")):
            write_log(Path(folder, "log"), size, kind)
            runs = [
                measure([*command, "explain", f"{folder}/log", "--json"], {}) for _ in range(1 + 8 * (size < 10**6))
            ]
            seconds, found = statistics.median(each.seconds for each in runs), json.loads(runs[0].output)["findings"]
            print(f"{size / 1e6:g} MB, {kind}: {seconds:.2f} s, {runs[0].peak_gib * 1024:.0f} MiB, {found[0]['id']}")


if __name__ == "__main__":
    main()
