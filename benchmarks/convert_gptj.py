"""Time and memory to convert a slim mesh-transformer-jax checkpoint of GPT-J-6B's size, with random weights.

python benchmarks/convert_gptj.py FOLDER   # on a disk with 40 GB free
"""

import argparse
import itertools
import json
import math
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from measure import measure

CONFIG = {"layers": 28, "d_model": 4096, "n_heads": 16, "n_vocab": 50400, "seq": 2048, "cores_per_replica": 8}
CONFIG |= {"norm": "layernorm", "pe": "rotary", "pe_rotary_dims": 64}
CASES = (
    ("step_0", "--dtype float32"),
    ("step_0", "--dtype float16"),
    ("step_0", "--format mtj --shards 2 --slim"),
    ("step_0.tar.zstd", "--dtype bfloat16"),
)


def synthesise(folder: Path) -> None:
    """Writes each file with `np.savez`, as the original does."""
    import jax.numpy as jnp
    import numpy as np

    from meshwright.compat.mtj.config import MtjConfig
    from meshwright.compat.mtj.layout import file_places, slots

    generator, state = np.random.default_rng(0), slots(MtjConfig(**CONFIG), 8, full=False)
    pool = (0.02 * generator.standard_normal(2**26, np.float32)).astype(jnp.bfloat16).view("V2")

    def array(shape: tuple[int, ...]) -> np.ndarray:
        start = generator.integers(2**25)
        return pool[start : start + math.prod(shape)].reshape(shape) if shape else np.int32(0)

    for shard in range(8):
        (folder / f"step_0/shard_{shard}").mkdir(parents=True)
        placed = zip(file_places(len(state)), state, strict=True)
        for file, run in itertools.groupby(placed, key=lambda each: each[0][0]):
            np.savez(folder / f"step_0/shard_{shard}/{file}.npz", *(array(slot.shape) for _, slot in run))


def pack(folder: Path) -> None:
    from xopen import xopen

    with (
        xopen(folder / "step_0.tar.zstd", "wb", compresslevel=1, format="zst", threads=0) as stream,
        tarfile.open(fileobj=stream, mode="w|", bufsize=2**20, copybufsize=2**20) as archive,
    ):
        archive.add(folder / "step_0", "step_0")
    shutil.rmtree(folder / "step_0")


def gigabytes(path: Path) -> float:
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--synthesise", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.synthesise:
        synthesise(arguments.folder)
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        (folder / "their.json").write_text(json.dumps(CONFIG))
        # In a process of its own, as a child starts with its parent's peak memory.
        subprocess.run([sys.executable, __file__, folder, "--synthesise"], check=True)
        print("| From | `export` with | Writes | Time | Peak memory |\n|---|---|---|---|---|")
        for source, options in CASES:
            if not (folder / source).exists():
                pack(folder)
            command = [sys.executable, "-m", "meshwright", "export", folder / source, folder / "out", *options.split()]
            result = measure([*command, "--config", folder / "their.json"], {"MESHWRIGHT_CACHE": str(folder / "cache")})
            kind = "An archive" if source.endswith("zstd") else "A folder"
            print(
                f"| {kind} of {gigabytes(folder / source):.1f} GB | `{options}` | {gigabytes(folder / 'out'):.1f} GB "
                f"| {result.seconds:.0f} s | {result.peak_gib * 2**30 / 1e9:.2f} GB |",
                flush=True,
            )
            shutil.rmtree(folder / "out")


if __name__ == "__main__":
    main()
