"""The commands, as a script sees them: output, exit status, and files."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support import tiny


def test_finetune_generate_export(command, tmp_path):
    status, out, err = command("--json --cpu-devices 2 finetune MODEL STORY --out runs/mine --epochs 4 --lr 0.01")
    result = json.loads(out)
    assert status == 0, err
    assert result["validation_loss"] < result["validation_loss_before"] - 1
    assert result["samples"][0]["before"] != result["samples"][0]["after"]
    assert all(part in err for part in ("data=2,fsdp=1,model=1", "tok/s", "% of peak", "left"))
    assert all(speed > 0 for speed in tiny.metrics(tmp_path / "runs/mine", "tokens_per_second"))

    generated = json.loads(
        command("generate runs/mine 'the keeper' --max-tokens 5 --temperature 0 --logprobs --json")[1]
    )
    assert len(generated["tokens"]) == len(generated["logprobs"]) == 5
    assert "model.safetensors" in json.loads(command("export runs/mine out/hf --json")[1])["files"]
    assert (
        command("generate out/hf 'the keeper' --max-tokens 5 --temperature 0")[1] == f"the keeper{generated['text']}\n"
    )


def test_a_preset_trains_from_scratch_with_its_schedule_scaled(command, story, llama, tmp_path):
    settings = f"data.path={story} model.tokenizer={llama} steps=20 data.seq_len=16 samples.max_tokens=0"
    status, out, err = command(f"train decoder-tiny {settings} --out run --cpu-devices 1")
    assert status == 0, err
    assert "Held-out loss" in out
    rates, losses = tiny.metrics(tmp_path / "run", "learning_rate"), tiny.metrics(tmp_path / "run")
    assert (max(rates), rates[-1]) == pytest.approx((2e-3, 2e-4))
    assert losses[-1] < losses[0] - 1


def test_the_demo_runs_on_its_own_text(command):
    status, out, err = command("demo --model MODEL --cpu-devices 1")
    assert status == 0, err
    assert all(part in out for part in ("Before training\nNight 52.", "After training\nNight 52.", "Held-out loss"))


def test_show_batch_marks_the_trained_tokens_and_makes_no_run(command, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": tiny.chat("[red]hi", "ho\x1b[2J")}])
    assert (
        "[red]hi<done>\n<turn>assistant\n⟦ho\\x1b[2J<done>⟧"
        in command("finetune MODEL a.jsonl --show-batch --out run")[1]
    )
    (spans,) = json.loads(command("finetune MODEL a.jsonl --show-batch --json")[1])["rows"][0]["examples"]
    assert [span["text"] for span in spans if span["trained"]] == ["ho\x1b[2J<done>"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune MODEL absent.txt --out run", "no file or folder absent.txt"),
        ("finetune STORY MODEL --out run", "is a file"),
        ("finetune ./absent STORY --out run", "no model folder"),
        ("finetune MODEL STORY", "--out"),
        ("finetune MODEL STORY --out STORY", "as a run folder"),
        ("finetune MODEL STORY --out run --mesh data=3", "needs 3 devices"),
        ("finetune MODEL STORY --out run --seq-len 4096", "128 positions"),
        ("finetune MODEL STORY --out run --set optimizer.betta1=0.8", "optimizer.beta1"),
        ("finetune MODEL STORY --out run --set compute.attention=splash", "needs a TPU"),
        ("finetune MODEL STORY --out run --lora 2 --set lora.targets=qery", "'query'"),
        ("finetune MODEL STORY --out run --platform tpu", "finds no TPU"),
        ("train gptj6b --out run", "gptj-6b"),
        ("train decoder-tiny --out run", "lacks data.path"),
        ("generate MODEL a --top-p 0", "top-p"),
        ("generate MODEL", "one source of prompts"),
        ("generate MODEL a --quantize int3", "--quantize int8"),
        ("generate MODEL --prompts absent.txt", "no file absent.txt"),
        ("finetune MODEL STORY --out run --quantize int8", "add --lora"),
        ("eval MODEL", "nothing to evaluate"),
        ("eval MODEL STORY --window 129", "2 to 128"),
        ("eval MODEL STORY --limit 5", "are for tasks"),
        ("serve MODEL --api-key ''", "API key is empty"),
        ("serve MODEL --cache-tokens 99999999999", "--cache-tokens"),
        ("export MODEL run --format peft", "no LoRA adapters"),
    ],
)
def test_bad_input_gets_one_message_before_compiling(command, tmp_path, line, message):
    status, out, err = command(f"{line} --json")
    assert (status, message in err) == (2, True), err
    assert [each.partition(":")[0] for each in err.splitlines()] == ["Error", "Fix"]
    assert json.loads(out)["error"]["problem"] in err
    assert list(tmp_path.iterdir()) == []


def test_a_traceback_appears_only_with_debug(command, monkeypatch):
    monkeypatch.setattr("meshwright.api.load_language_model", lambda *arguments, **options: 1 / 0)
    (status, _, quiet), (_, _, loud) = command("generate MODEL a"), command("generate MODEL a --debug")
    assert (status, "Traceback" in quiet, "Traceback" in loud) == (1, False, True)
    assert command("generate --no-such-flag")[0] == 2


def test_help_imports_no_jax():
    script = (
        "import sys; from meshwright.cli.main import run; run(['finetune', '--help']); sys.exit('jax' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, "Fine-tune" in result.stdout) == (0, True)


def test_training_imports_no_other_framework(llama, story, tmp_path):
    script = "import sys; from tests.support import tiny; tiny.finetune(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, llama, story, tmp_path]
    modules = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout.split()
    assert {"jax", "torch", "transformers", "tensorflow"} & set(modules) == {"jax"}


def test_the_report_stands_alone_and_keeps_text_as_text(llama, story, tmp_path):
    prompt = '<script src="x">&'
    tiny.finetune(llama, story, tmp_path / "<b>run", {"samples.prompts": prompt, "samples.max_tokens": 3})
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "<b>run/report.html").read_text())
    assert {prompt, "<b>run"} <= set(texts)
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert [len(attributes["points"].split()) for tag, attributes in tags if tag == "polyline"] == [4] * 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune MODEL STORY --out --debug-nans", "--out needs a folder"),
        ("finetune MODEL STORY optimizer.lr=1e-4 --out a", "--set optimizer.lr=1e-4"),
        ("finetune coatnet-tiny STORY --out a", "meshwright train coatnet-tiny data.path"),
        ("train decoder-tiny data.path=x --set steps=0 --out a", "steps should be greater than 0"),
        ("plan MODEL --on v3-8 --set method=nothing", "There is no method 'nothing'"),
    ],
)
def test_a_slip_in_the_command_line_is_named(command, line, message):
    status, _, errors = command(line)
    assert status == 2 and message in errors
