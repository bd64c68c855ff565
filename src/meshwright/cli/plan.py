"""`meshwright plan`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.config.load import preset_names, settings_of
from meshwright.config.overrides import parse_overrides
from meshwright.errors import InputError
from meshwright.io.terminal import abbreviated, counted, duration, memory_size

if TYPE_CHECKING:
    from meshwright.training.plan import RunPlan


def plan(
    on: Annotated[
        str | None, Option(metavar="TARGET", help="Such as v3-8, h100x8 or gpu-24gb. By default, this machine.")
    ] = None,
    source: Annotated[
        str | None, Argument(metavar="CONFIG", help="A config file, a preset, a run, or a model to fine-tune.")
    ] = None,
    settings: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As for train.")] = None,
    more_settings: options.MoreSettings = None,
    compile_it: Annotated[bool, Option("--compile", help="Ask the compiler. A TPU's needs no TPU.")] = False,
    batch_size: Annotated[int | None, Option(help="Examples in a step, over all devices.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence.")] = None,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train adapters of this rank.")] = None,
    quantize: options.Quantize = None,
    method: options.Method = None,
    teacher: options.Teacher = None,
    config: options.MtjConfig = None,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Say whether a run will fit, and with what mesh: here, or on hardware that you may rent."""
    words = [each for each in (source, *(settings or ())) if each is not None]
    if config and words and "=" not in words[0]:
        words = words[1:]  # A checkpoint adds nothing to its config here.
    if not (config or words):
        raise InputError(
            "plan needs a config or a model.", f"Name a file, a hub id, or one of: {', '.join(preset_names())}."
        )
    name, *rest = [config, *words] if config else words
    flags = {"batch_size": batch_size, "seq_len": seq_len, "lora": lora, "quantize": quantize, "mesh": mesh}
    flags |= {"method": method, "teacher": teacher}
    overrides = settings_of(flags) | parse_overrides([*rest, *(more_settings or ())])
    from meshwright import api, registry

    result = api.plan(name, overrides, on, compile_it, platform, cpu_devices)
    if json:
        print_json(dataclasses.asdict(result))
    else:
        _print(result, registry.family_named(result.recipe).example)


def _print(result: "RunPlan", noun: str) -> None:
    def line(topic: str, text: str, figure: str = "") -> None:
        print_text(f"{topic:<11}{text}", (f"  [{result.methods[figure]}]" if figure else "", "dim"))

    verdict = ("It fits", "bold green") if result.fits else ("It does not fit", "bold red")
    need = f"{memory_size(result.bytes_per_device)} of {memory_size(result.limit_bytes)} a device"
    if not result.fits and result.bytes_per_device <= result.limit_bytes:
        verdict = "It may not fit", "bold yellow"
    print_text(verdict, f" on {result.target}: {need}", (f"  [{result.method}]", "dim"))
    parameters = f"{abbreviated(result.parameters)} parameters"
    if result.active_parameters < result.parameters:
        parameters += f" ({abbreviated(result.active_parameters)} active)"
    if result.trained_parameters < 0.99 * result.parameters:
        parameters += f", of which {abbreviated(result.trained_parameters)} are trained"
    line("Model", f"{result.model}, {parameters}; {result.dtype}; {result.attention} attention")
    if result.encoder_parameters:
        size = f"{abbreviated(result.encoder_parameters)} parameters, {memory_size(result.encoder_bytes_per_device)}"
        line("Encoder", f"{size} a device; it is freed once the captions are cached")
    summed = "" if result.accumulator == "float32" else f", summed in {result.accumulator}"
    size = f"{result.seq_len:,} tokens" if result.seq_len else f"{result.image_size} pixels"
    rows = f"{result.num_micro_batches} x {counted(result.micro_batch_size, noun)} at once{summed}"
    line("Batch", f"{counted(result.batch_size, noun)} of {size}, as {rows}")
    line("Settings", " ".join(result.settings))
    line("Memory", ", ".join(f"{part} {memory_size(size)}" for part, size in result.parts.items() if size), "parts")
    if sent := [f"{memory_size(size)} over {axis}" for axis, size in result.traffic_bytes.items() if size]:
        time = f": {result.traffic_seconds:.3g} s of its links" if result.traffic_seconds else ""
        line("Traffic", f"{', '.join(sent)} a device and step{time}", "traffic_bytes")
    if rate := result.max_tokens_per_second or result.max_examples_per_second:
        speed = f"{abbreviated(rate)} {'token' if result.seq_len else noun}s/s"
        seconds = result.min_step_seconds or 0
        least = f"{seconds:.3g} s" if seconds < 100 else duration(seconds)
        line("Step", f"at least {least}, so at most {speed}", "min_step_seconds")
    for note in result.notes:
        line("Note", note)
