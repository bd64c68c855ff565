"""Replies held to real JSON Schemas, in a batch with free ones: whether they validate, and what that costs.

    python benchmarks/structured.py FOLDER

FOLDER has a folder of schemas for each source, as `data/` has in github.com/guidance-ai/jsonschemabench. The free run
asks for exactly as many tokens from each prompt as the constrained one gave. Needs the `test` extra.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import servers

SOURCES = ("Glaiveai2K", "Github_trivial", "Github_easy", "Github_medium", "Github_hard", "Kubernetes", "Snowplow")
NUM_CLIENTS = 16
MAX_TOKENS = 96
ROUND_SIZE = 64


def asking(seed: int, tag: str, **options: object) -> dict:
    """The tag keeps one run from finding the other's prompts in the cache."""
    content = f"{tag}{seed}. Give a short example in JSON."
    return {"messages": [{"role": "user", "content": content}], "seed": seed, "temperature": 0.7, **options}


def timed(port: int, bodies: list[dict]) -> tuple[float, list[tuple[int, dict]]]:
    started = time.perf_counter()
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        replies = list(pool.map(lambda body: servers.post(port, "/v1/chat/completions", body), bodies))
    return time.perf_counter() - started, replies


def outcome(schema: dict, status: int, reply: dict) -> str:
    if status != 200:
        print("Refused:", reply["error"]["message"][:160])
        return f"refused with {status}"
    (choice,) = reply["choices"]
    if choice["finish_reason"] != "stop":
        return "cut short"
    try:
        jsonschema.validators.validator_for(schema)(schema).validate(json.loads(choice["message"]["content"]))
    except (ValueError, jsonschema.ValidationError) as error:
        print("INVALID:", str(error)[:300], choice["message"]["content"])
        return "invalid"
    return "valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--each", type=int, default=48, help="Schemas from each source.")
    given = parser.parse_args()
    chance = random.Random(0)
    files = [
        file for name in SOURCES for file in chance.sample(sorted((given.folder / name).glob("*.json")), given.each)
    ]
    schemas = [json.loads(file.read_text()) for file in files] + [None] * (len(files) // 3)
    chance.shuffle(schemas)

    outcomes = Counter()
    rounds = []
    with servers.meshwright(given.model) as server:
        timed(server.port, [asking(0, "C", max_tokens=9, response_format={"type": "json_object"})])
        for first in range(0, len(schemas), ROUND_SIZE):
            own = dict(enumerate(schemas[first : first + ROUND_SIZE], first))
            held = [asking(seed, "A", max_tokens=MAX_TOKENS, guided_json=schema) for seed, schema in own.items()]
            held_s, replies = timed(server.port, held)
            outcomes.update(
                outcome(each, *reply) for each, reply in zip(own.values(), replies, strict=True) if each is not None
            )
            counts = {
                seed: reply["usage"]["completion_tokens"]
                for seed, (_, reply) in zip(own, replies, strict=True)
                if "usage" in reply
            }
            free_s, _ = timed(
                server.port, [asking(seed, "B", max_tokens=count, ignore_eos=True) for seed, count in counts.items()]
            )
            rounds.append((sum(counts.values()), held_s, free_s))
    num_tokens, held_s, free_s = map(sum, zip(*rounds, strict=True))
    shares = [free / held for _, held, free in rounds]
    print(f"{len(files)} schemas: {dict(outcomes)}")
    print(f"{num_tokens / held_s:.1f} tokens/s held, and {num_tokens / free_s:.1f} free: {free_s / held_s:.1%}")
    print(f"By round: median {statistics.median(shares):.1%}, {min(shares):.1%} to {max(shares):.1%}")


if __name__ == "__main__":
    main()
