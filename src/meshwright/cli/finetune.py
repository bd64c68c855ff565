"""`meshwright finetune`."""

from typing import Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.train import train_and_print
from meshwright.config.overrides import parse_overrides


def finetune(
    model: options.Model,
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...",
            help="Text, JSONL, JSON, CSV, Excel, Parquet or TFRecord files, images, clips, folders or hub data sets.",
        ),
    ],
    out: options.Out = None,
    steps: Annotated[int | None, Option(help="Optimiser steps to take. Raise it to extend a finished run.")] = None,
    epochs: Annotated[
        float | None, Option(help="Passes over the data. By default 3, or 1 over much text; 5 over images.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="A step, over all devices. By default 8 sequences, or 32 images.")
    ] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence. By default 512.")] = None,
    lr: Annotated[
        float | None, Option(help="Peak learning rate. For text, by default 5e-5, or 2e-4 with LoRA.")
    ] = None,
    lora: Annotated[
        int | None, Option(metavar="RANK", help="Train adapters of this rank, not the whole model.")
    ] = None,
    quantize: options.Quantize = None,
    method: options.Method = None,
    reward: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"For grpo to train on, or else to validate by: {options.REWARDS}"),
    ] = None,
    teacher: options.Teacher = None,
    patience: Annotated[int | None, Option(metavar="N", help="Stop after N validations without a new best.")] = None,
    weights: Annotated[str | None, Option(metavar="W,W...", help="Mix the DATA in these proportions.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the order of the data, and dropout.")] = None,
    checkpoint_every: Annotated[int | None, Option(metavar="STEPS", help="By default, every ten minutes.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of the config. Repeatable.")
    ] = None,
    mtj_config: options.MtjConfig = None,
    overwrite: options.Overwrite = False,
    show_batch: options.ShowBatch = False,
    show_step: options.ShowStep = 1,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Fine-tune a language model on your text, chats, preferences or rewards, or another on your images or clips."""
    from meshwright import api

    flags = {
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch_size,
        "seq_len": seq_len,
        "lr": lr,
        "lora": lora,
        "quantize": quantize,
        "method": method,
        "reward": reward or None,
        "teacher": teacher,
        "patience": patience,
        "weights": weights,
        "seed": seed,
        "checkpoint_every": checkpoint_every,
        "mesh": mesh,
        "config": mtj_config,
    }
    config = api.config_for(model, data, flags, parse_overrides(settings or []))
    train_and_print(config, out, overwrite, show_step if show_batch else None, platform, cpu_devices, json)
