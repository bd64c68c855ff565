import shlex

import pytest

from meshwright.cli.main import run


@pytest.fixture
def command(capsys, llama, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = run([{"MODEL": str(llama), "STORY": str(story)}.get(word, word) for word in shlex.split(line)])
        return status, *capsys.readouterr()

    return call
