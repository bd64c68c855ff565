"""4,000 requests from 64 clients, good and bad, against `meshwright serve`. Fails on a 500, a hang or a leak.

python benchmarks/soak.py

The server has two adapters with random weights, and speculates. Needs the `peers` extra.
"""

import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import adapters
import psutil
import servers

NUM_CLIENTS, NUM_ROUNDS, REQUESTS_A_ROUND = 64, 10, 400
MOST_GROWTH_MIB = 16
WORDS = ["the", "keeper", "lit", "a", "lamp", "over", "grey", "water", "灯台", "🌊"]
MALFORMED = [
    b"",
    b'{"prompt": "a"',
    b"\xff\xfe{}",
    b"[" * 100_000,
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "n": 1e9}',
    b'{"prompt": {"a": 1}, "messages": [{"role": 1}]}',
    json.dumps({"prompt": [5] * 100_000}).encode(),
    b'{"prompt": "a", "guided_regex": "(a"}',
    b'{"prompt": "a", "guided_json": {"type": "array", "uniqueItems": true}}',
    json.dumps({"prompt": "a", "guided_choice": ["a" * 200_000]}).encode(),
    b'{"input": [{"type": 1}], "tools": [{"type": "function"}]}',
]
ADAPTERS = ("one", "two")


def shape(chance: random.Random, is_chat: bool) -> dict:
    """Hardly any two schemas are alike, so that no cache of grammars can hide a leak."""
    schema = {"type": "object", "properties": {f"n{chance.randrange(10**6)}": {"type": "integer"}}}
    shapes = [{}, {}, {"guided_json": schema}, {"guided_regex": f"[a-z]{{{chance.randint(1, 99)}}}"}]
    shapes += [{"logit_bias": {"198": 5}, "stop_token_ids": [30]}]
    if is_chat:
        tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
        shapes += [{"tools": tools, "tool_choice": chance.choice(["auto", "required"]), "reasoning_effort": "none"}]
    return chance.choice(shapes)


def good_request(chance: random.Random) -> tuple[str, dict]:
    text = " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
    body = {"max_tokens": chance.randint(1, 8), "stream": chance.random() < 0.5, "seed": chance.randrange(99)}
    body |= chance.choice([{}, {"top_p": 0.9}, {"temperature": 0}, {"n": 2}, {"stop": " "}, {"presence_penalty": 1}])
    model = {"model": chance.choice(["", *ADAPTERS])}
    route = chance.choices(["chat", "responses", "embeddings", "tokenize", "text"], [25, 10, 8, 2, 55])[0]
    body |= model | shape(chance, route in ("chat", "responses"))
    if route == "chat":
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}], "logprobs": True}
    if route == "responses":
        return "/v1/responses", body | {"input": text, "n": 1}
    if route == "embeddings":
        return "/v1/embeddings", model | {"input": [text] * chance.randint(1, 3)}
    if route == "tokenize":
        return "/tokenize", model | {"prompt": text}
    return "/v1/completions", body | {"prompt": text} | chance.choice([{}, {"echo": True, "logprobs": 2}])


def one_request(port: int, seed: int) -> str:
    chance = random.Random(seed)
    kind = chance.choices(["good", "malformed", "oversized", "half sent", "dropped"], [65, 15, 3, 5, 12])[0]
    path, body = good_request(chance)
    with contextlib.closing(servers.connect(port)) as connection:
        if kind in ("half sent", "oversized"):
            connection.request("POST", path, b'{"pro', {"Content-Length": "100" if kind == "half sent" else "99999999"})
        elif kind == "dropped":
            connection.request("POST", path, json.dumps(body | {"max_tokens": 4000, "ignore_eos": True, "stop": []}))
            time.sleep(chance.uniform(0, 8))
        elif kind == "good":
            connection.request("POST", path, json.dumps(body))
        else:  # Too long a prompt is no fault in one that is only to be tokenised.
            connection.request("POST", path.replace("/tokenize", "/v1/completions"), chance.choice(MALFORMED))
        if kind in ("half sent", "dropped"):
            return kind
        response = connection.getresponse()
        text = response.read()
        if text.startswith(b"event"):
            whole = bool(re.search(rb"event: response.(completed|incomplete)", text))
        else:
            whole = text.endswith(b"[DONE]\n\n") if text.startswith(b"data") else bool(json.loads(text))
        return f"{kind} {response.status}{'' if whole else ' cut short'}"


def main(folder: Path) -> None:
    for seed, name in enumerate(ADAPTERS):
        adapters.save_adapter(folder / name, 8, seed)
    options = [*(f"--adapter={name}={folder / name}" for name in ADAPTERS), "--speculate=ngram"]
    options += ["--cache-tokens=4096"]
    outcomes, sizes = Counter(), []
    with servers.meshwright(adapters.MODEL, *options) as server:
        # The KV cache becomes resident as it is first written, which is no leak.
        servers.post(server.port, "/v1/completions", {"prompt": [5] * 4095, "max_tokens": 1})
        started = time.perf_counter()
        for first in range(0, NUM_ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            with ThreadPoolExecutor(NUM_CLIENTS) as pool:
                seeds = range(first, first + REQUESTS_A_ROUND)
                outcomes.update(pool.map(lambda seed: one_request(server.port, seed), seeds))
            time.sleep(2)
            sizes.append(psutil.Process(server.pid).memory_info().rss / 2**20)
        metrics = servers.get(server.port, "/metrics")[1]
    left = sum(
        map(float, re.findall(r"^meshwright_(?:running_texts|waiting_texts|cache_use_ratio) (.*)", metrics, re.M))
    )
    print(f"In {time.perf_counter() - started:.0f} s: {dict(outcomes)}")
    print(*re.findall(r"^meshwright_(?:texts|http_responses)_total.*", metrics, re.M), sep="\n")
    print(
        f"Resident MiB after each {REQUESTS_A_ROUND}: {', '.join(f'{each:.0f}' for each in sizes)}; still held: {left}"
    )
    expected = {"good 200", "malformed 400", "oversized 413", "half sent", "dropped"}
    sys.exit(
        outcomes.keys() != expected or 'status="5' in metrics or left > 0 or sizes[-1] - sizes[0] > MOST_GROWTH_MIB
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
