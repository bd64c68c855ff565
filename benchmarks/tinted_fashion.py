"""Fashion-MNIST, tinted and captioned, and a score for a cascade that was trained on it.

    python benchmarks/tinted_fashion.py make /usr/share/datasets/fashion-mnist tinted/
    python benchmarks/tinted_fashion.py score runs/imagen runs/judge [--grid grid.png]

`tinted/all` has all 60 pairs of a colour and a garment, for the classifier. `tinted/seen` lacks one colour of each
garment, for the cascade.
"""

import argparse
import io
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw, ImageOps

import meshwright
from meshwright.data.images.arrays import read_idx

COLOURS = {
    "red": (255, 30, 30),
    "green": (30, 230, 30),
    "blue": (50, 80, 255),
    "yellow": (255, 240, 30),
    "purple": (190, 40, 255),
    "white": (255, 255, 255),
}
GARMENTS = ("t-shirt", "pair of trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
PAIRS = list(itertools.product(COLOURS, GARMENTS))
UNSEEN = {(colour, garment) for colour, garment in zip(itertools.cycle(COLOURS), GARMENTS)}


def caption(pair: tuple[str, str]) -> str:
    return f"a {pair[0]} {pair[1]}"


def make(source: Path, out: Path) -> None:
    random = np.random.default_rng(0)
    for split, prefix, count in (("train", "train", 60_000), ("test", "t10k", 2000)):
        rows = []
        for image in read_idx(next(source.glob(f"{prefix}-images*"))).images[:count]:
            pair, file = (str(random.choice(list(COLOURS))), GARMENTS[int(image.label)]), io.BytesIO()
            grey = ImageOps.expand(Image.fromarray(image.pixels).convert("L"), 2)
            Image.fromarray((np.asarray(grey)[:, :, None] / 255 * COLOURS[pair[0]]).astype(np.uint8)).save(file, "PNG")
            rows.append((pair, {"image": file.getvalue(), "text": caption(pair), "label": caption(pair)}))
        for name in ("all", "seen"):
            (out / name).mkdir(parents=True, exist_ok=True)
            table = pyarrow.Table.from_pylist([row for pair, row in rows if name == "all" or pair not in UNSEEN])
            pyarrow.parquet.write_table(table, out / name / f"{split}.parquet")


def grid(drawings: list[meshwright.Drawing], path: Path) -> None:
    """A row a colour and a column a garment. A frame marks each pair that training never saw."""
    sheet = Image.new("RGB", (72 * len(GARMENTS), 72 * len(COLOURS)))
    for index, (pair, drawing) in enumerate(zip(PAIRS, drawings, strict=True)):
        top, left = (72 * each for each in divmod(index, len(GARMENTS)))
        sheet.paste(Image.fromarray(drawing.pixels).resize((64, 64), Image.Resampling.NEAREST), (left + 4, top + 4))
        if pair in UNSEEN:
            ImageDraw.Draw(sheet).rectangle((left + 1, top + 1, left + 70, top + 70), outline="silver")
    sheet.save(path, optimize=True)


def score(run: Path, judge: Path, each: int, guidances: list[float], grid_file: Path | None) -> None:
    print("| Guidance | All | Seen pairs | Unseen pairs |\n|---|---|---|---|")
    for guidance in guidances:
        with tempfile.TemporaryDirectory() as folder:
            prompts = list(map(caption, PAIRS))
            drawings = meshwright.draw(run, prompts, n=each, seed=100, guidance=[guidance, 1], out=folder)
            guesses = meshwright.predict(judge, [one.file for one in drawings])
        right = np.reshape(
            [one.prompt == guess.label for one, guess in zip(drawings, guesses, strict=True)], (-1, each)
        )
        unseen = np.array([pair in UNSEEN for pair in PAIRS])
        print(
            f"| {guidance:g} | {right.mean():.1%} | {right[~unseen].mean():.1%} | {right[unseen].mean():.1%} |",
            flush=True,
        )
    if grid_file:
        grid([drawings[index * each + index // len(GARMENTS) % each] for index in range(len(PAIRS))], grid_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("make", "score"))
    parser.add_argument("paths", nargs=2, type=Path)
    parser.add_argument("--each", type=int, default=8, help="images of each pair")
    parser.add_argument("--guidance", type=float, nargs="+", default=[1, 3], help="of the first stage")
    parser.add_argument("--grid", type=Path, help="where to save an image of each pair, at the last guidance")
    options = parser.parse_args()
    if options.job == "make":
        make(*options.paths)
    else:
        score(*options.paths, options.each, options.guidance, options.grid)


if __name__ == "__main__":
    main()
