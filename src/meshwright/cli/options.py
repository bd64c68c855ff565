"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from meshwright.errors import InputError

_EVERYWHERE = "Every command"

Json = Annotated[
    bool,
    Option("--json", help="Print one JSON value; all else goes to standard error.", rich_help_panel=_EVERYWHERE),
]
Debug = Annotated[bool, Option("--debug", help="Show a traceback on failure.", rich_help_panel=_EVERYWHERE)]
Platform = Annotated[
    str | None, Option(metavar="cpu|gpu|tpu", help="Use this platform, or fail.", rich_help_panel=_EVERYWHERE)
]
CpuDevices = Annotated[
    int | None, Option(metavar="N", help="Simulate N devices on the CPU.", rich_help_panel=_EVERYWHERE)
]
Mesh = Annotated[
    str | None,
    Option(
        metavar="AXES",
        help="Such as data=2,fsdp=2,model=2; also expert and context. By default, one that fits.",
        rich_help_panel=_EVERYWHERE,
    ),
]

MODELS = "A hub id, a Hugging Face folder, a run, a PEFT adapter, or a mesh-transformer-jax checkpoint."
Model = Annotated[str, Argument(metavar="MODEL", help=MODELS)]
OptionalModel = Annotated[
    str | None, Argument(metavar="[MODEL]", help=f"{MODELS} With --config, by default the newest in its bucket.")
]
MtjConfig = Annotated[str | None, Option("--config", metavar="FILE", help="A mesh-transformer-jax config.")]
Tokenizer = Annotated[str | None, Option(metavar="MODEL", help="Use this model's tokenizer.")]
Dtype = Annotated[str | None, Option(metavar="float32|bfloat16", help="By default, the faster here.")]
Template = Annotated[
    str | None, Option(metavar="TEXT", help="The sentence for a zero-shot label, such as 'a photo of a {}'.")
]
Quantize = Annotated[str | None, Option(metavar="int8|int4", help="Hold the weights in 8 or 4 bits.")]


def _not_an_option(value: str | None) -> str | None:
    if value and value.startswith("--"):
        raise InputError(f"--out needs a folder, and is followed by {value}.", "Write it as in: --out runs/NAME")
    return value


Out = Annotated[
    str | None,
    Option(metavar="RUN", help="The run's folder. The same command again resumes it.", callback=_not_an_option),
]
MoreSettings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="The same as KEY=VALUE alone.")]

Overwrite = Annotated[bool, Option("--overwrite", help="Delete the run in --out, and start again.")]
ShowBatch = Annotated[bool, Option("--show-batch", help="Print a batch with its trained tokens marked, and stop.")]
ShowStep = Annotated[int, Option(metavar="STEP", help="The step whose batch --show-batch prints.")]
AllowSpecialTokens = Annotated[
    bool, Option("--allow-special-tokens", help="Let a message's text, such as <|im_end|>, become special tokens.")
]
Upscaler = Annotated[
    str | None, Option(metavar="MODEL", help="For a diffusion model: a second stage, such as DeepFloyd/IF-II-M-v1.0.")
]
Method = Annotated[
    str | None,
    Option(metavar="sft|dpo|grpo|distill", help="By default sft, or dpo for data of chosen and rejected replies."),
]
Teacher = Annotated[str | None, Option(metavar="MODEL", help="Distil this model, which has the same vocabulary.")]
REWARDS = "exact_match, f1, number, json, pattern:REGEX or FILE.py:FUNCTION. Repeatable."
Speculate = Annotated[
    str | None, Option(metavar="ngram|MODEL", help="Guess ahead from the text so far, or with a smaller model.")
]
