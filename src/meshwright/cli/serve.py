"""`meshwright serve`."""

from typing import Annotated

from typer import Option

from meshwright.cli import options
from meshwright.cli.model_name import model_name
from meshwright.cli.output import print_json
from meshwright.errors import InputError


def serve(
    model: options.OptionalModel = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MESHWRIGHT_API_KEY", help="Refuse requests without this key.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in replies. By default, MODEL.")] = None,
    max_batch: Annotated[
        int | None, Option(min=1, help="Inputs at once. Of text, by default 16 on a CPU, or else 64.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Inputs that may wait; more get status 429.")] = 256,
    cache_tokens: Annotated[int | None, Option(min=16, help="Tokens that all running sequences may hold.")] = None,
    drain_seconds: Annotated[int, Option(min=0, help="How long replies may take to finish after SIGTERM.")] = 120,
    cors: Annotated[
        list[str] | None, Option(metavar="SITE", help="Let this site's pages use the server; '*' is all. Repeatable.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PATH", help="A LoRA run or a PEFT folder, which requests choose as their model. Repeatable."
        ),
    ] = None,
    speculate: options.Speculate = None,
    allow_special_tokens: options.AllowSpecialTokens = False,
    upscaler: options.Upscaler = None,
    config: options.MtjConfig = None,
    tokenizer: options.Tokenizer = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Serve a model through OpenAI's API, with a page to try it in the browser."""
    from meshwright import api

    model = model_name(model, config)
    settings = {
        "name": name or model,
        "host": host,
        "port": port,
        "api_key": api_key,
        "max_batch": max_batch,
        "max_queue": max_queue,
        "cache_tokens": cache_tokens,
        "drain_s": drain_seconds,
        "origins": tuple(cors or ()),
    }
    language = {
        "config": config,
        "tokenizer": tokenizer,
        "quantize": quantize,
        "allow_special_tokens": allow_special_tokens,
        "adapters": _named(adapter or []),
        "speculate": speculate,
    }
    devices = {"dtype": dtype, "mesh": mesh, "platform": platform, "cpu_devices": cpu_devices}
    server = api.open_server(model, settings, language, devices, upscaler)
    server.run(lambda: print_json({"url": server.url, "model": name or model, **server.limits}) if json else None)


def _named(adapters: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for given in adapters:
        name, _, path = (part.strip() for part in given.partition("="))
        if not (name and path):
            raise InputError(
                f"--adapter takes NAME=PATH, and got {given!r}.",
                "Give it a name, as in --adapter support=runs/support.",
            )
        if name in named:
            raise InputError(f"Two adapters have the name {name!r}.", "Rename one.")
        named[name] = path
    return named
