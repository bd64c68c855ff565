"""`generate`, `eval` and `serve` on the command line."""

import io
import json
import socket

import pytest

import meshwright
from meshwright.data.text.prompt_files import read_prompts
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffa lamp \r\n\r\nthe, bell\r\n"),
        ("a.CSV", 'My prompts\n\nId;PROMPT\n1;a lamp\n;\n2;"the, bell"\n'),
        ("a.jsonl", '{"Prompt": "a lamp", "completion": "x"}\n\n{"text": "the, bell"}\n'),
        ("a.json", '["a lamp", "", "the, bell"]'),
    ],
)
def test_files_of_prompts_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [prompt for _, prompt in read_prompts(tmp_path / name)] == ["a lamp", "the, bell"]


def test_a_file_of_prompts_gives_what_each_gives_alone(command, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a lamp"}, {"messages": tiny.chat("what", "an answer")}])
    flags = "--seed 1 --max-tokens 5 --top-logprobs 2 --json"
    results = json.loads(command(f"generate MODEL --prompts a.jsonl -n 2 {flags}")[1])
    alone = [json.loads(command(f"generate MODEL {each} {flags}")[1]) for each in ("'a lamp'", "what --chat")]
    assert [each["prompt"] for each in results] == ["a lamp"] * 2 + [tiny.chat("what")] * 2
    assert [each["tokens"] for each in results[::2]] == [each["tokens"] for each in alone]
    assert results[0]["tokens"] != results[1]["tokens"]
    assert [len(top) for top in alone[0]["top_logprobs"]] == [2] * len(alone[0]["logprobs"])

    (tmp_path / "b.txt").write_text("fine\n" + "🌊" * 40)
    assert "b.txt, line 2: The prompt has 161 tokens" in command("generate MODEL --prompts b.txt")[2]


def test_a_conversation_remembers_until_cleared_or_full(command, llama, monkeypatch):
    lines = ["a lamp", "the bell", "/clear", "a lamp", "🌊" * 40, "🌊" * 20, "/exit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    _, out, err = command("generate MODEL --chat --seed 0 --max-tokens 4 --logprobs --json")
    first, second, again, _ = json.loads(out)
    expected = meshwright.load(llama).generate(tiny.chat("a lamp", first["text"], "the bell"), seed=0, max_tokens=4)
    assert second["logprobs"] == pytest.approx(expected.logprobs, abs=1e-5)
    assert again["tokens"] == first["tokens"]
    assert "Give 1 to 128" in err and "forgotten" in err


def test_eval_prints_the_same_figures_as_text_and_json(command):
    result = json.loads(command("eval MODEL STORY --json")[1])
    assert (result["window"], result["stride"], "tasks" in result) == (128, 64, False)
    assert f"{result['perplexity']:,.3f}" in command("eval MODEL STORY")[1]


def test_a_port_in_use_or_a_missing_extra_is_reported_at_once(command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = command(f"serve MODEL --port {taken.getsockname()[1]}")
    assert (status, "in use" in err, "Compiling" in err) == (2, True, False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert '".[serve]"' in command("serve MODEL")[2]
    assert '".[eval]"' in command("eval MODEL --tasks piqa")[2]
