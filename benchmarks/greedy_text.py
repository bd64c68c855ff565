"""Greedy float32 text against transformers': 64 tokens on 20 prompts, alone, in a mixed batch, and on `model=2`.

python benchmarks/greedy_text.py
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

import meshwright

MODELS = {"openai-community/gpt2": False, "HuggingFaceTB/SmolLM2-135M-Instruct": True}
NUM_TOKENS = 64
PROMPTS = [
    "Hi",
    "Why is the sea salty?",
    "Write a poem about fog.",
    "def fibonacci(n):",
    "List five rivers in Europe:\n1.",
    "Translate into French: the lamp is lit.",
    "灯台について教えてください。",
    "请写一首关于大海的诗。",
    "Reply with emoji only: 🌊🚢🐟",
    "What is 127 times 43?",
    "  Leading spaces,\ttabs\n\nand blank lines",
    "Explain how a Fresnel lens works to a child.",
    "<html><body><h1>",
    "Once upon a time, in a village by the northern coast,",
    "Привет! Как дела?",
    'Return JSON with the keys "name" and "height" for the tallest lighthouse.',
    "The three laws of thermodynamics are",
    "Summarise: " + "The keeper climbed the stairs, trimmed the wick and wrote in his log. " * 6,
    "Count on: " + ", ".join(map(str, range(1, 70))),
    "Dear Sir or Madam,\n\nI am writing to complain about",
]


def reference(name: str, prompts: list[Any]) -> list[tuple[list[int], str]]:
    """Each prompt alone, from transformers' own tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, results = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for prompt in prompts:
        inputs = (
            tokenizer(prompt, return_tensors="pt")
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        )
        output = model.generate(**inputs, max_new_tokens=NUM_TOKENS, do_sample=False, pad_token_id=0)
        tokens = [each for each in output[0, inputs.input_ids.shape[1] :].tolist() if each != tokenizer.eos_token_id]
        results.append((tokens, tokenizer.decode(tokens, clean_up_tokenization_spaces=False)))
    return results


def streamed(model: meshwright.LanguageModel, prompt: Any) -> tuple[list[int], str]:
    pieces = list(model.stream(prompt, max_tokens=NUM_TOKENS, temperature=0))
    return [token for each in pieces for token in each.tokens], "".join(each.text for each in pieces)


def together(model: meshwright.LanguageModel, prompts: list[Any]) -> list[tuple[list[int], str]]:
    return [(each.tokens, each.text) for each in model.generate_many(prompts, max_tokens=NUM_TOKENS, temperature=0)]


def among_sampled(model: meshwright.LanguageModel, prompts: list[Any]) -> list[tuple[list[int], str]]:
    """While another thread keeps requests with other lengths and settings in the same batch."""
    others = model.generate_many(prompts[::-1], max_tokens=37, top_p=0.9, presence_penalty=1)
    with ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(list, others)
        results = together(model, prompts)
        crowd.result()
    return results


def main() -> None:
    failed = False
    for name, chat in MODELS.items():
        prompts = [[{"role": "user", "content": each}] if chat else each for each in PROMPTS]
        expected = reference(name, prompts)
        alone, mixed, sharded = (meshwright.load(name, mesh=mesh, cpu_devices=2) for mesh in (None, None, "model=2"))
        for way, results in {
            "alone, streamed": [streamed(alone, each) for each in prompts],
            "in a mixed batch": among_sampled(mixed, prompts),
            "on model=2": together(sharded, prompts),
        }.items():
            same = sum(ours == theirs for ours, theirs in zip(results, expected, strict=True))
            print(
                f"{name}, {way}: {same} of {len(prompts)} texts equal, {sum(len(each) for each, _ in results)} tokens"
            )
            failed |= same < len(prompts)
    sys.exit(failed)


if __name__ == "__main__":
    main()
