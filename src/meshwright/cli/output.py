"""Results, on standard output: one JSON value, or text for people."""

import dataclasses
import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from meshwright.io.terminal import counted, per_second, printable

if TYPE_CHECKING:
    from meshwright.models.family import ModelFamily
    from meshwright.training.run import TrainResult


class Failed(Exception):
    """The command has printed its result, and that result is a failure."""


def print_json(value: Any) -> None:
    print(json.dumps(value, default=str), flush=True)


def print_text(*parts: str | tuple[str, str], end: str = "\n") -> None:
    """A part is text, or text with its style."""
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    line = Text.assemble(*((printable(text), style) for text, style in styled))
    Console(file=sys.stdout, soft_wrap=True).print(line, end=end)


def print_result(result: "TrainResult", family: type["ModelFamily"], as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    for sample in result.samples:
        for moment in ("before", "after"):
            print_text(
                (f"\n{moment.capitalize()} training\n", "cyan"),
                (sample["prompt"], "bold"),
                sample[moment].rstrip(),
            )
        if "expected" in sample:
            print_text(("\nExpected\n", "cyan"), sample["expected"].strip())
    examples = result.examples_per_second
    noun = "example" if result.recipe == "language" else family.example
    speed = f"{per_second(examples)} {noun}s/s" if examples else f"{result.tokens_per_second:,.0f} tokens/s"
    figures = "" if result.loss is None else f" at {speed}; last loss {result.loss:.4f}"
    print_text(f"\nTrained {counted(result.steps, 'step')}{figures}.")
    if result.validation_loss is not None and result.validation_loss_before is not None:
        print_text(
            (
                f"Held-out loss: {result.validation_loss_before:.4f} before, {result.validation_loss:.4f} after.",
                "bold",
            )
        )
        if result.validation_loss > result.validation_loss_before:
            print_text(("It rose: train for fewer epochs, or with a lower learning rate.", "yellow"))
    if result.top1 is not None:
        print_text((f"Held-out accuracy: {result.top1:.2%} top 1, {result.top5:.2%} top 5.", "bold"))
    for name, value in result.held_out.items():
        if name not in ("loss", "top1", "top5") and name in result.held_out_before:
            print_text((f"Held-out {name}: {result.held_out_before[name]:.4f} before, {value:.4f} after.", "bold"))
    model = result.run
    if result.best and result.best_step != result.steps:
        score = f"a held-out {result.best_by} of {result.best_value:.4f}"
        print_text(f"Best: {result.best}, from step {result.best_step:,}, with {score}.")
        model = result.best if result.recipe == "language" else model
    print_text(f"Report: {result.run / 'report.html'}")
    command = f'generate {shlex.quote(str(model))} --chat "Hello"' if result.chat else family.command_to_try(model)
    print_text(f"Try it: meshwright {command}")


def print_batch(batch: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(batch)
        return
    marks = " The model is trained on what stands between ⟦ and ⟧." if "rows" in batch else ""
    print_text(f"The batch of step {batch['step']}.{marks}")
    for image in batch.get("pictures", ()):
        print_text(f"{image['file']}  ", (image["label"], "green"))
    for example in batch.get("prompts", ()):
        print_text((f"\n{example['place']}\n", "cyan"), (example["prompt"], "dim"))
        for reply in example["replies"]:
            print_text(
                f"{reply['label']}: ", (f"⟦{reply['text']}⟧", "red" if reply["label"] == "rejected" else "green")
            )
    for row in batch.get("rows", ()):
        for number, spans in enumerate(row["examples"], 1):
            padding = f", then {row['padding']} of padding" if number == len(row["examples"]) and row["padding"] else ""
            size = counted(sum(len(span["tokens"]) for span in spans), "token")
            print_text((f"\n{row['source']}, sequence {row['row']}, example {number}: {size}{padding}", "cyan"))
            print_text(
                *((f"⟦{span['text']}⟧", "green") if span["trained"] else (span["text"], "dim") for span in spans)
            )
    for note in batch["notes"]:
        print_text((f"\n{note}", "yellow"))
