"""Compares `plan`'s quick estimate with `plan --compile`, as a Markdown table. Needs `jax[tpu]`, and no TPU."""

import json
import subprocess
import sys

_LLAMA = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def llama(vocab_size: int, *sizes: int) -> str:
    settings = {"vocab_size": vocab_size, "tie_word_embeddings": "false", **dict(zip(_LLAMA, sizes, strict=True))}
    return "llama-1b " + " ".join(f"model.architecture.{key}={value}" for key, value in settings.items())


MODELS = {
    "GPT-J-6B": "gptj-6b",
    "GPT-2": "gpt2-124m model.architecture.vocab_size=50257",
    "Llama 1B": "llama-1b model.architecture.vocab_size=49152",
    "Llama 2 7B": llama(32000, 4096, 11008, 32, 32, 32),
    "TinyLlama": llama(32000, 2048, 5632, 22, 32, 4),
    "Mistral 24B": llama(131072, 5120, 32768, 40, 40, 8),
    "Llama 3 70B": llama(128256, 8192, 28672, 80, 64, 8),
}
PAIRS = [
    ("GPT-J-6B", "v3-8", ""),
    ("GPT-J-6B", "v5e-8", ""),
    ("GPT-J-6B", "v3-256", ""),
    ("GPT-J-6B", "v2-8", ""),
    ("GPT-J-6B", "v5e-4", "lora.rank=8"),
    ("GPT-J-6B", "v4-16", "batch_size=64"),
    ("GPT-2", "v6e-4", "batch_size=128"),
    ("Llama 1B", "v5e-4", "batch_size=32"),
    ("Llama 1B", "v7-2", "batch_size=16"),
    ("TinyLlama", "v5e-8", "batch_size=64"),
    ("Llama 2 7B", "v5e-8", "batch_size=8"),
    ("Llama 2 7B", "v6e-8", "batch_size=32"),
    ("Mistral 24B", "v5p-16", "batch_size=16"),
    ("Llama 3 70B", "v5p-128", "batch_size=64"),
]


def plan(line: str) -> dict:
    command = [sys.executable, "-m", "meshwright", "plan", *line.split(), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    print("| Model | Target | Settings | Estimate, GiB | Compiler, GiB | Difference | Fits: estimate, compiler |")
    print("|---" * 7 + "|")
    for model, target, settings in PAIRS:
        both = [plan(f"{MODELS[model]} {settings} --on {target} {flag}") for flag in ("", "--compile")]
        quick, real = (each["bytes_per_device"] / 2**30 for each in both)
        verdicts = ", ".join("yes" if each["fits"] else "no" for each in both)
        cells = [model, target, settings and f"`{settings}`", f"{quick:.2f}", f"{real:.2f}", f"{quick / real - 1:+.0%}"]
        print(f"| {' | '.join(cells)} | {verdicts} |", flush=True)


if __name__ == "__main__":
    main()
