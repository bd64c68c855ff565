"""`meshwright serve` against transformers' `generate` and llama.cpp's server. Prints Markdown tables.

The contenders take turns on the same seeded requests, whose prompts are passages of Python's manual.
A speed is the tokens asked for over the whole time, prompts
included, and is the median of the rounds. Needs the `serve` and `peers` extras.

    python benchmarks/serve.py --llama-server PATH
    python benchmarks/serve.py --platform gpu --dtype bfloat16
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import servers
import torch
import transformers
from measure import manual, processor

import meshwright

NUM_CLIENTS = 16
PEERS = {
    "Meshwright": "llama.cpp",
    "Meshwright, int8": "llama.cpp, Q8_0",
    "Meshwright, int4": "llama.cpp, Q4_0",
}
# The bits of a weight in the layers and in the head, with their share of a scale.
BITS = {"bfloat16 file": (16, 16), "int8": (8.5, 8.5), "Q8_0": (8.5, 8.5), "int4": (4.5, 8.5), "Q4_0": (4.5, 8.5)}
Asked = tuple[list[int], int]
# Takes each client's requests, and gives the time to each request's first token.
Contender = Callable[[list[list[Asked]]], list[float]]


def workload(case: str, seed: int, text: list[int]) -> list[list[Asked]]:
    chance = random.Random(f"{case} {seed}")

    def ask(prompt: int, reply: int) -> Asked:
        start = chance.randrange(len(text) - prompt)
        return text[start : start + prompt], reply

    if case == "one":
        return [[ask(32, 128)]]
    return [
        [ask(chance.randint(16, 256), chance.randint(16, 256)) for _ in range(int(case))] for _ in range(NUM_CLIENTS)
    ]


def over_http(port: int, clients: list[list[Asked]]) -> list[float]:
    with ThreadPoolExecutor(len(clients)) as pool:
        waits = pool.map(lambda own: [servers.stream(port, *each).first_token_s for each in own], clients)
        return [each for own in waits for each in own]


def batched(model: Any, clients: list[list[Asked]]) -> list[float]:
    """One request of each client a batch, padded on the left, until the longest reply is done."""
    waits = []
    for batch in zip(*clients, strict=True):
        width, count = max(len(prompt) for prompt, _ in batch), max(reply for _, reply in batch)
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch], device=model.device)
        times = [time.perf_counter()]
        model.generate(
            tokens,
            attention_mask=(tokens > 0).long(),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
            logits_processor=[lambda _, scores, times=times: times.append(time.perf_counter()) or scores],
        )
        waits += [times[1] - times[0]] * len(batch)
    return waits


def bandwidth(device: str) -> float:
    """Bytes a second, reading an array far larger than any cache: the best of several passes."""
    values, times = torch.ones(16, 2**24, device=device), []
    # Some processors read faster from several places at once.
    for read in [values.sum, lambda: values.view(-1, 4096) @ values[0, :4096]] * 5:
        started = time.perf_counter()
        read().sum().item()
        times.append(time.perf_counter() - started)
    return values.nbytes / min(times)


def least_traffic(name: str, model: Any, clients: list[list[Asked]]) -> float:
    """The weights once for each token of every client at once, and each text's keys and values for each token."""
    config, asked = model.config, [each for own in clients for each in own]
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cached *= 2 if name.startswith("llama.cpp") else model.dtype.itemsize
    layer_bits, head_bits = BITS.get(name.partition(", ")[2], [8 * model.dtype.itemsize] * 2)
    head = config.vocab_size * config.hidden_size
    weights = (layer_bits * model.num_parameters(exclude_embeddings=True) + head_bits * head) / 8
    num_steps = sum(reply for _, reply in asked) / len(clients)
    return weights * num_steps + cached * sum(reply * (len(prompt) + reply / 2) for prompt, reply in asked)


def start(stack: contextlib.ExitStack, model: Any, tokenizer: Any, options: argparse.Namespace) -> dict[str, Contender]:
    # From a bfloat16 file, Meshwright would read half as many bytes as the others do. That gets a row of its own.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    serve = [sys.executable, "-m", "meshwright", "serve", "--platform", options.platform]
    serve += ["--dtype", options.dtype, "--cache-tokens", 16384]
    commands = {"Meshwright": [*serve, folder]}
    if options.platform == "cpu" and transformers.AutoConfig.from_pretrained(options.model).dtype == torch.bfloat16:
        commands["Meshwright, bfloat16 file"] = [*serve, options.model]
    for bits in ("int8", "int4") if options.int8 else ():
        commands[f"Meshwright, {bits}"] = [*serve, folder, "--quantize", bits]
    if options.llama_server:
        for name in (PEERS[ours] for ours in PEERS if ours in commands):
            dtype = name.partition(", ")[2] or "F32"
            weights = meshwright.export(folder, folder / dtype, format="gguf", dtype=dtype) / "model.gguf"
            commands[name] = [options.llama_server, "-m", weights, "-np", NUM_CLIENTS, "-c", 16384, "--offline"]
            commands[name] += ["--cache-ram", 0, "-t", len(os.sched_getaffinity(0))]
    contenders: dict[str, Contender] = {"transformers": functools.partial(batched, model)}
    for name, command in commands.items():
        server = stack.enter_context(servers.running(command))
        sample = servers.stream(server.port, tokenizer.encode("The keeper of the lighthouse"), 12).text
        print(f"{name} was ready in {server.startup_s:.0f} s, and says {sample!r}", file=sys.stderr)
        contenders[name] = functools.partial(over_http, server.port)
    return contenders


def compare(case: str, contenders: dict[str, Contender], model: Any, text: list[int], num_rounds: int) -> None:
    speeds, waits, shares = ({name: [] for name in contenders} for _ in range(3))
    for seed in range(num_rounds):
        clients, limit = workload(case, seed, text), bandwidth(model.device)
        if model.device.type == "cuda":  # There torch prepares attention afresh for each new shape.
            contenders["transformers"](clients)
        for name, run in contenders.items():
            started = time.perf_counter()
            waits[name] += run(clients)
            seconds = time.perf_counter() - started
            speeds[name].append(sum(reply for own in clients for _, reply in own) / seconds)
            shares[name].append(least_traffic(name, model, clients) / limit / seconds)
            print(case, name, f"{speeds[name][-1]:.1f} tokens/s, {limit / 1e9:.1f} GB/s", file=sys.stderr)
    print(f"\n{'One stream' if case == 'one' else f'{NUM_CLIENTS} clients, {case} requests each'}\n")
    print("| | Tokens/s | Against transformers | Against llama.cpp | First token, s | Share of the bandwidth limit |")
    print("|---" * 6 + "|")

    def against(name: str, peer: str | None) -> str:
        if peer not in speeds or peer == name:
            return ""
        ratios = [ours / theirs for ours, theirs in zip(speeds[name], speeds[peer], strict=True)]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    for name in contenders:
        cells = [
            f"{statistics.median(speeds[name]):,.1f}",
            against(name, "transformers"),
            against(name, PEERS.get(name)),
            f"{statistics.median(waits[name]):.2f}",
            f"{statistics.median(shares[name]):.0%}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--platform", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--llama-server", help="the program's path; conda-forge's llama.cpp package has it")
    parser.add_argument("--int8", action=argparse.BooleanOptionalAction, default=True, help="and int4")
    parser.add_argument(
        "--cases",
        nargs="+",
        default=("one:5", "1:2", "3:2"),
        help="CASE:ROUNDS, where a case is `one` stream, or the number of requests from each of 16 clients",
    )
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    model.to("cuda" if options.platform == "gpu" else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = tokenizer.backend_tokenizer.encode(manual()).ids
    print(f"On {torch.cuda.get_device_name() if options.platform == 'gpu' else processor()}.")
    with contextlib.ExitStack() as stack:
        contenders = start(stack, model, tokenizer, options)
        for run in contenders.values():
            run([[([1000 + client] * 20, 4)] for client in range(NUM_CLIENTS)])
        for case, _, num_rounds in (each.partition(":") for each in options.cases):
            compare(case, contenders, model, text, int(num_rounds or 1))


if __name__ == "__main__":
    main()
