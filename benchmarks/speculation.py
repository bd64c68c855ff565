"""What guessing ahead gains where a reply copies its prompt, and what it costs where it does not. Prints Markdown.

    python benchmarks/speculation.py [--draft MODEL]

The code to edit is Python's own. Times include the prompts. The ways take turns, a request at a time.
"""

import argparse
import calendar
import colorsys
import inspect
import statistics
import string
import textwrap
import time

import meshwright

EDITS = [
    (colorsys.rgb_to_hls, "Rename the variable maxc to top"),
    (string.capwords, "Rename the function to title_words"),
    (textwrap.indent, "Rename the parameter prefix to margin"),
    (calendar.timegm, "Rename the variable days to num_days"),
    (colorsys.hsv_to_rgb, "Rename the variable p to low"),
    (statistics.median_low, "Rename the variable data to values"),
]
TOPICS = ["a lighthouse", "a market", "a storm", "a long train ride", "an old map", "a bakery", "a fox", "a bridge"]


def asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def workloads() -> dict[str, list[tuple[list, dict]]]:
    """Each is a list of calls, with their prompts and options."""
    edits = [
        asked(f"{change}. Give the whole function.\n```python\n{inspect.getsource(function)}```")
        for function, change in EDITS
    ]
    stories = [asked(f"Write a story about {each}.") for each in TOPICS]
    greedy = {"temperature": 0, "max_tokens": 200}
    sampled = {"temperature": 1, "seed": 0, "max_tokens": 96}
    return {
        "Editing code, greedy": [([each], greedy) for each in edits],
        "Stories, at temperature 1": [([each], sampled) for each in stories],
        "Eight stories at once": [(stories, sampled | {"seed": seed}) for seed in range(3)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    ways = {"none": None, "ngram": "ngram", "draft model": given.draft}
    models = {name: meshwright.load(given.model, speculate=way) for name, way in ways.items()}
    for model in models.values():  # Makes the largest cache, and compiles.
        for count in (8, 4, 1):
            list(model.generate_many([asked("Count: " + "1 2 3 " * 9 * count)] * count, max_tokens=200, temperature=0))

    print("| Work | Speculation | Tokens/s | Against none | Equal texts |\n|---|---|---|---|---|")
    for name, calls in workloads().items():
        seconds = dict.fromkeys(ways, 0.0)
        tokens = {way: [] for way in ways}
        for prompts, options in calls:
            for way, model in models.items():
                started = time.perf_counter()
                tokens[way] += [each.tokens for each in model.generate_many(prompts, **options)]
                seconds[way] += time.perf_counter() - started
        speeds = {way: sum(map(len, tokens[way])) / seconds[way] for way in ways}
        for way, speed in speeds.items():
            num_equal = sum(one == other for one, other in zip(tokens[way], tokens["none"], strict=True))
            print(
                f"| {name} | {way} | {speed:.1f} | {speed / speeds['none']:.2f}x | {num_equal} of {len(tokens[way])} |"
            )


if __name__ == "__main__":
    main()
