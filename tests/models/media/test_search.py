"""Labelling, searching and embedding: from files, from saved embeddings and from memory."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import meshwright
from meshwright import InputError
from meshwright.models.media.images import ImageEncoder
from tests.support import buckets, clips, images, vits


@pytest.fixture(scope="module")
def siglip(vit_folder):
    return meshwright.load(vit_folder("siglip"), cpu_devices=1)


@pytest.fixture
def album(mixed_media, tmp_path):
    (tmp_path / "album").mkdir()
    for file in mixed_media["image"]:
        shutil.copy(file, tmp_path / "album")
    return tmp_path / "album"


def test_a_search_ranks_as_transformers_does(siglip, vit_folder, album):
    files = sorted(album.iterdir())
    theirs = vits.Theirs(vit_folder("siglip")).outputs(files)
    scores = theirs["vectors"] @ theirs["text"][0]
    matches = siglip.search(vits.SENTENCES[0], album, top=2)
    assert [each.file for each in matches] == [str(files[row]) for row in np.argsort(-scores)[:2]]
    assert [each.score for each in matches] == pytest.approx(sorted(scores)[:0:-1], abs=1e-5)


def test_only_a_new_or_changed_file_is_embedded_again(siglip, vit_folder, album, monkeypatch):
    looked = []
    look = ImageEncoder.look
    monkeypatch.setattr(
        ImageEncoder, "look", lambda self, view: looked.append(Path(view.name).name) or look(self, view)
    )
    first = siglip.embed(album)
    images.noisy((200, 0, 0), 0).save(album / "1.jpg")
    images.noisy((0, 200, 0), 0).save(album / "3.jpg")
    second = meshwright.embed(vit_folder("siglip"), album, cpu_devices=1)
    assert sorted(looked) == ["0.jpg", "1.jpg", "1.jpg", "2.jpg", "3.jpg"]
    assert (second.images[:3] == first.images).all(1).tolist() == [True, False, True]
    meshwright.embed(vit_folder("siglip"), album, settings={"data.crop": 0.8}, cpu_devices=1)
    meshwright.embed(vit_folder("clip"), album, cpu_devices=1)
    assert len(looked) == 13


def test_saved_embeddings_are_searched_without_their_files(siglip, vit_folder, album, tmp_path):
    expected = siglip.search("blue", album)
    siglip.embed(album).save(tmp_path / "saved.npz")
    shutil.rmtree(album)
    assert siglip.search("blue", tmp_path / "saved.npz") == expected
    exported = meshwright.load(
        meshwright.export(vit_folder("siglip"), tmp_path / "out", dtype="float16"), cpu_devices=1
    )
    assert [each.file for each in exported.search("blue", tmp_path / "saved.npz")] == [each.file for each in expected]
    for other in ("clip", "siglip2"):  # The second has vectors of the same width.
        with pytest.raises(InputError, match="from another model"):
            meshwright.load(vit_folder(other), cpu_devices=1).search("blue", tmp_path / "saved.npz")


def test_the_first_releases_embeddings_are_searched(pretrained, walls, tmp_path):
    model = meshwright.load(pretrained.run, cpu_devices=1)
    found = model.embed(walls / "test")
    names = ("files", "starts", "ends", "video_for_audio", "video_for_text", "audio", "sentences", "text")
    np.savez(tmp_path / "old.npz", format_version=1, **{name: getattr(found, name) for name in names})
    (best,) = model.search("a green wall", tmp_path / "old.npz", top=1)
    assert (Path(best.file).name, best.start) == ("green.mp4", 0)


@pytest.mark.parametrize("content", ["pickle", "junk", "other"])
def test_a_file_that_is_not_of_embeddings_is_refused(siglip, tmp_path, content):
    file = tmp_path / "a.npz"
    np.savez(file, **({"format_version": 1, "files": np.array([{}])} if content == "pickle" else {"x": 1}))
    if content == "junk":
        file.write_bytes(b"junk")
    with pytest.raises(InputError, match="holds no saved embeddings"):
        siglip.search("blue", file)


def test_paths_images_and_arrays_give_the_same_in_their_order(siglip, mixed_media):
    file = mixed_media["image"][0]
    pixels = np.asarray(Image.open(file))
    found = siglip.embed([pixels, file, Image.open(file), pixels / 255])
    assert found.files == ["image 0", str(file), "image 2", "image 3"]
    np.testing.assert_allclose(found.images, found.images[[1] * 4], atol=1e-6)
    assert len(siglip.predict(np.stack([pixels] * 3), labels="red,blue")) == 3
    assert len(siglip.predict(pixels[:, :, 0], labels=["red", "blue"])) == 1
    for bad, message in [(pixels.transpose(2, 0, 1), "of shape"), (pixels - 1.0, "run from"), (None, "NoneType")]:
        with pytest.raises(InputError, match=message):
            siglip.embed(bad)


@pytest.mark.parametrize("kind", ["xclip", "vatt"])
def test_a_clip_may_be_an_array_of_frames(kind, vit_folder, request, tmp_path):
    model = meshwright.load(
        vit_folder(kind) if kind == "xclip" else request.getfixturevalue("pretrained").run, cpu_devices=1
    )
    frames = np.full((6, 24, 32, 3), clips.COLOURS["blue"], np.uint8)
    found = model.embed([clips.write(tmp_path / "a.mp4", frames), frames, 255 - frames]).video_for_text
    assert found[0] @ found[1] > max(0.99, found[0] @ found[2])


def test_a_file_both_saved_and_named_is_found_once(siglip, album, tmp_path):
    siglip.embed(album).save(tmp_path / "new/saved.npz")
    found = siglip.search("red", [tmp_path / "new/saved.npz", album], top=6)
    assert found == siglip.search("red", album, top=6)


def test_what_is_no_sentence_or_no_image_is_named(siglip, album):
    truncated = Image.open(io.BytesIO((album / "0.jpg").read_bytes()[:-200]))
    for given, message in ((truncated, "cannot be decoded"), (b"JFIF", "is bytes")):
        with pytest.raises(InputError, match=message):
            siglip.embed(given)
    with pytest.raises(InputError, match="A list is not a sentence"):
        siglip.search(["red", "blue"], album)


def test_xclip_labels_each_stretch_if_it_is_given_their_length(vit_folder, mixed_media):
    for settings, count in (({}, 1), ({"data.clip_seconds": 0.5}, 2)):
        model = meshwright.load(vit_folder("xclip"), settings=settings, cpu_devices=1)
        assert len(model.predict(mixed_media["clip"][0], labels="red,blue")) == count


@pytest.mark.hub
@pytest.mark.slow
def test_xclip_finds_each_of_several_clips_though_one_suits_every_sentence():
    def still(file):
        return [ImageOps.exif_transpose(Image.open(file)).resize((320, 240))] * 8

    (dog,) = vits.real("pic2/IMG_20200124_231153.jpg")
    walls = {f"a plain {name} wall": [Image.new("RGB", (320, 240), name)] * 8 for name in ("red", "green", "blue")}
    shown = {"a white dog": still(dog), **walls}
    model = meshwright.load("microsoft/xclip-base-patch32", cpu_devices=1)
    embeddings = model.embed(list(shown.values()))
    assert [model.search(each, embeddings, top=1)[0].file for each in shown] == embeddings.files


def test_an_array_of_paths_is_a_list_of_them(siglip, mixed_media):
    paths = list(map(str, mixed_media["image"]))
    for given in (np.array(paths), np.array(mixed_media["image"], object)):
        assert siglip.embed(given).files == paths


def test_vectors_of_the_right_width_from_a_model_without_text_are_refused(siglip, vit_folder, mixed_media, tmp_path):
    theirs = meshwright.embed(vit_folder("dinov2"), mixed_media["image"], cpu_devices=1)
    assert theirs.images.shape == siglip.embed(mixed_media["image"]).images.shape
    theirs.save(tmp_path / "saved.npz")
    with pytest.raises(InputError, match="from another model"):
        siglip.search("red", tmp_path / "saved.npz")


def test_sound_alone_gets_no_label_by_its_pictures(pretrained):
    (found,) = meshwright.predict(pretrained.run, np.sin(np.arange(2000.0)), labels="red,blue", cpu_devices=1)
    assert (found.label, found.top, "no pictures" in found.error) == (None, {}, True)


def test_a_template_asks_for_accuracy_where_the_data_has_text_too(pretrained, walls):
    found = meshwright.evaluate(pretrained.run, walls, template="a {} wall", cpu_devices=1)
    assert (found.top1, found.retrieval) == (1, None)


def test_vatt_labels_clips_with_no_classifier(pretrained, walls):
    found = meshwright.predict(
        pretrained.run, walls / "test", labels=list(clips.COLOURS), template="a {} wall", cpu_devices=1
    )
    assert [each.label for each in found] == [Path(each.file).stem for each in found]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("siglip", {}, "gives embeddings, not labels"),
        ("siglip", {"labels": "cat"}, "One label"),
        ("siglip", {"labels": " , "}, "There are 0 labels"),
        ("siglip", {"labels": "a,b", "template": "a photo"}, "no place for a label"),
        ("vit", {"labels": "a,b"}, "reads no text"),
    ],
)
def test_labels_that_make_no_sense_are_refused(name, options, message, vit_folder, album):
    with pytest.raises(InputError, match=message):
        meshwright.predict(vit_folder(name), album, cpu_devices=1, **options)


def test_the_files_that_predict_writes(command, vit_folder, album):
    (album / "0.jpg").rename(album / "<b>é.jpg")
    (album / "broken.jpg").write_bytes(b"no")
    line = f"predict {vit_folder('siglip')} {album} --cpu-devices 1"
    labelling = f"{line} --labels '=1+1,<i>red,blue'"
    expected = json.loads(command(f"{labelling} --json")[1])["predictions"]
    assert [bool(each["error"]) for each in expected] == [False, False, False, True]
    for suffix in ("csv", "jsonl", "html"):
        assert command(f"{labelling} --out a.{suffix}")[0] == command(f"{line} --text '=A1' --out b.{suffix}")[0] == 0
    assert list(map(json.loads, Path("a.jsonl").read_text().splitlines())) == expected

    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert [row["file"] for row in rows] == [each["file"] for each in expected]
    assert {rows[0][key] for key in ("label", "label_2", "label_3")} == {"'=1+1", "<i>red", "blue"}
    assert float(rows[0]["probability"]) == expected[0]["probability"]
    assert [row["sentence"] for row in csv.DictReader(Path("b.csv").read_text("utf-8-sig").splitlines())] == [
        "'=A1"
    ] * 3
    for page in map(Path.read_text, map(Path, ("a.html", "b.html"))):
        assert page.count("data:image/jpeg") == 3 and "&lt;b&gt;é.jpg" in page and "<i>" not in page

    assert command(f"{line} --out a.csv --labels a,b")[0] == 2
    assert command(f"{line} --out e.npz")[0] == 0
    assert command(f"predict {vit_folder('siglip')} e.npz --text blue --out c.html --cpu-devices 1")[0] == 0
    assert Path("c.html").read_text().count("data:image/jpeg") == 3


def test_images_and_clips_come_from_a_bucket_under_their_own_names(
    bucket, siglip, album, pretrained, walls, monkeypatch, capsys
):
    buckets.upload(album, bucket / "album")
    (bucket / "album/notes.pdf").write_bytes(b"%PDF")
    found = siglip.embed("gs://mine/album")
    assert found.files == [f"gs://mine/album/{index}.jpg" for index in range(3)]
    np.testing.assert_allclose(found.images, siglip.embed(album).images, atol=1e-6)

    fetched = []
    opened = meshwright.io.bucket_copies.open_binary
    monkeypatch.setattr(
        "meshwright.io.bucket_copies.open_binary", lambda path: fetched.append(path.name) or opened(path)
    )
    (bucket / "album/0.jpg").unlink()
    (bucket / "album/1.jpg").write_bytes((album / "2.jpg").read_bytes())
    np.testing.assert_allclose(siglip.embed("gs://mine/album/*.jpg").images, found.images[[2, 2]], atol=1e-6)
    assert siglip.embed("gs://mine/album/2.jpg").files == ["gs://mine/album/2.jpg"]
    assert fetched == ["1.jpg"]

    buckets.upload(walls / "test", bucket / "walls")
    expected = meshwright.evaluate(pretrained.run, walls / "test", cpu_devices=1)
    assert meshwright.evaluate(pretrained.run, "gs://mine/walls", cpu_devices=1) == expected
    one = "gs://mine/walls/red/red.mp4"
    assert meshwright.embed(pretrained.run, one, cpu_devices=1).files == [one]
    with pytest.raises(InputError, match="no file to read"):
        siglip.embed("gs://mine/nothing")
    monkeypatch.setenv("MESHWRIGHT_CACHE_GIB", "1e-9")
    siglip.embed("gs://mine/album")
    assert "over the cache's limit" in capsys.readouterr().err


def test_a_diffusion_run_is_loaded_once_and_draws_as_the_function_does(base, monkeypatch):
    (expected,) = meshwright.draw(base.run, "a red wall", seed=1, steps=2, cpu_devices=1)
    model = meshwright.load(base.run, cpu_devices=1)
    model.draw("a blue wall", steps=2)
    monkeypatch.setattr("meshwright.store.run_weights.RunWeights.load", None)
    monkeypatch.setattr("meshwright.store.tensor_map.SafetensorsWeights.load", None)
    np.testing.assert_array_equal(model.draw("a red wall", seed=1, steps=2)[0].pixels, expected.pixels)
