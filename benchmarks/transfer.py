"""What pretrained weights are worth: on few images, in search with no training, and as VATT's start.

    python -m benchmarks.transfer few /usr/share/datasets/fashion-mnist
    python -m benchmarks.transfer search /usr/share/tuxpaint/stamps
    python -m benchmarks.transfer head-start digits/

The first two folders are those of Debian's dataset-fashion-mnist and tuxpaint-stamps-default, and
benchmarks/compose_clips.py writes the third.
"""

import argparse
import dataclasses
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import measure, processor

MESHWRIGHT = (sys.executable, "-m", "meshwright")
DINOV2 = "facebook/dinov2-small"
SIGLIP = "google/siglip-base-patch16-224"
NUM_SAVED = 100_000
FOR_SMALL_IMAGES = (
    *("data.image_size=112", "data.crop=1", "augment.crop_min=0.8"),
    *("epochs=8", "batch_size=16", "optimizer.lr=3e-5", "optimizer.final_lr_ratio=0"),
    *("label_smoothing=0.1", "model.stochastic_depth=0.1"),
)


def command(*arguments: object) -> tuple[Any, float]:
    """What it prints, and its seconds."""
    measured = measure([*MESHWRIGHT, *arguments, "--json"], {})
    return json.loads(measured.output), measured.seconds


def write_classes(source: Path, split: str, rows: slice, folder: Path) -> None:
    """The first of each class, as a folder for each."""
    pixels = np.frombuffer(gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    labels = np.frombuffer(gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:], np.uint8)
    for label in np.unique(labels):
        (folder / str(label)).mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[rows]:
            Image.fromarray(pixels.reshape(-1, 28, 28)[index]).save(folder / str(label) / f"{index}.png")


def few_images(options: argparse.Namespace, scratch: Path) -> None:
    """No run sees the test images. With --choosing they are other training images, on which to try settings."""
    write_classes(options.folder, "train", slice(50), scratch / "few")
    split, rows = ("train", slice(1000, 1100)) if options.choosing else ("t10k", slice(options.tested // 10))
    write_classes(options.folder, split, rows, scratch / "test")
    all_500 = "data.validation_fraction=0"
    from_scratch = ["train", "coatnet-tiny", f"data.path={scratch}/few", all_500]
    runs = {
        DINOV2: ["finetune", DINOV2, scratch / "few", *(f"--set={each}" for each in (all_500, *FOR_SMALL_IMAGES))],
        "coatnet-tiny": from_scratch,
        "coatnet-tiny, 100 epochs": [*from_scratch, "epochs=100"],
    }
    print("| Model | Right | Of | Seconds to train |\n" + "|---" * 4 + "|")
    seconds = {name: command(*arguments, "--out", scratch / name)[1] for name, arguments in runs.items()}
    for name in runs:
        scores, _ = command("eval", scratch / name, scratch / "test")
        print(f"| {name} | {scores['top1']:.1%} | {scores['examples']:,} | {seconds[name]:.0f} |", flush=True)


def write_stamps(source: Path, folder: Path) -> dict[Path, str]:
    """100 at random, on white, each with the English description that comes with it."""
    described = {}
    for text in sorted(source.rglob("*.txt")):
        if text.with_suffix(".png").exists() and "symbols" not in text.parts:
            described[text.read_text(errors="replace").partition("\n")[0].strip()] = text.with_suffix(".png")
    folder.mkdir()
    sentences = {}
    for index, sentence in enumerate(np.random.default_rng(0).choice(sorted(described), 100, replace=False)):
        stamp = Image.open(described[sentence]).convert("RGBA")
        file = folder / f"{index}.png"
        Image.alpha_composite(Image.new("RGBA", stamp.size, "white"), stamp).convert("RGB").save(file)
        sentences[file] = str(sentence)
    return sentences


def search(options: argparse.Namespace, scratch: Path) -> None:
    import meshwright
    from tests.support.vits import Theirs

    sentences = write_stamps(options.folder, scratch / "stamps")
    files = list(sentences)
    asked = list(sentences.values())[:10]
    theirs = Theirs(SIGLIP).outputs(files, asked)["logits"].argmax(0)
    model = meshwright.load(SIGLIP)
    embeddings = model.embed(scratch / "stamps")
    print("| Sentence | Finds its image | As transformers does |\n" + "|---" * 3 + "|")
    for own, sentence, expected in zip(files, asked, theirs, strict=False):
        found = Path(model.search(sentence, embeddings, top=1)[0].file)
        print(f"| {sentence} | {found == own} | {found == files[expected]} |")

    others = np.random.default_rng(0).normal(size=(NUM_SAVED - 100, embeddings.images.shape[1])).astype(np.float32)
    vectors = np.concatenate([embeddings.images, others / np.linalg.norm(others, axis=1, keepdims=True)])
    names = [*embeddings.files, *(f"photos/{index}.jpg" for index in range(len(others)))]
    dataclasses.replace(embeddings, files=names, images=vectors).save(scratch / "saved.npz")
    for place, sentence in zip(("First", "Second"), asked, strict=False):
        started = time.perf_counter()
        model.search(sentence, scratch / "saved.npz")
        print(f"{place} search of {NUM_SAVED:,} saved embeddings: {time.perf_counter() - started:.2f} s")


def head_start(options: argparse.Namespace, scratch: Path) -> None:
    """The same clips, in the same order, for the same steps."""
    shared = [f"data.path={options.folder}", f"steps={options.steps}", "batch_size=32"]
    shared += ["data.image_size=56", "data.words=8", f"validate_every={options.steps}"]
    starts = {"scratch": [], "a head start": [f"model.video_from={DINOV2}", "model.text_from=google/flan-t5-small"]}
    print("| From | Text to video: recall at 1 | At 5 | At 10 | Median rank |\n" + "|---" * 5 + "|")
    for name, settings in starts.items():
        command("train", "vatt-tiny", *shared, *settings, "--out", scratch / "run", "--overwrite")
        scores = command("eval", scratch / "run", options.folder / "test")[0]["retrieval"]["text_to_video"]
        recalls = " | ".join(f"{scores[f'recall_at_{rank}']:.0%}" for rank in (1, 5, 10))
        print(f"| {name} | {recalls} | {scores['median_rank']} |", flush=True)


def main() -> None:
    jobs = {"few": few_images, "search": search, "head-start": head_start}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--choosing", action="store_true", help="for few: keep the test set out of it")
    parser.add_argument("--tested", type=int, default=10_000, help="for few: how many test images")
    parser.add_argument("--steps", type=int, default=100, help="for head-start")
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        jobs[options.job](options, Path(scratch))


if __name__ == "__main__":
    main()
