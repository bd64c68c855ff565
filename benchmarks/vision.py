"""Pretrained vision models beside transformers and onnxruntime, all in float32. Prints Markdown tables.

    python -m benchmarks.vision [--only embed finetune serve] [--models facebook/dinov2-small]

The contenders take turns, on the same JPEG files. transformers has SDPA, fused AdamW and huge pages.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import measure, processor
from benchmarks.servers import connect, running
from tests.support import images

MODELS = ("facebook/dinov2-small", "google/siglip-base-patch16-224")
SERVED = ("google/vit-base-patch16-224", "timm/coatnet_nano_rw_224.sw_in1k")
PEERS = ("eager", "compiled")
MESHWRIGHT = (sys.executable, "-m", "meshwright")
BATCH_SIZE = 16
NUM_STEPS = 4
NUM_CLIENTS = 8
NUM_REQUESTS = 32


def their_pixels(processor: Any, files: list[Path]) -> Any:
    return processor([Image.open(each).convert("RGB") for each in files], return_tensors="pt")["pixel_values"]


def embedder(contender: str, reference: str) -> Callable[[list[Path]], np.ndarray]:
    if contender == "Meshwright":
        import meshwright

        opened = meshwright.load(reference)
        return lambda files: opened.embed(files).images

    import torch

    from tests.support.vits import Theirs, unit

    theirs = Theirs(reference)
    tower = getattr(theirs.model, "vision_model", theirs.model)
    forward = torch.compile(tower) if contender == "compiled" else tower

    @torch.inference_mode()
    def embed(files: list[Path]) -> np.ndarray:
        return unit(forward(pixel_values=their_pixels(theirs.processor, files)).pooler_output)

    return embed


def run_embedding(contender: str, reference: str, photos: Path) -> None:
    """Each batch is of files that have not been seen."""
    embed = embedder(contender, reference)
    files = sorted(photos.rglob("*.jpg"))
    for step in range(NUM_STEPS):
        vectors = embed(files[step * BATCH_SIZE :][:BATCH_SIZE])
        print(json.dumps({"time": time.time(), "vector": vectors[0].tolist()}), flush=True)


def run_fine_tuning(contender: str, reference: str, photos: Path) -> None:
    """On one batch that is ready, whereas Meshwright decodes and augments as it goes."""
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(reference, num_labels=3).train()
    forward = torch.compile(model) if contender == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    pixels = torch.randn(BATCH_SIZE, 3, 224, 224)
    labels = torch.randint(3, (BATCH_SIZE,))
    for _ in range(NUM_STEPS):
        loss = forward(pixel_values=pixels, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"time": time.time(), "loss": loss.item()}), flush=True)


def trial(job: str, contender: str, reference: str, scratch: Path) -> tuple[list[dict[str, Any]], float]:
    """Each batch's record, and the peak memory."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "MESHWRIGHT_CACHE": cache}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
        if (job, contender) == ("finetune", "Meshwright"):
            settings = ["recipe=classify", f"batch_size={BATCH_SIZE}", f"steps={NUM_STEPS}"]
            settings += ["data.validation_fraction=0", "compute.dtype=float32"]
            flags = [*(f"--set={each}" for each in settings), "--out", scratch / "run", "--overwrite"]
            measured = measure([*MESHWRIGHT, "finetune", reference, scratch / "photos", *flags], environment)
            lines = (scratch / "run/metrics.jsonl").read_text()
        else:
            arguments = ["--run", job, contender, reference, scratch / "photos"]
            measured = measure([sys.executable, "-m", "benchmarks.vision", *arguments], environment)
            lines = measured.output
    return list(map(json.loads, lines.splitlines())), measured.peak_gib


def compare_with_torch(job: str, reference: str, rounds: int, scratch: Path) -> None:
    trials: dict[str, list[Any]] = {name: [] for name in ("Meshwright", *PEERS)}
    for name in [*trials] * rounds:
        trials[name].append(trial(job, name, reference, scratch))
    if job == "embed":
        vectors = [[record["vector"] for record in runs[0][0]] for runs in trials.values()]
        np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-4)
    speeds = []
    for runs in trials.values():
        seconds = [np.diff([record["time"] for record in records]) for records, _ in runs]
        speeds.append(BATCH_SIZE / statistics.median(np.concatenate(seconds)))
    peaks = [max(peak for _, peak in runs) for runs in trials.values()]
    print(
        f"| {job} | {reference} | {' / '.join(f'{each:.2f}' for each in speeds)} | {speeds[0] / max(speeds[1:]):.2f}x "
        f"| {' / '.join(f'{each:.1f}' for each in peaks)} |",
        flush=True,
    )


def onnxruntime_classifier(folder: Path) -> Callable[[Path], str]:
    """It follows the exported config.json, as the manual says to."""
    import onnxruntime

    config = json.loads((folder / "config.json").read_text())
    recipe = config["preprocessing"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    resampling = Image.Resampling[recipe["interpolation"].upper()]

    def classify(file: Path) -> str:
        image = Image.open(file).convert("RGB")
        if "resize" in recipe:
            image = image.resize(recipe["resize"], resampling)
        else:
            width, height = (int(side * recipe["resize_short_side"] / min(image.size)) for side in image.size)
            side = recipe["centre_crop"][0]
            rounded = round if recipe["crop_rounding"] == "nearest" else int
            left, top = rounded((width - side) / 2), rounded((height - side) / 2)
            image = image.resize((width, height), resampling).crop((left, top, left + side, top + side))
        pixels = (np.asarray(image) / 255 - recipe["mean"]) / recipe["std"]
        (logits,) = session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
        return config["class_names"][logits.argmax()]

    return classify


def served_label(port: int, file: Path) -> str:
    with contextlib.closing(connect(port)) as connection:
        connection.request("POST", "/v1/classify", file.read_bytes(), {"Content-Type": "image/jpeg"})
        return json.load(connection.getresponse())["predictions"][0]["label"]


def compare_with_onnxruntime(reference: str, rounds: int, scratch: Path) -> None:
    """onnxruntime is called in this process, so it pays for no HTTP."""
    measure([*MESHWRIGHT, "export", reference, scratch / "onnx", "--format", "onnx", "--overwrite"], {})
    theirs = onnxruntime_classifier(scratch / "onnx")
    files = sorted(scratch.glob("photos/*/*.jpg"))[:NUM_REQUESTS]
    with running([*MESHWRIGHT, "serve", reference]) as server:
        contenders = [lambda file: served_label(server.port, file), theirs]
        for num_clients in (1, NUM_CLIENTS):
            speeds: list[list[float]] = [[], []]
            labels = []
            for _, (classify, found) in itertools.product(range(rounds + 1), zip(contenders, speeds, strict=True)):
                with ThreadPoolExecutor(num_clients) as clients:
                    started = time.perf_counter()
                    labels.append(list(clients.map(classify, files)))
                found.append(len(files) / (time.perf_counter() - started))
            ours, peer = (statistics.median(each[1:]) for each in speeds)
            same = sum(first == second for first, second in zip(*labels[:2], strict=True))
            print(
                f"| {reference} | {num_clients} | {ours:.2f} / {peer:.2f} | {ours / peer:.2f}x | {same} |", flush=True
            )


def write_photos(folder: Path) -> None:
    for (name, colour), index in itertools.product(images.COLOURS.items(), range(BATCH_SIZE * NUM_STEPS // 3 + 1)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        images.noisy(colour, index, (500, 375)).save(folder / name / f"{index}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = ("embed", "finetune", "serve")
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--run", nargs=4, metavar=("JOB", "CONTENDER", "MODEL", "PHOTOS"), help="print one's batches")
    options = parser.parse_args()
    if options.run:
        job, contender, reference, photos = options.run
        (run_embedding if job == "embed" else run_fine_tuning)(contender, reference, Path(photos))
        return
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_photos(scratch / "photos")
        if beside_torch := [each for each in options.only if each != "serve"]:
            print("\n| Job | Model | Images/s | Against the faster | Peak GiB |\n" + "|---" * 5 + "|")
            for job, reference in itertools.product(beside_torch, options.models or MODELS):
                compare_with_torch(job, reference, options.rounds, scratch)
        if "serve" in options.only:
            print(f"\n| Model | Clients | Images/s | Ratio | Same label, of {NUM_REQUESTS} |\n" + "|---" * 5 + "|")
            for reference in options.models or SERVED:
                compare_with_onnxruntime(reference, options.rounds, scratch)


if __name__ == "__main__":
    main()
