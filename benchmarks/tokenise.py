"""Time and peak memory of tokenising one text file, at two sizes. Prints a Markdown table.

Usage: tokenise.py [MEGABYTES...]
"""

import itertools
import random
import string
import sys
import tempfile
from pathlib import Path

from measure import measure

import meshwright


def write_text(path: Path, megabytes: int) -> None:
    """Words drawn by Zipf's law from the demo's text and 50,000 invented ones."""
    chance = random.Random(0)
    words = list(dict.fromkeys((Path(meshwright.__file__).parent / "cli/lighthouse.txt").read_text().split()))
    words += ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 8))) for _ in range(50_000)]
    odds = list(itertools.accumulate(1 / rank**1.2 for rank in range(1, len(words) + 1)))
    paragraphs = [" ".join(chance.choices(words, cum_weights=odds, k=100)) + "\n\n" for _ in range(20_000)]
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(chance.choices(paragraphs, k=100))


def main(sizes: list[int]) -> None:
    print("| Text | Seconds | Peak GiB |\n|---|---|---|")
    for megabytes in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_text(Path(folder, "text.txt"), megabytes)
            command = ["finetune", "openai-community/gpt2", Path(folder, "text.txt"), "--show-batch"]
            measured = measure([sys.executable, "-m", "meshwright", *command], {"MESHWRIGHT_CACHE": folder})
        print(f"| {megabytes:,} MB | {measured.seconds:.0f} | {measured.peak_gib:.2f} |", flush=True)


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [100, 1000])
