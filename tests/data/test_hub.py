"""Data sets and gated models by name, through the real client, against a stand-in hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pytest

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: logs
  data_files:
  - {split: train, path: logs/a-*}
  - {split: test, path: logs/b-*}
- config_name: songs
  data_files: songs/*
---
"""
DATASETS = {
    "coast/plain": {
        "README.md": "Plain.",
        "data/train-0.jsonl": '{"text": "wanted"}',
        "data/test-0.jsonl": '{"text": "no"}',
    },
    "coast/carded": {
        "README.md": CARD,
        "logs/a-0.csv": "text\nwanted",
        "logs/b-0.csv": "text\nno",
        "songs/a.txt": "no",
    },
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        name = next((each for each in DATASETS if f"/datasets/{each}" in path), None)
        if "coast/gated" in path and "/resolve/" in path:
            return self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        if name is None and "coast/gated" not in path:
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        files = DATASETS.get(name, {"config.json": "{}"})
        digests = {file: hashlib.sha1(text.encode()).hexdigest() for file, text in files.items()}
        if "/resolve/" in path:
            file = path.partition(f"{COMMIT}/")[2]
            return self.reply(200, files[file], {"ETag": digests[file], "X-Repo-Commit": COMMIT})
        tree = [{"type": "file", "path": file, "size": len(text), "oid": digests[file]} for file, text in files.items()]
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        return self.reply(200, json.dumps(tree if "/tree/" in path else info), {})

    do_HEAD = do_GET

    def reply(self, status, text, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(text))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def show_batch(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }

        def run(model, data):
            command = [sys.executable, "-m", "meshwright", "finetune", model, data, "--show-batch"]
            return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)

        yield run
        server.shutdown()


@pytest.mark.parametrize("name", ["coast/plain", "coast/carded:logs", "coast/carded:logs:train"])
def test_a_data_set_gives_its_training_split(show_batch, llama, name):
    result = show_batch(llama, name)
    assert "⟦wanted</s>⟧" in result.stdout, result.stderr
    assert "⟦no" not in result.stdout


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("coast/gated", None, "is gated"),
        ("coast/absent", None, "neither a path on this machine nor a model"),
        (None, "coast/carded", "logs, songs"),
    ],
)
def test_what_the_hub_refuses_is_explained(show_batch, llama, story, model, data, message):
    result = show_batch(model or llama, data or story)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
