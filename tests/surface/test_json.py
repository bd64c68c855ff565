"""The keys that `--json` and the server's replies have had in a release are all still there."""

import json
import shutil
from pathlib import Path

import pytest

from meshwright.serve.bodies import ChatBody, CompletionBody, TextEmbeddingsBody
from meshwright.serve.images.bodies import EditBody, GenerationBody
from meshwright.serve.media.uploads import ClassifyBody, EmbeddingsBody
from meshwright.serve.responses import ResponsesBody
from tests.serve.conftest import serving
from tests.serve.test_media import data_url
from tests.serve.test_media import serving as serving_media
from tests.support import tiny
from tests.support.requests import answer, send

STORED = Path(__file__).parents[1] / "training/stored/messy-v1"
RESUME = "train run/config.json --out run --cpu-devices 1"
COMMANDS = {
    "language": [
        "finetune MODEL STORY --show-batch",
        RESUME,
        "generate run a --max-tokens 2 --top-logprobs 2 --seed 0",
        "generate run a --max-tokens 2 -n 2",
        "eval run STORY",
        "export run out",
        "tokenize STORY a --tokenizer MODEL --seq-len 31",
        "generate nowhere/ a",
    ],
    "post-training": [
        "finetune MODEL pairs.jsonl --show-batch",
        "finetune MODEL pairs.jsonl --out dpo --steps 1 --cpu-devices 1 --set samples.max_tokens=1",
        "finetune MODEL pairs.jsonl --out run --steps 1 --cpu-devices 1 --method grpo --reward f1 --batch-size 8 "
        "--set reward.max_tokens=1",
        "eval run pairs.jsonl --reward f1 --max-tokens 1 --cpu-devices 1",
        "compare dpo run",
    ],
    "classify": [
        "train run/config.json --out run --show-batch",
        RESUME,
        "eval run labels.csv --cpu-devices 1",
        "predict run table/0.png --cpu-devices 1",
    ],
    "contrastive": [
        RESUME,
        "eval run data --cpu-devices 1",
        "predict run data --text red --out a.npz --cpu-devices 1",
    ],
    "diffusion": [RESUME, "generate run wall --steps 1 --out drawn --cpu-devices 1", "eval run data --cpu-devices 1"],
    "machine": ["plan decoder-tiny --on v3-8", "explain error.log", "doctor --python /bin/false"],
}


def key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(inner, f"{prefix}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{prefix}[]")


@pytest.mark.parametrize("topic", COMMANDS)
def test_commands(command, check_kept, topic):
    if topic == "machine":
        Path("error.log").write_text(
            "RuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."
        )
    elif topic == "post-training":
        tiny.write_jsonl(Path("pairs.jsonl"), [{"prompt": f"a {n}", "chosen": "b", "rejected": "c"} for n in range(20)])
    else:
        shutil.copytree(STORED / topic, Path(), dirs_exist_ok=True)
    if topic == "classify":
        Path("labels.csv").write_text("file,label\ntable/0.png,extra\n")
    if topic == "language":
        shutil.copytree("run/model", "tokenizer")
    lines = []
    for line in COMMANDS[topic]:
        lines += [f"{line}: {path}" for path in key_paths(json.loads(command(f"{line} --json")[1]))]
    if topic != "machine":
        lines += [f"metrics.jsonl: {path}" for path in key_paths(last_metrics())]
    check_kept(f"json-{topic}", [each for each in lines if ": .settings." not in each])  # Those are keys of configs.


def last_metrics():
    return json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])


def test_routes(llama, check_kept):
    short = {"max_tokens": 2, "ignore_eos": True}
    requests = {
        "/v1/completions": short | {"prompt": "a", "logprobs": 0},
        "/v1/chat/completions": short | {"messages": tiny.chat("a"), "logprobs": True, "top_logprobs": 1},
        "/v1/responses": short | {"input": "a"},
        "/v1/embeddings": {"input": "a"},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/v1/models": None,
        "/v1/models/tiny": None,
        "/v1/models/absent": None,
        "/health": None,
        "/complete": {"context": "a"},
        "/model/predict": {"context": "a", "length": 1},
    }
    bodies = CompletionBody, ChatBody, ResponsesBody, TextEmbeddingsBody
    lines = [f"{body.__name__} takes {name}" for body in bodies for name in body.model_fields]
    with serving(llama) as server:
        for path, body in requests.items():
            status, text = answer(send(server.url, body, path))
            keys = (key for key in key_paths(json.loads(text)) if ".logprobs.top_logprobs[]." not in key)  # Tokens.
            lines += [f"{path} gives {status}: {key}" for key in keys]
        for path in ("/", "/metrics"):
            status, text = answer(send(server.url, None, path))
            lines.append(f"{path} gives {status}")
        kinds = (line for line in text.splitlines() if line.startswith("# TYPE meshwright_"))
        lines += [f"/metrics: {line}" for line in kinds if "_created " not in line]
    check_kept("routes", lines)


def test_media_routes(vit_folder, mixed_media, check_kept):
    given = {"input": data_url(mixed_media["image"][0])}
    requests = {"/v1/classify": given | {"labels": "red,blue"}, "/v1/embeddings": given, "/v1/models": None}
    lines = [f"{body.__name__} takes {name}" for body in (ClassifyBody, EmbeddingsBody) for name in body.model_fields]
    with serving_media(vit_folder("siglip")) as server:
        for path, body in requests.items():
            status, text = answer(send(server.url, body, path))
            lines += [f"{path} gives {status}: {key}" for key in key_paths(json.loads(text))]
    check_kept("media-routes", lines)


def test_image_routes(base, mixed_media, check_kept):
    edit = {"prompt": "a", "image": data_url(mixed_media["image"][0]), "response_format": "url"}
    requests = {"/v1/images/generations": {"prompt": "a"}, "/v1/images/edits": edit, "/v1/models": None}
    lines = [f"{body.__name__} takes {name}" for body in (GenerationBody, EditBody) for name in body.model_fields]
    with serving_media(base.run, max_batch=1) as server:
        for path, body in requests.items():
            status, text = answer(send(server.url, body, path))
            lines += [f"{path} gives {status}: {key}" for key in key_paths(json.loads(text))]
    check_kept("image-routes", lines)
