"""Schemas, tools, reasoning, adapters and speculation, from `generate`."""

import io
import json
import re

import pytest

from meshwright.engine.deployment import Deployment
from tests.support import tiny
from tests.support.agents import WEATHER, forecast, save_forecaster
from tests.support.engines import puppet


@pytest.fixture
def forecaster(tmp_path, monkeypatch):
    """The words of a chat with the scripted model, which has the tool."""
    puppets = []

    def new_engine(*given, real=Deployment.new_engine):
        engine = real(*given)
        puppets.append(puppet(engine, forecast))
        puppets[-1].__enter__()
        return engine

    monkeypatch.setattr(Deployment, "new_engine", new_engine)
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]), encoding="utf-8-sig")
    return f"generate {save_forecaster(tmp_path / 'model')} --chat --tools {tmp_path / 'tools.json'}"


def test_a_call_is_printed_as_json_and_reasoning_apart_from_it(command, forecaster):
    status, out, err = command(f"{forecaster} Oslo")
    assert (status, json.loads(out)) == (0, {"name": "weather", "arguments": {"city": "Oslo"}})
    assert "I must ask." in err
    message = json.loads(command(f"{forecaster} Oslo --json")[1])["message"]
    assert (message["reasoning_content"], len(message["tool_calls"])) == ("I must ask.", 1)


def test_in_a_conversation_the_user_types_each_tools_result(command, forecaster, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Oslo, Rome?\n3\n30\n"))
    _, out, err = command(forecaster)
    assert "Degrees: 3, 30." in out
    assert err.count("Type the result of weather") == 2


def test_a_reply_can_be_shaped_and_begun(command, llama, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [[1]]}')
    assert re.fullmatch(
        r"\[\s*1\s*\]\n", command(f"generate {llama} a --chat --json-schema {tmp_path / 'schema.json'}")[1]
    )
    assert command(f"generate {llama} a --chat --choice yes --choice no --prefill ye --speculate ngram")[1] == "yes\n"


def test_an_adapter_gives_its_runs_text(command, llama, story, tmp_path):
    tiny.finetune(llama, story, tmp_path / "run", lora=2, lr=3e-2)
    models = [f"{llama} --adapter {tmp_path / 'run'}", tmp_path / "run", llama]
    adapted, merged, plain = (command(f"generate {each} the --temperature 0 --max-tokens 9")[1] for each in models)
    assert adapted == merged != plain


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("generate MODEL a --json-schema absent.json", "neither JSON nor a file"),
        ("generate MODEL a --json-schema {", "is not JSON"),
        ("generate MODEL a --prefill b", "is for --chat"),
        ("generate MODEL a --chat --tool-choice required", "there are no tools"),
        ("serve MODEL --adapter runs/a", "Give it a name"),
        ("serve MODEL --adapter a=b --adapter a=c", "Two adapters"),
    ],
)
def test_mistakes_are_named(command, llama, line, words):
    status, _, err = command(line.replace("MODEL", str(llama)))
    assert (status, words in err) == (2, True), err
