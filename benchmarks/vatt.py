"""Measures what DropToken saves in a whole training step, and how fast clips are decoded.

    python -m benchmarks.vatt VIDEO [--only-input]

VIDEO is any recording with sound, of 4 s or more.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import measure
from meshwright.config.contrastive import ClipAugment, ClipFormat
from meshwright.data.clips.catalogue import Clip
from meshwright.data.clips.media import examine
from meshwright.data.clips.views import Viewer
from meshwright.data.images.checking import each_of
from meshwright.models.vatt.config import TINY_CLIP


def clips_per_second(video: Path, form: ClipFormat, count: int, cached: bool) -> float:
    """Each from a random moment, cropped at random, with its sound."""
    recording = examine(video)
    settings = ClipAugment()
    clip = Clip(video, 0, recording.seconds, recording)
    viewer = Viewer(form, True, True, settings.crop_min, cached=cached)
    start = time.perf_counter()
    each_of(lambda seed: viewer.augmented(clip, settings, np.random.default_rng(seed)), range(count), encoded=True)
    return count / (time.perf_counter() - start)


def step_seconds(options: argparse.Namespace, dropped: float, scratch: Path) -> list[float]:
    """Of `meshwright train vatt-base`, after the first step."""
    rows = [{"path": str(options.video.absolute()), "start": 0, "text": f"word{each}"} for each in range(8)]
    (scratch / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"data.path={scratch}/clips.jsonl", "data.validation_fraction=0", f"model.drop_tokens={dropped}"]
    settings += [f"batch_size={options.batch_size}", f"steps={options.steps}", "compute.remat=none"]
    flags = ["--out", scratch / "run", "--overwrite", "--platform", options.platform]
    measure([sys.executable, "-m", "meshwright", "train", "vatt-base", *settings, *flags], {})
    records = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    return np.diff([each["time"] for each in records]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only-input", action="store_true", help="leave out the training steps")
    options = parser.parse_args()
    for name, form in (("The paper's", ClipFormat()), ("vatt-tiny's", ClipFormat(**TINY_CLIP))):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["MESHWRIGHT_CACHE"] = cache
            decoded = clips_per_second(options.video, form, 24, cached=False)
            clips_per_second(options.video, form, 100, cached=True)  # This fills the cache.
            cached = clips_per_second(options.video, form, 100, cached=True)
            del os.environ["MESHWRIGHT_CACHE"]
        print(
            f"{name} clips a second: {decoded:.1f} decoded, {cached:.1f} cached ({cached / decoded:.1f}x)", flush=True
        )
    if options.only_input:
        return
    with tempfile.TemporaryDirectory() as scratch:
        whole, half = (step_seconds(options, dropped, Path(scratch)) for dropped in (0, 0.5))
    for name, seconds in (("All tokens", whole), ("Half of them", half)):
        print(f"{name}: {statistics.median(seconds):.2f} s a step, from {min(seconds):.2f} to {max(seconds):.2f}")
    print(f"DropToken makes a step {statistics.median(whole) / statistics.median(half):.2f} times as fast")


if __name__ == "__main__":
    main()
