"""The perplexity of quantised weights against llama.cpp's, on 100 KB of Python's manual. Needs the `peers` extra.

Both score the second half of each window of 512 tokens, as `llama-perplexity` does.

    python benchmarks/quantised.py PATH/llama-perplexity
"""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import manual

import meshwright
from meshwright.engine.request import Request
from meshwright.registry import deploy

WINDOW = 512
PAIRS = {None: "F32", "int8": "Q8_0", "int4": "Q4_0"}


def ours(model: str, quantize: str | None, text: str) -> float:
    deployment = deploy(model, quantize=quantize)
    ids = deployment.tokenizer.encode(text)
    starts = range(0, len(ids) - WINDOW + 1, WINDOW)
    requests = [Request(ids[start : start + WINDOW], 0, score_from=WINDOW // 2 + 1) for start in starts]
    replies = deployment.engine_for(requests).complete(requests)
    return math.exp(-statistics.fmean(token.logprob for reply in replies for token in reply.scores))


def theirs(program: str, weights: Path, text: Path) -> float:
    ran = subprocess.run(
        [program, "-m", weights, "-f", text, "-c", str(WINDOW)], capture_output=True, text=True, check=True
    )
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", ran.stdout + ran.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="llama.cpp's llama-perplexity")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    print("| Weights | Meshwright | llama.cpp |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(manual()[:100_000])
        for quantize, layers in PAIRS.items():
            weights = meshwright.export(options.model, Path(folder, layers), format="gguf", dtype=layers) / "model.gguf"
            figures = ours(options.model, quantize, text.read_text()), theirs(options.program, weights, text)
            print(f"| {quantize or 'float32'}, {layers} | {figures[0]:.4f} | {figures[1]:.4f} |", flush=True)


if __name__ == "__main__":
    main()
