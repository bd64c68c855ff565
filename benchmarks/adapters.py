"""Eight LoRA adapters in one batch: their text beside each merged model's, and their speed beside the base model's.

    python benchmarks/adapters.py [--ranks 8 16]

PEFT makes the adapters, with random weights on every linear layer. Needs the `peers` extra.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import servers
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ADAPTERS = 8
NUM_TOKENS = 128
SHARED = "The keeper of the lighthouse wrote in his log every night, whatever the weather was, and "
SHARED += "on the last night of the year he wrote:"


def save_adapter(folder: Path, rank: int, seed: int) -> str:
    """Gives the merged model's greedy text, from transformers."""
    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(SHARED, return_tensors="pt")
    ids = model.merge_and_unload().generate(**prompt, do_sample=False, max_new_tokens=32)[
        0, prompt.input_ids.shape[1] :
    ]
    return tokenizer.decode(ids, skip_special_tokens=True)


def together(port: int, bodies: list[dict]) -> tuple[float, list[str]]:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(
            pool.map(lambda body: servers.post(port, "/v1/completions", body | {"temperature": 0})[1], bodies)
        )
    return time.perf_counter() - started, [each["choices"][0]["text"] for each in replies]


def measure(root: Path, rank: int, base_port: int, num_rounds: int) -> None:
    names = [f"rank{rank}-{number}" for number in range(NUM_ADAPTERS)]
    expected = [save_adapter(root / name, rank, seed) for seed, name in enumerate(names)]
    with servers.meshwright(MODEL, *(f"--adapter={name}={root / name}" for name in names)) as server:
        twice = [{"model": name, "prompt": SHARED, "max_tokens": 32} for name in names * 2]
        texts = together(server.port, twice)[1]
        num_equal = sum(ours == theirs for ours, theirs in zip(texts, expected * 2, strict=True))
        times = []
        for number in range(num_rounds):
            bodies = [
                {"model": name, "prompt": f"{name} {number} {SHARED}", "max_tokens": NUM_TOKENS, "ignore_eos": True}
                for name in names
            ]
            times.append([together(port, bodies)[0] for port in (base_port, server.port)])
    base, adapted = (NUM_ADAPTERS * NUM_TOKENS / statistics.median(each) for each in zip(*times, strict=True))
    shares = sorted(without / with_them for without, with_them in times)
    print(f"Rank {rank}: {num_equal} of {len(texts)} texts are the merged model's, and {len(set(expected))} differ")
    spread = f"{shares[0]:.1%} to {shares[-1]:.1%}"
    print(f"  {adapted:.1f} tokens/s against {base:.1f}: {statistics.median(shares):.1%} ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, servers.meshwright(MODEL) as base:
        for rank in given.ranks:
            measure(Path(root), rank, base.port, given.rounds)


if __name__ == "__main__":
    main()
