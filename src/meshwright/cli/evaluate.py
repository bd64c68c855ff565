"""`meshwright eval`."""

import dataclasses
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.model_name import model_name
from meshwright.cli.output import print_json, print_text
from meshwright.config.overrides import parse_overrides
from meshwright.io.terminal import counted

if TYPE_CHECKING:
    from meshwright import Evaluation

_TASKS = "lm-evaluation-harness"
_SAMPLES = "A diffusion model's samples"
_MOST_CLASSES = 20
_MOST_MISTAKES = 5
_MOST_REPLIES = 3
_RATIOS = ("precision", "recall", "f1")


def evaluate(
    model: options.OptionalModel = None,
    data: Annotated[
        list[str] | None, Argument(metavar="[DATA...]", help="Files, folders or hub data sets, as for finetune.")
    ] = None,
    window: Annotated[int | None, Option(help="Tokens read at once. By default up to 2,048; all for tasks.")] = None,
    stride: Annotated[int | None, Option(help="Tokens that the window moves on by. By default half of it.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A field's name, as in data.columns.text=body.")
    ] = None,
    reward: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Score replies to the data's prompts: {options.REWARDS}")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Of each of those replies. By default 128.")] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="TASK,...", help="Names, patterns or YAML files.", rich_help_panel=_TASKS)
    ] = None,
    include_path: Annotated[
        Path | None, Option(metavar="FOLDER", help="Holds tasks of your own.", rich_help_panel=_TASKS)
    ] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples in each prompt.", rich_help_panel=_TASKS)] = None,
    limit: Annotated[int | None, Option(help="Only this many prompts, questions a task, or sampled images.")] = None,
    chat: Annotated[bool, Option("--chat", help="Ask in the chat template.", rich_help_panel=_TASKS)] = False,
    features: Annotated[
        str | None,
        Option(metavar="MODEL", help="FID and KID in its features: facebook/dinov2-small.", rich_help_panel=_SAMPLES),
    ] = None,
    classifier: Annotated[
        str | None, Option(metavar="MODEL", help="Another name for --features.", rich_help_panel=_SAMPLES)
    ] = None,
    prompt_scorer: Annotated[
        str | None,
        Option(metavar="MODEL", help="A SigLIP or CLIP, to score how samples fit prompts.", rich_help_panel=_SAMPLES),
    ] = None,
    upscaler: options.Upscaler = None,
    template: options.Template = None,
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
    """Measure a model: perplexity, rewards, lm-evaluation-harness's tasks, accuracy, retrieval, or FID and KID."""
    result = meshwright.evaluate(
        model_name(model, config),
        data or (),
        config=config,
        tokenizer=tokenizer,
        window=window,
        stride=stride,
        settings=parse_overrides(settings or []),
        tasks=tasks or (),
        include_path=include_path,
        num_fewshot=num_fewshot,
        limit=limit,
        chat=chat,
        reward=reward,
        max_tokens=max_tokens,
        classifier=classifier,
        features=features,
        prompt_scorer=prompt_scorer,
        upscaler=upscaler,
        template=template,
        dtype=dtype,
        quantize=quantize,
        mesh=mesh,
        platform=platform,
        cpu_devices=cpu_devices,
    )
    from meshwright.parallel.hosts import is_leader

    if not is_leader():
        return
    if json:
        print_json({key: value for key, value in dataclasses.asdict(result).items() if value is not None})
    else:
        _print(result)


def _print_classes(result: "Evaluation") -> None:
    if result.mean_average_precision is not None:
        print_text(f"Mean average precision  {result.mean_average_precision:.2%}")
    classes = sorted((result.classes or {}).items(), key=lambda each: each[1]["f1"] or 0)
    width = min(40, max(5, *(len(name) for name, _ in classes[:_MOST_CLASSES])))
    last = "Most often taken for" if result.confusion else "Average precision"
    print_text((f"\n{'Class':<{width}}  Examples  Precision  Recall      F1  {last}", "bold"))
    for name, figures in classes[:_MOST_CLASSES]:
        precision, recall, f1 = ("none" if figures[key] is None else f"{figures[key]:.1%}" for key in _RATIOS)
        wrong = {guess: count for guess, count in (result.confusion or {}).get(name, {}).items() if guess != name}
        usual = max(wrong, key=wrong.__getitem__, default=None)
        row = f"{name[:width]:<{width}}  {figures['examples']:>8,}  {precision:>9}  {recall:>6}  {f1:>6}"
        if (average := figures.get("average_precision")) is not None:
            row += f"  {average:>17.1%}"
        print_text(row, (f"  {usual} ({wrong[usual]:,})" if usual else "", "dim"))
    if len(classes) > _MOST_CLASSES:
        print_text(f"Those are the weakest of {len(classes):,} classes. --json has them all.")
    if result.mistakes:
        print_text(("\nThe worst mistakes", "bold"))
    for mistake in (result.mistakes or [])[:_MOST_MISTAKES]:
        print_text(f"{mistake['file']}  ", (f"{mistake['label']}, taken for {mistake['guess']}", "dim"))


def _print_rewards(rewards: dict[str, float], replies: list[dict[str, Any]]) -> None:
    scored = sorted((each for each in replies if each["reward"] is not None), key=lambda each: each["reward"])
    for reply in scored[:_MOST_REPLIES]:
        print_text((f"{reply['place']}: a reward of {reply['reward']:g}", "cyan"))
        prompt = reply["prompt"] if isinstance(reply["prompt"], str) else reply["prompt"][-1]["content"]
        for topic, text in (("Prompt", prompt), ("Reply", reply["reply"]), ("Expected", reply["expected"])):
            if text is not None:
                print_text((f"  {topic:<10}", "dim"), textwrap.shorten(text, 200, placeholder=" …"))
    print_text(f"Those are the lowest of {len(replies):,} replies. --json has them all.\n")
    for name, mean in rewards.items():
        print_text((f"{name:<{max(map(len, rewards))}}  {mean:.4f}", "bold"))


def _print(result: "Evaluation") -> None:
    if result.rewards and result.replies:
        _print_rewards(result.rewards, result.replies)
    for name, each in (result.retrieval or {}).items():
        recalls = ", ".join(f"at {count} {each[f'recall_at_{count}']:.1%}" for count in (1, 5, 10))
        print_text(
            (f"{name.replace('_', ' ').capitalize():<16}", "bold"),
            f"recall {recalls}; median rank {each['median_rank']:g} of {result.examples:,}",
        )
    for stage, loss in (result.stage_losses or {}).items():
        print_text((f"Stage {stage}  loss {loss:.5f}", "bold"), f", over {counted(result.examples or 0, 'image')}")
    titles = {
        "frechet_distance": "Fréchet distance {:,.3f} (FID)",
        "kernel_distance": "Kernel distance {:,.4g} (KID)",
        "prompt_score": f"Prompt score {{:.2f}}, where the real images get {result.real_prompt_score or 0:.2f}",
    }
    for name, others in (result.comparable_with or {}).items():
        print_text((titles[name].format(getattr(result, name)), "bold"), f", over {result.drawn:,} sampled images")
        print_text((f"  Compare with: {others[0].lower()}{others[1:]}", "dim"))
    if result.top1 is not None:
        print_text((f"Top 1  {result.top1:.2%}", "bold"))
        print_text(f"Top 5  {result.top5:.2%}")
        print_text(f"Loss   {result.loss:.4f} nats, over {counted(result.examples or 0, 'example')}")
    if result.classes:
        _print_classes(result)
    if result.tokens:
        print_text((f"Perplexity     {result.perplexity:,.3f}", "bold"))
        if result.bits_per_byte is not None:
            print_text(f"Bits per byte  {result.bits_per_byte:.4f}")
        print_text(f"Loss           {result.loss:.4f} nats a token, over {counted(result.tokens, 'token')}")
    for task, scores in (result.tasks or {}).items():
        print_text((task, "bold"))
        for name, value in scores.items():
            metric, comma, rest = name.partition(",")
            if not metric.endswith("_stderr"):
                error = scores.get(f"{metric}_stderr{comma}{rest}")
                shown = "none" if value is None else f"{value:,.4f}"
                print_text(f"  {name:<24} {shown:>10}", "" if error is None else f" ± {error:.4f}")
