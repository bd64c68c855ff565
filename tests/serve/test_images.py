"""The server of a diffusion model."""

import base64
import io
import json
import time

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

import meshwright
from tests.serve.test_media import post, serving
from tests.tasks.denoise.test_training import colour_of


@pytest.fixture(scope="module")
def painter(base):
    with serving(base.run, api_key="sesame", max_batch=2, max_queue=2) as server:
        yield server


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


PHOTO = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
HOLE = np.full((6, 10, 4), 255, np.uint8)
HOLE[:3, :5, 3] = 0


def test_the_openai_client_gets_the_images_that_generate_makes(painter, base):
    reply = painter.client.images.generate(model="tiny", prompt="a red wall", n=3, size="4x4", extra_body={"seed": 4})
    wanted = meshwright.draw(base.run, "a red wall", n=3, seed=4, cpu_devices=1)
    for item, drawing in zip(reply.data, wanted, strict=True):
        np.testing.assert_allclose(np.int32(decoded(item.b64_json)), drawing.pixels, atol=1)
    assert json.loads(decoded(reply.data[2].b64_json).text["settings"])["seed"] == reply.data[2].seed == 6
    other = painter.client.images.generate(
        prompt="a blue wall", response_format="url", output_format="webp", quality="hd"
    )
    assert (decoded(other.data[0].url).format, colour_of(np.array(decoded(other.data[0].url)))) == ("WEBP", "blue")


def test_a_stream_has_partial_images(painter):
    events = list(painter.client.images.generate(prompt="a green wall", stream=True, partial_images=2))
    assert [each.type.removeprefix("image_generation.") for each in events] == [*["partial_image"] * 2, "completed"]
    assert (events[1].partial_image_index, colour_of(np.array(decoded(events[2].b64_json)))) == (1, "green")


def test_an_edit_changes_only_the_transparent_part(painter):
    edit, options = painter.client.images.edit, {"prompt": "a red wall", "extra_body": {"seed": 0}}
    own_hole = png(np.dstack([PHOTO, HOLE[..., 3]]))
    url = f"data:image/png;base64,{base64.b64encode(own_hole).decode()}"
    results = [
        edit(image=png(PHOTO), mask=png(HOLE), **options).data[0].b64_json,
        edit(image=[own_hole], **options).data[0].b64_json,
        list(edit(image=own_hole, stream=True, partial_images=1, **options))[-1].b64_json,
        post(painter, "images/edits", json={"prompt": "a wall", "images": [{"image_url": url}]}).json()["data"][0][
            "b64_json"
        ],
    ]
    for result in results:
        np.testing.assert_array_equal((np.array(decoded(result)) != PHOTO).any(2), HOLE[..., 3] == 0)


def test_a_strength_without_a_mask_changes_all_of_a_partly_transparent_image(painter):
    own_hole = png(np.dstack([PHOTO, HOLE[..., 3]]))
    reply = painter.client.images.edit(image=own_hole, prompt="a red wall", extra_body={"seed": 0, "strength": 0.5})
    assert decoded(reply.data[0].b64_json).size == (4, 4) != PHOTO.shape[1::-1]


@pytest.mark.parametrize(
    ("route", "options", "status", "message"),
    [
        ("generations", {"json": {}}, 400, "needs a prompt"),
        ("generations", {"json": {"prompt": "a", "size": "1024x1024"}}, 400, "would be 4x4"),
        ("generations", {"json": {"prompt": "a", "n": 17}}, 400, "n: "),
        ("generations", {"json": {"prompt": "a", "steps": 10**6}}, 400, "steps: "),
        ("generations", {"json": {"prompt": "a", "step": 1}}, 400, "Did you mean 'steps'"),
        ("generations", {"json": {"prompt": "a", "guidance": 1, "negative_prompt": "b"}}, 400, "does nothing"),
        ("generations", {"json": {"prompt": "a" * 2**20}}, 413, "over the limit"),
        ("generations", {"content": b"{"}, 400, "not JSON"),
        ("generations", {"json": {"prompt": "a"}, "headers": {"Authorization": "Bearer no"}}, 401, "API key"),
        ("edits", {"json": {"prompt": "a", "image": "http://127.0.0.1:9/a.png"}}, 400, "fetches none"),
        ("edits", {"files": {"mask": png(HOLE)}}, 400, "takes one image"),
        ("edits", {"files": {"image": b"words"}}, 400, "not an image of a known format"),
        ("edits", {"files": {"image": png(PHOTO), "mask": png(HOLE[:4])}}, 400, "The mask is 10x4 pixels"),
        ("edits", {"files": {"image": png(np.zeros((6000, 6000), bool))}}, 400, "limit of 25,000,000 pixels"),
        (
            "edits",
            {"files": {"image": png(np.zeros((3000, 3000, 2), np.uint8))}, "data": {"prompt": "a", "n": 2}},
            413,
            "limit",
        ),
    ],
)
def test_a_bad_request_is_refused(painter, route, options, status, message):
    reply = post(painter, f"images/{route}", **options)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text


def open_requests(server):
    text = httpx.get(f"{server.url}/metrics", headers={"Authorization": "Bearer sesame"}).text
    return float(text.rpartition("meshwright_open_requests ")[2].split()[0])


@pytest.fixture
def endless(monkeypatch):
    """No step ends until the request is abandoned."""
    from meshwright.serve.images.painter import Painting

    watch = Painting._watch

    def watch_for_ever(*arguments):
        while True:
            watch(*arguments)
            time.sleep(0.01)

    monkeypatch.setattr(Painting, "_watch", watch_for_ever)
    return monkeypatch.undo


def test_a_full_queue_refuses_and_leaving_frees_it(painter, endless):
    with painter.client.images.generate(prompt="a wall", n=16, stream=True):
        with pytest.raises(openai.RateLimitError):
            painter.client.images.generate(prompt="a wall", n=3)
        with pytest.raises(openai.APITimeoutError):
            painter.client.images.generate(prompt="a wall", n=2, timeout=0.5)
    endless()
    deadline = time.monotonic() + 60
    while open_requests(painter):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(painter.client.images.generate(prompt="a wall", n=16).data) == 16


@pytest.mark.slow
def test_an_unconditional_model_takes_the_prompt_that_clients_must_send(pipeline_folder):
    with serving(pipeline_folder("grey"), max_batch=1) as server:
        assert server.client.models.list().data[0].prompt == "none"
        assert decoded(server.client.images.generate(prompt="anything").data[0].b64_json).size == (6, 6)


def test_the_page_shows_progress_and_then_the_images(browser, painter, endless, tmp_path):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(painter.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    page.get_by_label("Prompt").fill("a <b>red</b> wall")
    page.get_by_label("Seed").fill("7")
    page.get_by_role("button", name="Generate").click()
    page.locator("#images .unfinished").first.wait_for()
    assert 0 < page.locator("#progress").evaluate("bar => bar.value") < 1
    page.get_by_role("button", name="Stop").click()
    page.get_by_text("Stopped").wait_for()

    endless()
    page.get_by_role("button", name="Generate").click()
    page.get_by_text("Done in").wait_for()
    assert page.locator("#images figcaption").all_text_contents() == [f"seed {seed}" for seed in range(7, 11)]
    page.get_by_text("Start from an image").click()
    for label, pixels in (("Starting image", PHOTO), ("Mask", HOLE[:4])):
        (tmp_path / f"{label}.png").write_bytes(png(pixels))
        page.get_by_label(label).set_input_files(tmp_path / f"{label}.png")
    page.get_by_role("button", name="Generate").click()
    page.get_by_text("The mask is 10x4 pixels").wait_for()
    (tmp_path / "whole.png").write_bytes(png(HOLE))
    page.get_by_label("Mask").set_input_files(tmp_path / "whole.png")
    page.get_by_role("button", name="Generate").click()
    page.get_by_text("Done in").wait_for()
    assert (decoded(page.locator("#images img").first.get_attribute("src")).size, faults) == ((10, 6), [])
