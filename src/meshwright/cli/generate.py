"""`meshwright generate`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from meshwright.cli import options
from meshwright.cli.chat import converse
from meshwright.cli.generate_images import draw
from meshwright.cli.generation_output import Printer
from meshwright.cli.json_options import read_option
from meshwright.cli.model_name import model_name
from meshwright.cli.output import print_json
from meshwright.config.language import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE
from meshwright.config.overrides import parse_overrides
from meshwright.errors import InputError, OptionError
from meshwright.io.buckets import is_url
from meshwright.io.terminal import console, progress

if TYPE_CHECKING:
    from meshwright import LanguageModel

_SAMPLING = "Sampling"
_REPLY = "The shape of a reply"
_CHAT_TOKENS = 1024
_IMAGES = "Images, from a diffusion model"
_DRAWING = ("guidance", "steps", "sampler", "negative", "init_image", "mask", "strength", "upscaler")
_FOR_IMAGES = ("out", "changes", *_DRAWING)
_DEVICES = ("dtype", "mesh", "platform", "cpu_devices")
_FOR_BOTH = ("model", "prompt", "prompts", "n", "seed", "json", *_DEVICES)


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel=_SAMPLING)


def _reply(text: str, metavar: str) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=_REPLY)


def _images(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=_IMAGES)


def generate(
    context: Context,
    model: options.OptionalModel = None,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The text to continue, or an image's caption or class.")
    ] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="A prompt a line, or records as for finetune.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send prompts as a user's messages. Without any, hold a conversation.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message of a chat.")] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help='Variables for the template, such as {"enable_thinking": false}.')
    ] = None,
    allow_special_tokens: options.AllowSpecialTokens = False,
    max_tokens: Annotated[
        int | None, Option(help="By default 64, or 1,024 with a schema, tools or a conversation.")
    ] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    n: Annotated[int, Option("-n", "--n", help="Completions or images for each prompt.")] = 1,
    logprobs: Annotated[bool, Option("--logprobs", help="Also give each token's log-probability.")] = False,
    top_logprobs: Annotated[int, Option(metavar="K", help="Also give the K likeliest tokens at each step.")] = 0,
    temperature: Annotated[float, _sampling("0 always takes the likeliest token.")] = DEFAULT_TEMPERATURE,
    top_k: Annotated[int, _sampling("Sample from this many likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[float, _sampling("Sample from the likeliest tokens that make up this share.")] = 1.0,
    min_p: Annotated[float, _sampling("Leave out tokens below this share of the likeliest one's chance.")] = 0.0,
    repetition_penalty: Annotated[float, _sampling("Above 1, discourages tokens of the prompt or reply.")] = 1.0,
    presence_penalty: Annotated[float, _sampling("Taken from the logit of each token in the reply.")] = 0.0,
    frequency_penalty: Annotated[float, _sampling("The same, for each time that it is there.")] = 0.0,
    filter_first: Annotated[
        bool,
        Option("--filter-first", help="Judge top-p before temperature and top-k.", rich_help_panel=_SAMPLING),
    ] = False,
    seed: Annotated[int | None, _sampling("Makes the result repeatable.")] = None,
    logit_bias: Annotated[str | None, _sampling('Added to the logits of token ids, as in {"42": -100}.')] = None,
    stop_token_id: Annotated[list[int] | None, _sampling("End at this token too. Repeatable.")] = None,
    json_schema: Annotated[str | None, _reply("Reply in JSON that fits this schema.", "FILE|JSON")] = None,
    regex: Annotated[str | None, _reply("Reply with text that matches.", "PATTERN")] = None,
    choice: Annotated[list[str] | None, _reply("Reply with one of these. Repeatable.", "TEXT")] = None,
    tools: Annotated[str | None, _reply("Functions that a chat's reply may call.", "FILE|JSON")] = None,
    tool_choice: Annotated[str, _reply("Whether it must call one.", "auto|required|none|NAME")] = "auto",
    reasoning_effort: Annotated[str | None, _reply("For a model that reasons.", "none|low|medium|high")] = None,
    prefill: Annotated[str | None, _reply("The start of a chat's reply, which the model continues.", "TEXT")] = None,
    adapter: Annotated[str | None, Option(metavar="PATH", help="A LoRA run or a PEFT folder, to put on MODEL.")] = None,
    speculate: options.Speculate = None,
    out: Annotated[Path | None, _images("The folder for the PNG files.", "DIR")] = None,
    guidance: Annotated[str | None, _images("1 is none. One value, or one a stage.", "W[,W...]")] = None,
    steps: Annotated[str | None, _images("One value, or one a stage.", "N[,N...]")] = None,
    sampler: Annotated[str | None, _images("dpm++ needs the fewest steps.", "ddim|ddpm|dpm++|edm")] = None,
    negative: Annotated[str | None, _images("What to steer away from.", "TEXT")] = None,
    init_image: Annotated[str | None, _images("An image to start from.", "FILE")] = None,
    mask: Annotated[str | None, _images("Paint its white or transparent part anew, and no more.", "FILE")] = None,
    strength: Annotated[float | None, _images("How much to change, up to 1. By default 0.6, or 1 with a mask.")] = None,
    upscaler: Annotated[str | None, _images("A second stage, such as DeepFloyd/IF-II-M-v1.0.", "MODEL")] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as stage=1 or samples.threshold=0.", rich_help_panel=_IMAGES),
    ] = None,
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
    """Continue a prompt or a file of them, chat, or generate images."""
    if config and model and prompt is None and prompts is None and not (is_url(model) or os.path.exists(model)):  # noqa: PTH110
        model, prompt = None, model
    model = model_name(model, config)
    unprompted = prompt is None and prompts is None
    conversing = unprompted and chat
    makes_images = _check_options(model, context)
    if (unprompted and not (chat or config or makes_images)) or (prompt is not None and prompts is not None):
        raise InputError("generate needs one source of prompts.", "Give a PROMPT, or --prompts FILE, or --chat alone.")
    if (system is not None and not chat) or (conversing and n != 1):
        raise InputError("--system is only for --chat, and -n is not for a conversation.", "Leave that option out.")
    if prefill is not None and (conversing or not chat):
        raise InputError("--prefill is for --chat with a prompt.", "Add those, or put its text at the prompt's end.")
    given: list[tuple[str, Any]] = [("", prompt)]
    if prompts is not None:
        from meshwright.data.text.prompt_files import read_prompts

        given = read_prompts(prompts, as_chats=chat)
    if makes_images:
        chosen = {name: context.params[name] for name in (*_DRAWING, "n", "seed", *_DEVICES)}
        texts = None if unprompted else [each for _, each in given]
        draw(model, texts, out, json, settings=parse_overrides(changes or []), **chosen)
        return
    from meshwright.engine.request import SAMPLING_OPTIONS

    usual_tokens = _CHAT_TOKENS if conversing or json_schema or tools else DEFAULT_MAX_TOKENS
    variables = read_option("--chat-template-kwargs", chat_template_kwargs or None, dict, '{"enable_thinking": false}')
    settings: Any = {
        "max_tokens": usual_tokens if max_tokens is None else max_tokens,
        **{name: context.params[name] for name in SAMPLING_OPTIONS},
        "stop": stop or (),
        "seed": seed,
        "top_logprobs": top_logprobs,
        "chat_template_kwargs": variables,
        "logit_bias": read_option("--logit-bias", logit_bias, dict, '{"42": -100}'),
        "stop_token_ids": stop_token_id or (),
        "json_schema": read_option("--json-schema", json_schema, dict, '{"type": "object"}'),
        "regex": regex,
        "choices": choice or None,
        "tools": read_option("--tools", tools, list | dict, '[{"name": "now", "parameters": {}}]'),
        "tool_choice": tool_choice,
        "reasoning_effort": reasoning_effort,
        "continue_final_message": prefill is not None,
        "adapter": adapter,
    }
    from meshwright.api import load_language_model

    loaded = load_language_model(
        model,
        config=config,
        tokenizer=tokenizer,
        dtype=dtype,
        quantize=quantize,
        mesh=mesh,
        platform=platform,
        cpu_devices=cpu_devices,
        allow_special_tokens=allow_special_tokens,
        adapters={adapter: adapter} if adapter else None,
        speculate=speculate,
    )
    printer = Printer(loaded, logprobs or top_logprobs > 0, json)
    opening = [] if system is None else [{"role": "system", "content": system}]
    if conversing:
        converse(loaded, opening, settings, printer)
        return
    if unprompted:
        for line in _typed_lines():
            _generate_many(loaded, [("", line)], n, settings, printer)
        return
    given = [(place, _as_sent(each, opening, chat, loaded.has_chat_template)) for place, each in given]
    if prefill is not None:
        begun = {"role": "assistant", "content": prefill}
        given = [(place, each._replace(messages=[*each.messages, begun])) for place, each in given]
    if prompts is not None or n != 1:
        _generate_many(loaded, given, n, settings, printer)
    elif json:
        print_json(printer.record(loaded.generate(given[0][1], **settings)))
    else:
        printer.show((prefill or "") if chat else given[0][1], loaded.stream(given[0][1], **settings))


def _check_options(model: str, context: Context) -> bool:
    """Whether the model makes images. An option for the other kind of model is refused."""
    from meshwright.registry import makes_images

    images = makes_images(model)
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        name = option.name
        for_both = name in _FOR_BOTH or option.opts[0].startswith("--debug")
        if source and source.name == "COMMANDLINE" and not for_both and (name in _FOR_IMAGES) != images:
            kind = "language models" if images else "diffusion models"
            raise InputError(f"{option.opts[0]} is for {kind}, and {model} is not one.", "Leave it out.")
    return images


def _typed_lines() -> Iterator[str]:
    """As mesh-transformer-jax's `device_sample.py` asks for them."""
    while True:
        console.print("Type input: ", end="")
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def _as_sent(prompt: Any, opening: list[Any], as_chat: bool, has_template: bool) -> Any:
    """Text, or a chat. An instruction takes the form that `finetune` gives it."""
    from meshwright.data.text.shapes import Instruction
    from meshwright.text.messages import Chat

    if isinstance(prompt, Instruction):
        prompt = Chat(prompt.as_messages()) if as_chat or has_template else prompt.as_prompt()
    if isinstance(prompt, str):
        return Chat([*opening, {"role": "user", "content": prompt}]) if as_chat else prompt
    return prompt._replace(messages=[*opening, *prompt.messages])


def _generate_many(
    model: "LanguageModel", given: list[tuple[str, Any]], n: int, settings: Any, printer: Printer
) -> None:
    place = ""

    def prompts() -> Iterator[Any]:
        nonlocal place
        for place, prompt in given:  # noqa: B007
            yield prompt
        place = ""

    try:
        results = model.generate_many(prompts(), n=n, **settings)  # It checks each prompt as it takes it.
    except OptionError:
        raise
    except InputError as error:
        raise InputError(place + error.problem, error.fix) from error
    count = n * len(given)
    records = []
    shown = [prompt if isinstance(prompt, str) else prompt.messages for _, prompt in given]
    if not printer.as_json:
        for index, result in enumerate(results):
            prompt = shown[index // n]
            printer.heading(f"{index + 1} of {count}")
            printer.show(prompt if isinstance(prompt, str) else f"{prompt[-1]['content']}\n", [result])
        return
    with progress("Generating", count) as update:
        for index, result in enumerate(results):
            records.append({"prompt": shown[index // n], **printer.record(result)})
            update(index + 1, f"{index + 1:,} of {count:,} completions")
    print_json(records)
