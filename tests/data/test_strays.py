"""A stray file, field or role in valid data changes nothing and is named, or else the data is refused."""

import io
import json
import shutil
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.config.contrastive import ClipFormat
from meshwright.config.load import build_config
from meshwright.data import tfrecords
from meshwright.data.images.captioned import read_captioned
from meshwright.data.images.opening import notes_of, open_sources
from meshwright.tasks.contrastive.batches import ClipDataset as Clips
from tests.support import clips, images, tables, tiny
from tests.support.folders import write_files
from tests.support.reading import notes, read

NAMES = st.text("abcdefgxyzÉ_ -7", min_size=1, max_size=8).map(lambda text: f"q{text}q")  # No reader knows these.
FIELDS = NAMES | st.sampled_from(["id", "Source", "category", "meta", "score", "rejected", "reasoning", "weight"])
VALUES = st.sampled_from(["a note", 7, 0.5, True, ["a"], {"a": 1}])
FILES = st.one_of(
    st.tuples(NAMES, st.sampled_from(["", ".pdf", ".docx", ".zip", ".py", ".xls", ".bak", ".dcm"])).map("".join),
    NAMES.map(lambda name: f".{name}.txt"),
    NAMES.map(lambda name: f"{name}/{name}.pdf"),
    st.sampled_from(["README.md", "LICENSE", "dataset_info.json", "Thumbs.db"]),
)
SHAPES = {
    "text": {"text": "the lamp"},
    "pair": {"prompt": "why?", "completion": " fog"},
    "alpaca": {"instruction": "Count.", "input": "gull", "output": "one"},
    "question": {"question": "why?", "answer": "fog"},
    "chat": {"messages": tiny.chat("why?", "fog")},
    "sharegpt": {"conversations": [{"from": "human", "value": "why?"}, {"from": "gpt", "value": "fog"}]},
}


def check(read_back, add_stray, name):
    """`read_back` gives what was read, and the notes."""
    clean, clean_notes = read_back()
    add_stray()
    found, told = read_back()
    assert found == clean
    assert name in told and name not in clean_notes


def text_reader(root, tokenizer):
    def read_back():
        part = read(root, tokenizer)
        return part.digest, notes(part).replace(str(root), "")

    return read_back


@pytest.mark.parametrize("suffix", [*tables.FORMATS, "txt", "tfrecords"])
@settings(max_examples=20)
@given(FILES | st.sampled_from(["test.txt", "eval.jsonl", "Validation/a.jsonl", "run/config.json"]))
def test_a_file_beside_text(tokenizer, tmp_path_factory, suffix, name):
    path = tmp_path_factory.mktemp("strays") / f"train.{suffix}"
    if suffix == "tfrecords":
        path.write_bytes(tfrecords.to_frame(tfrecords.to_record([5, 6, 7])))
    elif suffix == "txt":
        path.write_text("the lamp")
    else:
        tables.save(path, [SHAPES["pair"]])
    read_back = text_reader(path.parent, tokenizer)
    check(read_back, lambda: write_files(path.parent, {name: "stray"}), name.removesuffix("/config.json"))


@pytest.mark.parametrize("suffix", tables.FORMATS)
@given(st.sampled_from(list(SHAPES.values())), FIELDS, VALUES, st.integers(0, 2))
def test_a_field_in_a_record(tokenizer, tmp_path_factory, suffix, record, name, value, row):
    records = [dict(record) for _ in range(3)]
    path = tables.save(tmp_path_factory.mktemp("strays") / f"a.{suffix}", records)
    records[row][name] = value
    check(text_reader(path, tokenizer), lambda: tables.save(path, records), repr(name))


@pytest.mark.parametrize("suffix", tables.FORMATS)
@given(NAMES | st.sampled_from(["name", "message", "Type"]), st.integers(0, 1))
def test_a_field_in_a_message(tokenizer, tmp_path_factory, suffix, name, turn):
    messages = tiny.chat("why?", "fog")
    path = tables.save(tmp_path_factory.mktemp("strays") / f"a.{suffix}", [{"messages": messages}])
    messages[turn][name] = "a note"
    check(text_reader(path, tokenizer), lambda: tables.save(path, [{"messages": messages}]), repr(name.lower()))


@pytest.mark.parametrize("suffix", tables.FORMATS)
@given(NAMES | st.sampled_from(["asistant", "usr", "narrator"]), st.integers(0, 2))
def test_a_role_in_a_chat(tokenizer, tmp_path_factory, suffix, role, turn):
    messages = tiny.chat("why?", "fog")
    messages.insert(turn, {"role": role, "content": "a note"})
    with pytest.raises(InputError, match=f"role {role.lower()!r}"):
        read(tables.save(tmp_path_factory.mktemp("strays") / f"a.{suffix}", [{"messages": messages}]), tokenizer)


def png(seed):
    images.noisy((99, 99, 99), seed, (4, 4)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


LABELS = {"0.png": "cat", "1.png": "dog"}
MEDIA_KINDS = ("csv", "tsv", "jsonl", "xlsx")


def save_images(root, kind, label="label", more=None):
    """`more` are fields for each row."""
    more, contents = more or {}, {name: png(seed) for seed, name in enumerate(LABELS)}
    if kind == "folders":
        write_files(root, {f"{LABELS[name]}/{name}": content for name, content in contents.items()})
    elif kind == "beside":
        write_files(root, contents | {name.replace("png", "txt"): text for name, text in LABELS.items()})
    elif kind == "parquet":
        rows = [{"image": {"bytes": contents[name]}, label: text} | more for name, text in LABELS.items()]
        tables.save(root / "train.parquet", rows)
    elif kind == "tar":
        members = {}
        for name, text in LABELS.items():
            members |= {name: contents[name], name.replace("png", "json"): json.dumps({label: text} | more).encode()}
        images.write_tar(root / "train.tar", members)
    elif kind == "idx":
        pixels, labels = struct.pack(">4i", 2051, 2, 4, 4) + bytes(32), struct.pack(">2i", 2049, 2) + b"\0\1"
        write_files(root, {"train-images-idx3-ubyte": pixels, "train-labels-idx1-ubyte": labels})
    elif kind == "cifar":
        write_files(root, {"data_batch_1.bin": bytes(3073) + b"\1" * 3073})
    else:
        rows = [{"file": name, label: text} | more for name, text in LABELS.items()]
        tables.save(write_files(root, contents) / f"labels.{kind}", rows)


def image_reader(root, label):
    def read_labelled():
        found = images.dataset(root, validation_fraction=0)
        return (found.fingerprint, found.classes), "\n".join(found.notes).replace(str(root), "")

    def read_with_captions():
        data = build_config({"model": {"name": "imagen-tiny"}, "data": {"path": str(root)}}, {}, "test").data
        sources = open_sources(data.path, data)
        found = read_captioned(sources, "train", "unsplit")
        return found.fingerprint, "\n".join(found.notes + notes_of(sources)).replace(str(root), "")

    return read_labelled if label == "label" else read_with_captions


@pytest.mark.parametrize(
    ("kind", "label"),
    [
        *((kind, "label") for kind in ("folders", *MEDIA_KINDS, "parquet", "tar", "idx", "cifar")),
        *((kind, "caption") for kind in ("beside", "jsonl", "parquet", "tar")),
    ],
)
@settings(max_examples=20)
@given(FILES | st.sampled_from(["prices.csv", "cat/notes.txt", "notes.jsonl"]))
def test_a_file_beside_images(tmp_path_factory, kind, label, name):
    save_images(root := tmp_path_factory.mktemp("strays"), kind, label)
    content = '{"price": 1}' if name.endswith("jsonl") else "price,size\n1,2\n"
    check(image_reader(root, label), lambda: write_files(root, {name: content}), name)


@pytest.mark.parametrize("label", ["label", "caption"])
@pytest.mark.parametrize("kind", [*MEDIA_KINDS, "parquet", "tar"])
@settings(max_examples=15)
@given(NAMES, VALUES)
def test_a_field_beside_an_images_label(tmp_path_factory, kind, label, name, value):
    save_images(root := tmp_path_factory.mktemp("strays"), kind, label)
    check(image_reader(root, label), lambda: save_images(root, kind, label, {name: value}), repr(name))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for name in ("red", "blue"):
        clips.coloured(root / f"{name}.mp4", name)
    return root


@pytest.mark.parametrize("kind", ["subtitles", *MEDIA_KINDS])
@settings(max_examples=15)
@given(FILES | st.sampled_from(["prices.csv", "gone.srt"]), NAMES.map(lambda name: name.replace("q", "w")), VALUES)
def test_a_file_or_a_field_beside_clips(videos, tmp_path_factory, kind, file, field, value):
    root = shutil.copytree(videos, tmp_path_factory.mktemp("strays") / "set")
    rows = [{"path": f"{name}.mp4", "text": name} for name in ("red", "blue")]

    def read_back():
        config = build_config(clips.config(root), {"data.validation_fraction": 0}, "test")
        found = Clips(config, ClipFormat(frames=4, frame_rate=8, image_size=16, sample_rate=4000), None)
        return found.fingerprint, "\n".join(found.notes).replace(str(root), "")

    if kind != "subtitles":
        table = tables.save(root / f"clips.{kind}", rows)
        check(read_back, lambda: tables.save(table, [row | {field: value} for row in rows]), repr(field))
    check(read_back, lambda: write_files(root, {file: "price,size\n1,2\n"}), file)
