"""`meshwright generate`."""

import dataclasses
from typing import Annotated

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text


def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 64,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_k: Annotated[int, Option(help="Draw from this many likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that make up this share.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the text repeatable.")] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Also give each token's log-probability.")] = False,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    dtype: Annotated[str | None, Option(metavar="float32|bfloat16", help="By default, the faster here.")] = None,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Continue a prompt, or answer it as a chat."""
    loaded = meshwright.load(model, dtype=dtype, mesh=mesh, platform=platform, cpu_devices=cpu_devices)
    result = loaded.generate(
        [{"role": "user", "content": prompt}] if chat else prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    if json:
        print_json({key: value for key, value in dataclasses.asdict(result).items() if logprobs or key != "logprobs"})
        return
    print_text(("" if chat else prompt, "bold"), result.text)
    if logprobs:
        print_text("\n  token  log-probability")
        for token, logprob in zip(result.tokens, result.logprobs, strict=True):
            print_text(f"{token:7}  {logprob:15.4f}")
