"""The server of a model of images or clips."""

import base64
import concurrent.futures
import contextlib
import io
import shutil
import socket
import threading
import time

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

import meshwright
from meshwright import InputError, api
from tests.serve.conftest import running
from tests.support import clips, vits
from tests.test_manual import ROOT, blocks


def serving(model, **options):
    settings = {"name": "tiny", "host": "127.0.0.1", "port": 0, "api_key": None, "max_batch": 4, "max_queue": 12}
    settings |= {"cache_tokens": None, "drain_s": 10, **options}
    return running(
        api.open_server(str(model), settings, {}, {"dtype": None, "mesh": None, "platform": None, "cpu_devices": 1})
    )


@pytest.fixture(scope="module")
def siglip(vit_folder):
    with serving(vit_folder("siglip")) as server:
        yield server


@pytest.fixture(scope="module")
def classifier(trained):
    with serving(trained.run, api_key="sesame") as server:
        yield server


def data_url(file):
    return f"data:application/octet-stream;base64,{base64.b64encode(file.read_bytes()).decode()}"


def post(server, route, **options):
    headers = {"Authorization": "Bearer sesame"} | options.pop("headers", {})
    return httpx.post(f"{server.url}/v1/{route}", headers=headers, timeout=60, **options)


def test_the_manuals_client_runs(siglip, mixed_media, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(mixed_media["image"][0], "new.jpg")
    names = {}
    exec(blocks(ROOT / "docs/deploying.md", "python")[0].replace("http://127.0.0.1:8000", siglip.url), names)
    assert [len(each.embedding) for each in names["reply"].data] == [32, 32]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 32}])
def test_openais_client_gets_transformers_embeddings(siglip, vit_folder, mixed_media, options):
    files = mixed_media["image"]
    expected = vits.Theirs(vit_folder("siglip")).outputs(files)
    reply = siglip.client.embeddings.create(model="any", input=[*vits.SENTENCES, *map(data_url, files)], **options)
    assert ([each.index for each in reply.data], reply.model, reply.usage.total_tokens) == (list(range(6)), "tiny", 48)
    np.testing.assert_allclose(
        [each.embedding for each in reply.data], [*expected["text"], *expected["vectors"]], atol=1e-5
    )


@pytest.mark.parametrize("kind", ["xclip", "vatt"])
def test_clips_are_embedded_and_labelled_as_in_python(kind, vit_folder, walls, request, tmp_path):
    reference = vit_folder(kind) if kind == "xclip" else request.getfixturevalue("pretrained").run
    model = meshwright.load(reference, cpu_devices=1)
    file = walls / "test/red/red.mp4"
    expected = model.embed(file, sentences="a red wall")
    long = clips.write(tmp_path / "long.mp4", np.zeros((602, 16, 16, 3), np.uint8), frame_rate=1)
    with serving(reference) as server:
        reply = server.client.embeddings.create(model="any", input=[data_url(file), "a red wall"])
        (found,) = post(server, "classify?labels=red,blue", content=file.read_bytes()).json()["predictions"]
        assert post(server, "embeddings", content=long.read_bytes()).status_code == 413
        for content in (file.read_bytes()[:900], b"#EXTM3U\n#EXTINF:1,\nother.mp4\n"):
            assert "takes clips" in post(server, "embeddings", content=content).json()["error"]["message"]
    np.testing.assert_allclose(
        [each.embedding for each in reply.data], [*expected.video_for_text, *expected.text], atol=1e-5
    )
    assert found["top"] == pytest.approx(model.predict(file, labels="red,blue")[0].top, abs=1e-5)


def test_a_file_may_come_alone_in_a_form_or_in_json(classifier, trained, colours):
    files = [colours / "val/red/red00.png", colours / "val/blue/blue00.png"]
    expected = meshwright.predict(trained.run, files, top=2, cpu_devices=1)
    encoded = base64.b64encode(files[1].read_bytes()).decode()
    for options, names in [
        ({"content": files[0].read_bytes(), "params": {"top": 2}}, ["input 0"]),
        (
            {"files": [("file", (each.name, each.read_bytes())) for each in files], "data": {"top": 2}},
            [each.name for each in files],
        ),
        ({"json": {"input": [data_url(files[0]), {"image": encoded}], "top": 2}}, ["input 0", "input 1"]),
    ]:
        found = post(classifier, "classify", **options).json()["predictions"]
        assert [each["file"] for each in found] == names
        assert [each["top"] for each in found] == [pytest.approx(each.top, abs=1e-5) for each in expected[: len(names)]]


def bomb():
    file = io.BytesIO()
    Image.new("1", (12_000, 12_000)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("route", "options", "status", "message"),
    [
        ("classify", {"content": b"not an image"}, 400, "not an image of a known format"),
        ("classify", {"content": b"\xff\xd8\xff\xe0 cut off"}, 400, "cannot be read"),
        ("classify", {"content": bomb}, 400, "larger than the limit"),
        ("classify", {"content": b""}, 400, "no input"),
        ("classify", {"content": lambda: iter([bytes(2**20)] * 33)}, 413, "over the limit"),
        (
            "classify",
            {"content": b"--x\r\njunk", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
            400,
            "form|no input",
        ),
        ("classify", {"content": b"a", "headers": {"Content-Type": "multipart/form-data"}}, 400, "not a form"),
        ("classify", {"files": {"file": (None, "cat.jpg")}}, 400, "-F file=@PATH"),
        ("classify", {"json": {"input": "not base64!"}}, 400, "not a file in base64"),
        ("classify", {"json": {"input": "AAAA", "top": 0}}, 400, "top"),
        ("classify", {"json": {"input": "AAAA", "lables": "a"}}, 400, "Did you mean 'labels'"),
        ("classify", {"json": {"input": "AAAA", "labels": "a,b"}}, 400, "reads no text"),
        ("classify", {"json": {"input": ["AAAA"] * 17}}, 400, "limit is 16"),
        ("classify", {"json": {"input": "AAAA"}, "headers": {"Authorization": "Bearer no"}}, 401, "API key"),
        ("embeddings", {"json": {"input": "a cat"}}, 400, "reads no text"),
        ("embeddings", {"json": {"input": [[1, 2]]}}, 400, "token ids"),
        ("embeddings", {"json": {"input": {"image": "AAAA"}, "dimensions": 3}}, 400, "cannot be shortened"),
        ("completions", {"json": {}}, 404, "/v1/classify"),
    ],
)
def test_a_broken_huge_or_wrong_upload_gets_a_clear_refusal(classifier, route, options, status, message):
    reply = post(classifier, route, **{key: each() if callable(each) else each for key, each in options.items()})
    assert reply.status_code == status
    with pytest.raises(ValueError, match=message):
        raise ValueError(reply.json()["error"]["message"])


def test_a_file_in_bare_base64_is_not_taken_for_a_sentence(siglip, mixed_media):
    url = data_url(mixed_media["image"][0])
    found = siglip.client.embeddings.create(model="any", input=[url, f" {url}", url.partition(",")[2]])
    np.testing.assert_allclose([each.embedding for each in found.data[1:]], [found.data[0].embedding] * 2, atol=1e-5)


def test_no_url_is_fetched(siglip):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/a.png"
        for given in (url, {"image": url}, {"type": "image_url", "image_url": {"url": url}}):
            with pytest.raises(openai.BadRequestError, match="fetches none"):
                siglip.client.embeddings.create(model="any", input=[given])
        assert siglip.client.embeddings.create(model="any", input=[{"text": url}]).data
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


@contextlib.contextmanager
def held(server, monkeypatch):
    """The model waits until the block ends. Yields the sizes of its batches."""
    sizes = []
    go = threading.Event()
    run = server.batcher.run
    monkeypatch.setattr(
        server.batcher, "run", lambda inputs: sizes.append(len(inputs)) or (go.wait(30) and run(inputs))
    )
    try:
        yield sizes
    finally:
        go.set()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_requests_share_batches_and_a_bad_one_spoils_no_other(siglip, mixed_media, monkeypatch):
    contents = [mixed_media["image"][index % 3].read_bytes() for index in range(5)]
    expected = [post(siglip, "embeddings", content=each).json()["data"][0]["embedding"] for each in contents]
    with concurrent.futures.ThreadPoolExecutor(5) as pool, held(siglip, monkeypatch) as sizes:
        replies = [pool.submit(post, siglip, "embeddings", content=contents[0])]
        wait_until(lambda: sizes)
        replies += [pool.submit(post, siglip, "embeddings", content=each) for each in contents[1:]]
        wait_until(lambda: len(siglip.batcher._waiting) == 4)
        assert post(siglip, "embeddings", content=b"junk").status_code == 400
        assert post(siglip, "embeddings", json={"input": ["red"] * 12}).status_code == 429
    assert sizes == [1, 4]
    np.testing.assert_allclose([each.result().json()["data"][0]["embedding"] for each in replies], expected, atol=1e-5)


def test_a_client_that_leaves_frees_its_places(siglip, monkeypatch):
    with held(siglip, monkeypatch):
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{siglip.url}/v1/embeddings", json={"input": ["red"] * 16}, timeout=0.5)
        wait_until(lambda: post(siglip, "embeddings", content=b"junk").status_code == 400)


def test_another_sites_page_and_a_language_models_options_are_refused(siglip, vit_folder):
    assert (
        post(siglip, "embeddings", json={"input": "red"}, headers={"Origin": "https://other.example"}).status_code
        == 403
    )
    with pytest.raises(InputError, match="takes no cache_tokens"):
        serving(vit_folder("vit"), cache_tokens=64)


DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(bytes)], name, { type: "image/png" }));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_the_page_classifies_a_dropped_file(browser, classifier, colours):
    page, fetched, faults = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(classifier.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")
    page.get_by_text("3 classes").wait_for()
    page.evaluate(DROP, ["<img src=x>.png", list((colours / "val/green/green00.png").read_bytes())])
    page.locator("#classes td").first.wait_for()
    assert page.locator("#classes td").first.text_content() == "green"
    assert page.locator("#name").text_content() == "<img src=x>.png"
    assert page.locator("#preview img").evaluate("image => image.naturalWidth") == 20
    page.evaluate(DROP, ["broken.png", [1, 2, 3]])
    page.get_by_text("broken.png cannot be read").wait_for()
    assert all(url.removeprefix("blob:").startswith(classifier.url) for url in fetched)
    assert not faults


def test_the_page_takes_labels_for_a_model_that_reads_text(browser, siglip, mixed_media):
    page = browser.new_page()
    page.goto(siglip.url)
    page.locator("#file").set_input_files(mixed_media["image"][0])
    page.get_by_text("Its embedding has 32 numbers").wait_for()
    page.get_by_label("Labels").fill("<b>red</b>, blue")
    page.keyboard.press("Tab")
    page.get_by_role("cell", name="<b>red</b>").wait_for()
