"""The README.md of an export, as the Hugging Face hub reads it: what the model is, and how it was trained.

It may be published, so of a local file it gives the name alone, and of the data no text.
"""

import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from meshwright.config.run import RunConfig
from meshwright.errors import InputError
from meshwright.io.buckets import is_url
from meshwright.io.hub import hub_id
from meshwright.io.terminal import listed
from meshwright.store.export_folder import ExportRequest
from meshwright.store.location import Location

_LIBRARIES = {"hf": "transformers", "peft": "peft", "timm": "timm", "diffusers": "diffusers", "gguf": "gguf"}
_METHODS = {"dpo": "preference tuning", "grpo": "GRPO", "distill": "distillation"}
_MOST_RUNS = 20
_USES = {
    "hf": """```python
from transformers import pipeline

print(pipeline("text-generation", model={name!r})("Once upon"))
```""",
    "peft": """```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained({name!r})
```""",
    "gguf": """In the folder of these files:

```sh
llama-cli -m model.gguf
ollama create my-model -f Modelfile
```""",
}


def model_card(location: Location, what: str, request: ExportRequest) -> str:
    runs, base = _lineage(location)
    is_language = what == "a language model"
    name = request.repository or request.folder.name
    header = {
        "base_model": _on_the_hub(base),
        "library_name": _LIBRARIES.get(request.format) if is_language or request.format != "hf" else None,
        "pipeline_tag": "text-generation" if is_language else None,
        "datasets": sorted({each for run in runs for each in map(_on_the_hub, run.record[0].data.path) if each}),
        "tags": ["meshwright", *sorted({run.record[0].method for run in runs if run.record[0].method})],
    }
    origin = f"It is based on {_shown(base)}." if base else "It was trained from scratch."
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---",
        f"# {_escaped(name.rpartition('/')[2])}",
        f"This is {what}, exported by Meshwright in the format {request.format}, in {request.dtype}. {origin}",
    ]
    if is_language and request.format in _USES:
        parts += ["## Use", _USES[request.format].format(name=name.replace("`", ""))]
    for number, run in enumerate(runs, 1):
        parts += [f"## Training{f', stage {number}' if len(runs) > 1 else ''}", _table(run)]
    if base:
        parts += ["## Licence", "The licences of the base model and of the data apply to this model too."]
    return "\n\n".join(parts) + "\n"


def _lineage(location: Location) -> tuple[list[Location], str | None]:
    """The runs that made a model, the first one first, and the model that the first began with."""
    runs: list[Location] = []
    while location.recipe and len(runs) < _MOST_RUNS:
        runs.insert(0, location)
        path = location.record[0].model.path
        if path is None or not (is_url(path) or PurePosixPath(path).is_absolute()):
            return runs, path
        try:
            location = Location(path)
        except InputError:  # It has been deleted since.
            return runs, path
    return runs, location.reference if not location.is_folder else str(location.path.absolute())


def _on_the_hub(reference: str | None) -> str | None:
    found = hub_id(reference) if reference else None
    return found.repository if found and "/" in found.repository else None


def _escaped(text: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", " ".join(str(text).split()))


def _shown(reference: str) -> str:
    return _escaped(_on_the_hub(reference) or PurePosixPath(reference).name)


def _table(location: Location) -> str:
    config = location.record[0]
    step = location.step or location.run.checkpoints.latest()
    rows = {
        "Method": _method(config),
        "Data": ", ".join(map(_shown, config.data.path)),
        "Steps": f"{step or 0:,}, with a batch of {config.batch_size or 0:,}",
        "Optimiser": f"{config.optimizer.name} at {config.optimizer.lr or 0:g}",
    }
    location.run.fetch_logs()
    before = location.run.read_summary().get("before", {})
    record = next((each for each in location.run.read_metrics() if each["step"] == step), {})
    for key, value in record.items():
        if key.startswith("validation_"):
            earlier = "" if before.get(key) is None else f", from {before[key]:.4g} before training"
            rows[f"Held-out {_escaped(key.removeprefix('validation_'))}"] = f"{value:.4g}{earlier}"
    return "\n".join(["| | |", "|---|---|", *(f"| {topic} | {text} |" for topic, text in rows.items())])


def _method(config: RunConfig) -> str:
    settings = config.model_dump()
    usual = "supervised fine-tuning" if config.model.path else "training from scratch"
    details = [_METHODS.get(str(config.method), usual)]
    if loss := settings.get("preference", {}).get("loss"):
        details.append(f"the {loss} loss")
    if config.method == "grpo":
        names = [each.rpartition(".py:")[2].removeprefix("python:") for each in settings["reward"]["functions"]]
        details.append(f"rewarded by {_escaped(', '.join(names))}")
    if teacher := settings.get("distill", {}).get("teacher"):
        details.append(f"taught by {_shown(teacher)}")
    if added := settings["model"].get("add_tokens"):
        details.append(f"with the added tokens {_escaped(listed(added))}")
    if rank := settings.get("lora", {}).get("rank"):
        details.append(f"LoRA of rank {rank}")
    return "; ".join(details)
