"""Models with experts or recurrent layers, beside transformers on a CPU. Prints Markdown. Needs the `peers` extra.

    python benchmarks/architectures.py train decode scaling

The models have published sizes and random weights, with Granite's tokenizer and so its vocabulary. For training they
are cut to four layers, so that three contenders fit in memory, and are measured as `train.py` measures.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import train
from measure import manual, measure, processor

TOKENIZER = "ibm-granite/granite-3.1-1b-a400m-instruct"
_COMMON = {"vocab_size": 49155, "hidden_size": 1024, "max_position_embeddings": 32768, "tie_word_embeddings": True}
GRANITE = {
    "model_type": "granitemoe",
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    **_COMMON,
}
QWEN = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 3584,
    "linear_num_value_heads": 16,
    **_COMMON,
}
MODELS = {"granite-3.1-1b-a400m": GRANITE, "Qwen3.5-0.8B": QWEN}
PROMPT_TOKENS = 32
NEW_TOKENS = 33


def save(folder: Path, values: dict[str, Any]) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**values)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments], default=str)]
    return json.loads(measure(command, {}).output.splitlines()[-1])


def median_seconds(call: Callable[[], Any], repeats: int = 3) -> float:
    """After a call that is not counted."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median([timed() for _ in range(repeats + 1)][1:])


def decoding_speed(folder: str, batch_size: int, contender: str) -> float:
    """Tokens a second, from how much longer many tokens take than one. No prompt is given twice."""
    import numpy as np

    random = np.random.default_rng(0)
    if contender == "meshwright":
        from meshwright.engine.request import Request
        from meshwright.registry import deploy

        engine = deploy(folder).new_engine(16, 2048)

        def generate(prompts: np.ndarray, count: int) -> None:
            list(engine.complete([Request(each, count, ignore_stop_tokens=True) for each in prompts.tolist()]))
    else:
        import torch
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, contender))

        def generate(prompts: np.ndarray, count: int) -> None:
            ids = torch.tensor(prompts)
            model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=count, max_new_tokens=count)

    def seconds(count: int) -> float:
        return median_seconds(lambda: generate(random.integers(20, 40_000, (batch_size, PROMPT_TOKENS)), count))

    return batch_size * (NEW_TOKENS - 1) / (seconds(NEW_TOKENS) - seconds(1))


def pass_seconds(values: dict[str, Any], shape: tuple[int, int], backward: bool) -> float:
    """Of the layers alone, without the head."""
    import jax
    import numpy as np

    from meshwright.kernels import native
    from meshwright.kernels.tuning import TUNING
    from meshwright.models.decoder.family import DecoderModel
    from meshwright.nn.weights import fill, named
    from meshwright.parallel.sharding import Execution
    from meshwright.store.weight_source import one_device_mesh

    execution = Execution(one_device_mesh(), native=native.in_use("cpu"))
    source = DecoderModel.from_architecture(values, 0)
    model = fill(source.blueprint(), source.load(named(source.blueprint()), execution.mesh))
    tokens = np.random.default_rng(0).integers(0, values["vocab_size"], shape, np.int32)

    def forward(model: Any, tokens: jax.Array) -> jax.Array:
        return (model(tokens, execution)[0] ** 2).mean()

    options = dict(TUNING["cpu"].training_options)
    program = jax.jit(jax.grad(forward) if backward else forward, compiler_options=options)
    return median_seconds(lambda: jax.block_until_ready(program(model, tokens)))


def compare_training(names: list[str], scratch: Path) -> None:
    text = scratch / "text.txt"
    text.write_text(manual())
    options = argparse.Namespace(platform="cpu", dtype="float32", tokens=1024, steps=9)
    print("\nTriples are Meshwright / eager / torch.compile.\n")
    print("| Case | Tokens/s | Against the faster | Peak GiB | First step, s |\n" + "|---" * 5 + "|")
    for name in names:
        in_own_process(save, scratch / name, MODELS[name] | {"num_hidden_layers": 4})
        print(train.compare(str(scratch / name), 0, 512, text, options)[0], flush=True)


def compare_decoding(names: list[str], scratch: Path) -> None:
    """transformers is given whichever type is faster for one sequence."""
    print("\n| Model | Sequences | Tokens/s | transformers | Against it |\n" + "|---" * 5 + "|")
    for name in names:
        folder = scratch / f"whole-{name}"
        in_own_process(save, folder, MODELS[name])
        alone = {dtype: in_own_process(decoding_speed, folder, 1, dtype) for dtype in ("float32", "bfloat16")}
        dtype = max(alone, key=alone.__getitem__)
        for batch_size in (1, 8):
            ours = in_own_process(decoding_speed, folder, batch_size, "meshwright")
            theirs = alone[dtype] if batch_size == 1 else in_own_process(decoding_speed, folder, batch_size, dtype)
            print(
                f"| {name} | {batch_size} | {ours:.1f} | {theirs:.1f}, in {dtype} | {ours / theirs:.2f}x |", flush=True
            )


def show_scaling(names: list[str], scratch: Path) -> None:
    few, many = (
        pass_seconds(
            GRANITE | {"num_hidden_layers": 2, "num_local_experts": count, "num_experts_per_tok": 2}, (8, 512), False
        )
        for count in (8, 64)
    )
    print(f"\n4,096 tokens forward, with 2 active experts: {few:.2f} s of 8, {many:.2f} s of 64 ({many / few:.2f}x).")
    print("\n| Length | Forward and backward in two DeltaNet layers, ms a token |\n|---|---|")
    for length in (1024, 2048, 4096, 8192, 16384):
        seconds = pass_seconds(QWEN | {"num_hidden_layers": 2, "vocab_size": 1024}, (1, length), True)
        print(f"| {length:,} | {1000 * seconds / length:.2f} |", flush=True)


def main() -> None:
    parts = {"train": compare_training, "decode": compare_decoding, "scaling": show_scaling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        name, *arguments = json.loads(options.call)
        print(json.dumps(globals()[name](*arguments)))
        return
    print(f"On {processor()}.")
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts or parts:
            parts[part](options.models, Path(folder))


if __name__ == "__main__":
    main()
