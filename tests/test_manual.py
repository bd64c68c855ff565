"""Runs the commands of the README and the docs, in their order, with tiny models in the place of the hub's."""

import gzip
import inspect
import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image

import meshwright
from examples import trips
from meshwright.cli import main
from tests.config.test_imagen_pytorch import CONFIG as IMAGEN_PYTORCH_CONFIG
from tests.support import references, tiny, vits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These wait for a client, or need a cluster, a download, a TPU's compiler or the original project's files. They are
# parsed here, and other tests run their like.
NOT_RUN = re.compile(
    r"^(serve|launch|doctor|demo) ?|--tasks|--compile|/usr/share|timm/|example_config|runs/base|gs://|--push"
)
NEEDED_RUNS = {"adapters", "evaluation", "generating", "models"}
# The fixture that stands for a page's images or clips.
WITH_MEDIA = dict.fromkeys(("README", "deploying", "images", "pretrained"), "colours")
WITH_MEDIA |= {"diffusion": "painted", "imagen": "painted", "video": "walls"}
TINY_VITS = {
    "google/vit-base-patch16-224": "vit",
    "facebook/dinov2-small": "dinov2",
    "google/siglip-base-patch16-224": "siglip",
    "microsoft/xclip-base-patch32": "xclip",
}


@pytest.fixture
def with_experts(tmp_path_factory):
    return references.small_model(tmp_path_factory.mktemp("experts"), "granite-moe", max_position_embeddings=65536)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """Each `meshwright` command's arguments."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    found = (re.search(r"(?:^|(?<!\.)[/|] ?)meshwright (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


WITH_COMMANDS = [page for page in PAGES if commands(page) and page.stem not in ("benchmarks", "errors")]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_every_command_is_one_that_the_program_takes(page):
    app = typer.main.get_command(main._app(main.COMMANDS))
    for name, *arguments in commands(page):
        assert app.commands[name].make_context(name, arguments).args == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_and_source_path_leads_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
    if page.stem in ("architecture", "extending", "CONTRIBUTING"):
        for path in re.findall(r"`(\w+/[\w/.]*)`", text):
            assert path.startswith(("model/", "stored/")) or any(
                (top / path).exists() for top in (ROOT, ROOT / "src/meshwright")
            ), path


def test_every_python_call_fits_its_function():
    calls = [
        call for page in PAGES for call in re.findall(r"meshwright\.(\w+)\((.*)\)", "".join(blocks(page, "python")))
    ]
    assert calls
    for name, arguments in calls:
        assert set(re.findall(r"(\w+)=", arguments)) <= set(inspect.signature(getattr(meshwright, name)).parameters)


@pytest.fixture
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("manual"), tiny.LLAMA | {"max_position_embeddings": 2048})


def write_inputs(page, model, fixture):
    """The files and runs that a page's reader is taken to have."""
    if page.stem in WITH_MEDIA:
        data = fixture(WITH_MEDIA[page.stem])
        for name in ("images", "actions", "more", "held_out"):
            Path(name).symlink_to(data / "train")
        Path("videos").symlink_to(fixture("walls") / "train")
        Path("captioned").symlink_to(fixture("painted") / "train")
        Path("prompts.txt").write_text("a red wall\n")
        shutil.copy(next(fixture("colours").rglob("*.png")), "new.jpg")
        if page.stem == "diffusion":
            shutil.copytree(fixture("base").run, "runs/imagen")
            Image.new("L", Image.open("new.jpg").size, "white").save("mask.png")
        if page.stem == "imagen":
            Path("imagen_config.json").write_text(
                json.dumps(IMAGEN_PYTORCH_CONFIG | {"image_label": None, "text_label": None})
            )
        if page.stem == "deploying":
            shutil.copytree(fixture("vit_folder")("vit"), "runs/mine")
        if page.stem != "README":
            return
    for name in ("my_text.txt", "held_out.txt", "corpus/a.txt", "notes/a.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(tiny.prose(3000))
    Path("prompts.txt").write_text("the keeper\n")
    Path("city.json").write_text('{"enum": [{"city": "Oslo"}]}')
    Path("tools.json").write_text('[{"name": "weather"}]')
    if page.stem == "diagnosing":
        Path(".venv").symlink_to(sys.prefix)
    Path("train.log").write_text(
        "RuntimeError: Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process with pid 1.\n"
    )
    tiny.write_jsonl(Path("pairs.jsonl"), [{"prompt": "the sea", "chosen": " was calm", "rejected": " rang"}] * 4)
    tiny.write_jsonl(Path("chats.jsonl"), [{"messages": tiny.chat("the bell", "it rang")}] * 4)
    if page.stem == "post-training":
        trips.write(Path(), count=40)
        Path("examples").symlink_to(ROOT / "examples")
    Path("chats.jsonl.gz").write_bytes(gzip.compress(Path("chats.jsonl").read_bytes()))
    Path("tune.toml").write_text(with_tiny_models("".join(blocks(page, "toml")), fixture))
    if page.stem in NEEDED_RUNS:
        tiny.finetune(model, "my_text.txt", "runs/mine", steps=1)
        tiny.finetune(model, "my_text.txt", "runs/lora", steps=1, lora=2)


def with_tiny_models(text, fixture):
    text = re.sub("|".join(TINY_VITS), lambda name: str(fixture("vit_folder")(TINY_VITS[name[0]])), text)
    text = re.sub("google/ddpm-cifar10-32", lambda _: str(fixture("pipeline_folder")("grey")), text)
    text = re.sub("(?<=text_from=)google/flan-t5-small", lambda _: str(fixture("t5")), text)
    text = re.sub(r"ibm-granite/\S+", lambda _: str(fixture("with_experts")), text)
    return re.sub(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?", lambda _: str(fixture("model")), text)


def shortened(words, model, fixture):
    """With settings that make it quick."""
    name, source = words[0], words[1] if len(words) > 1 else ""
    if name == "predict":  # The tiny model knows only its own subtitles' words.
        return [word.replace("chop the onion", "red") for word in words]
    if "data.chat_template=chatml" in words:  # The tiny tokenizer lacks that template's tokens.
        words = [word.replace("=chatml", f"={model}") for word in words]
    if name == "tokenize":
        return [*words, "--tokenizer", str(model)]
    if name not in ("train", "finetune") or source.endswith("/config.json"):
        return words
    settings = ["batch_size=2"] if "--epochs" in words else ["steps=2", "batch_size=2"]
    if "grpo" in words:
        settings += ["grpo.group_size=2"]
    elif source.endswith("grey"):  # So that its adapters can be exported.
        settings += ["model.conditioning=none"]
    elif source.startswith("decoder"):
        settings += [f"model.tokenizer={model}", "samples.max_tokens=2"]
    elif source.startswith("imagen"):
        settings += ["samples.steps=2", *([] if "conditioning" in str(words) else [f"model.encoder={fixture('t5')}"])]
    return [*words, *(settings if name == "train" else [f"--set={each}" for each in settings])]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_a_pages_commands_run(page, model, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_inputs(page, model, request.getfixturevalue)
    for words in commands(page):
        if NOT_RUN.search(" ".join(words)):
            continue
        words = [with_tiny_models(word, request.getfixturevalue) for word in words]
        words = shortened(words, model, request.getfixturevalue)
        if words[0] == "export":  # A page shows other ways to write the same folder.
            words.append("--overwrite")
        log = Path("train.log").read_bytes() if words[0] == "explain" else b""
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log)))
        one_device = [] if words[0] == "explain" or "--cpu-devices" in words else ["--cpu-devices", "1"]
        assert main.run([*words, *one_device]) == 0, f"{shlex.join(words)}\n{capsys.readouterr().err}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["training", "post-training", "generating", "pretrained", "diffusion"])
def test_a_pages_python_runs(name, model, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / f"docs/{name}.md"
    if name in WITH_MEDIA:
        write_inputs(page, model, request.getfixturevalue)
    Path("my_text.txt").write_text(tiny.prose(3000))
    exec(with_tiny_models("".join(blocks(page, "python")), request.getfixturevalue), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "dinov2-gated"])
def test_the_onnx_example_gives_our_label(name, vit_folder, mixed_media, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(mixed_media["image"][0], "new.jpg")
    meshwright.export(vit_folder(name), "out/onnx", format="onnx")
    (expected,) = meshwright.predict(vit_folder(name), "new.jpg", cpu_devices=1)
    names = {}
    exec(blocks(ROOT / "docs/deploying.md", "python")[1], names)
    assert capsys.readouterr().out.strip() == expected.label
    assert vits.softmax(names["logits"]).max() == pytest.approx(expected.probability, abs=1e-4)
