"""Files as people save them give the same tokens, and broken ones a message with the place."""

import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from meshwright import InputError
from meshwright.data.text import cache
from tests.support import tiny
from tests.support.reading import read, trained_spans

PAIRS = [{"prompt": "who, then?", "completion": ' the "keeper"'}, {"prompt": "café", "completion": "one\ntwo; 3"}]
EXPECTED = [' the "keeper"</s>', "one\ntwo; 3</s>"]
LINES = "".join(json.dumps(each) + "\n" for each in PAIRS)
CSV = 'prompt,completion\n"who, then?"," the ""keeper"""\ncafé,"one\ntwo; 3"\n'
SEMICOLONS = 'prompt;completion\nwho, then?;" the ""keeper"""\ncafé;"one\ntwo; 3"\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("A.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").replace("prompt", " Prompt").rstrip()),
        ("lines.json", LINES),
        ("a.json", json.dumps(PAIRS, indent=2)),
        ("list.jsonl", json.dumps(PAIRS, indent=2)),
        ("compact.jsonl", json.dumps(PAIRS)),
        ("wrapped.json", json.dumps({"version": 1, "data": PAIRS})),
        ("response.ndjson", LINES.replace("completion", "response")),
        *((f"a.jsonl.{suffix}", LINES) for suffix in ("gz", "bz2", "xz", "zst")),
        ("a.csv", CSV),
        ("excel.csv", "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";\r\n"),
        ("titled.csv", "Our prompts, 2026\n\n" + CSV.replace("prompt,completion", "PROMPT,Completion,") + ",\n"),
        ("spaced.csv", CSV.replace(",c", ", c").replace(',"', ', "')),
        ("a.tsv.gz", SEMICOLONS.replace(";c", "\tc").replace(';"', '\t"')),
    ],
)
def test_every_spelling_gives_the_same_examples(tokenizer, tmp_path, name, text):
    with xopen(tmp_path / name, "wb", threads=0) as file:
        file.write(text.encode())
    assert trained_spans(read(tmp_path / name, tokenizer), tokenizer) == EXPECTED


def test_parquet_with_pairs_and_with_chats(tokenizer, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "Messages": [tiny.chat("hi", "ho")]}), tmp_path / "b.parquet")
    assert trained_spans(read(tmp_path, tokenizer), tokenizer) == [*EXPECTED, "ho<done>"]


def test_a_single_column_keeps_its_commas(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text("Text\nfog, then rain\nclear\n")
    assert trained_spans(read(tmp_path / "a.csv", tokenizer), tokenizer) == ["fog, then rain</s>", "clear</s>"]


def test_named_columns_win(tokenizer, tmp_path):
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"text": "no", "Q": "why", "A": "so", "body": "all", "messages": []}]
    )
    assert trained_spans(read(path, tokenizer, columns={"prompt": "q", "completion": "a"}), tokenizer) == ["so</s>"]
    assert trained_spans(read(path, tokenizer, columns={"text": "body"}), tokenizer) == ["all</s>"]


def test_a_folder_is_read_in_order_and_what_is_skipped_is_reported(tokenizer, tmp_path):
    files = {
        "b/2.md": "two",
        "a.txt": "one</s>\nuno</s>\n",
        "empty.txt": " \n",
        "x.png": "",
        ".hidden.txt": "no",
        "run/config.json": "{}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    part = read(tmp_path, tokenizer)
    assert trained_spans(part, tokenizer) == ["one</s>", "\nuno</s>", "two</s>"]
    assert [note.removeprefix(f"{tmp_path}: ") for note in part.notes()] == [
        "skipped 1 folder holding a run or a model: run.",
        "skipped 1 hidden file: .hidden.txt.",
        "skipped 1 file of other types: x.png.",
        "skipped 1 empty file: empty.txt.",
    ]
    assert trained_spans(read(tmp_path / "**" / "*.md", tokenizer), tokenizer) == ["two</s>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.txt", b"fine\nfine\ncaf\xe9", r"a.txt, line 3: not UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), r"line 1: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl, line 3, column \d+: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', r"line 2: .*'body'.*\n.*data.columns.text"),
        ("a.jsonl", b'{"text": {"a": 1}}', "line 1: the text is a dict"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: the text holds half a character"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', "both 'text' and 'Text'"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a message lacks"),
        ("a.jsonl", b"7", "7 is not a record"),
        pytest.param("a.jsonl", b"[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }]', "line 3"),
        ("a.csv", b'text,id\n"open,1\nb,2\n', "line 2: a quote is not closed"),
        ("a.csv", b"prompt,completion\na,b\na,b,c\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b"ticket,team\nwhich format?,text\na,b\n", "'ticket', 'team'"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.txt.gz", b"\x1f\x8b\x08\x00cut", "Cannot read"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
    ],
)
def test_broken_files(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, tokenizer)


def test_the_cache_follows_content_and_heals(tokenizer, tmp_path, monkeypatch):
    writes, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *arguments: writes.append(write(*arguments)))
    first, second = tmp_path / "first.txt", tmp_path / "second.txt"
    for path in (first, second):
        path.write_text("cached once")
    original = read(first, tokenizer)
    assert (read(second, tokenizer).digest, len(writes)) == (original.digest, 1)

    stamp = first.stat()
    first.write_text("cached anew")
    os.utime(first, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert trained_spans(read(first, tokenizer), tokenizer) == ["cached anew</s>"]

    os.truncate(original.sequences.filename, 8)
    assert trained_spans(read(second, tokenizer), tokenizer) == ["cached once</s>"]

    with Path(original.sequences.filename).open("r+b") as file:
        file.seek(4)
        file.write(b"\x07")  # Another token, in a file of the same size.
    assert trained_spans(read(second, tokenizer), tokenizer) == ["cached once</s>"]
