"""Model cards, and pushing to a stand-in for the hub."""

import base64
import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest

import meshwright
from tests.support import tiny
from tests.support.post_training import PAIRS


class Hub(http.server.BaseHTTPRequestHandler):
    """Weights come through Git LFS, and other files in the commit."""

    def log_message(self, *_):
        pass

    def answer(self, value, status=200):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        if not self.path.endswith("/whoami-v2"):
            return self.answer({}, 404)
        is_known = self.headers["Authorization"] == "Bearer hf_good"
        return self.answer({"name": "me", "auth": {"accessToken": {"role": "write"}}}, 200 if is_known else 401)

    def do_PUT(self):
        content = self.body()
        self.server.blobs[hashlib.sha256(content).hexdigest()] = content
        self.answer({})

    def do_POST(self):
        server = self.server
        content = self.body()
        if "/commit/" in self.path:
            for line in map(json.loads, content.splitlines()):
                value = line["value"]
                if line["key"] != "header":
                    is_large = line["key"] == "lfsFile"
                    server.files[value["path"]] = (
                        server.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                    )
            return self.answer({"commitUrl": f"{server.url}/me/tuned/commit/{'a' * 40}", "commitOid": "a" * 40})
        asked = json.loads(content)
        if self.path.endswith("/repos/create"):
            server.created.append(asked)
            return self.answer({"url": f"{server.url}/me/tuned"}, server.create_status)
        if "/preupload/" in self.path:
            modes = {
                each["path"]: "lfs" if each["path"].endswith(".safetensors") else "regular" for each in asked["files"]
            }
            return self.answer(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            actions = {"upload": {"href": f"{server.url}/blob"}}
            return self.answer(
                {"transfer": "basic", "objects": [each | {"actions": actions} for each in asked["objects"]]}
            )
        return self.answer({})


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        vars(server).update(blobs={}, files={}, created=[], create_status=200)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_sends_the_export_and_the_users_card_and_no_other_file(hub, command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/secret.txt").write_text("mine")
    (tmp_path / "out/README.md").write_text("My own card")
    status, _, log = command("export MODEL out --overwrite --push tuned")
    assert status == 0 and f"{hub.url}/me/tuned" in log
    written = {each.name: each.read_bytes() for each in (tmp_path / "out").glob("[!.]*") if each.name != "secret.txt"}
    assert hub.files == written and hub.files["README.md"] == b"My own card" and "model.safetensors" in hub.files
    assert command("export MODEL open --push me/tuned --public")[0] == 0
    assert [each.get("visibility") == "private" or each.get("private", False) for each in hub.created] == [True, False]
    assert "model='me/tuned'" in hub.files["README.md"].decode()


def test_a_bad_token_or_name_is_refused_before_the_export_and_a_failed_push_keeps_it(
    hub, command, tmp_path, monkeypatch
):
    hub.create_status = 403
    status, _, log = command("export MODEL kept --push others/tuned")
    assert status == 2 and "The export is whole" in log and (tmp_path / "kept/model.safetensors").exists()
    monkeypatch.setenv("HF_TOKEN", "hf_bad")
    for name, message in (("me/tuned", "refused this machine's token"), ("a/b/c", "cannot name a model")):
        status, _, log = command(f"export MODEL out --push {name}")
        assert status == 2 and message in log and not (tmp_path / "out").exists()


def test_a_card_tells_each_stage_and_no_local_path(llama, story, tmp_path):
    first = tiny.finetune(llama, story, tmp_path / "first", {"data.validation_fraction": 0.2})
    pairs = tiny.write_jsonl(tmp_path / "a|<b>.jsonl", PAIRS)
    second = tiny.finetune(first.best, pairs, tmp_path / "second", lora=2)
    folder = meshwright.export(second.run, tmp_path / "out")
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert (card.data.library_name, card.data.tags) == ("transformers", ["meshwright", "dpo"])
    assert f"| Held-out loss | {first.validation_loss:.4g}, from {first.validation_loss_before:.4g} before" in card.text
    assert "preference tuning; the sigmoid loss; LoRA of rank 2" in card.text and r"| a\|\<b\>.jsonl |" in card.text
    assert str(tmp_path.parent) not in card.content

    (folder / "README.md").write_text("Edited")
    for _ in range(2):
        assert (meshwright.export(second.run, folder, overwrite=True) / "README.md").read_text() == "Edited"
