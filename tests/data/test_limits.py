"""Input past a limit is refused, and below it no more is parsed or tokenised than the job needs."""

import gzip
import itertools

import pytest

from meshwright import InputError
from meshwright.data.tables import delimited, spreadsheets
from meshwright.data.tables.records import read_records
from meshwright.data.text import packing
from meshwright.io import file_types, json_stream
from meshwright.io.account import Account
from meshwright.text.tokenizer import Tokenizer
from tests.support import tables, tiny
from tests.support.reading import notes, read


@pytest.mark.parametrize(
    ("module", "limit", "name", "text"),
    [
        (file_types, "MAX_RECORD_CHARS", "a.jsonl", '{"text": "%s"}' % ("a" * 200)),
        (json_stream, "MAX_RECORD_CHARS", "a.json", '[{"text": "%s"}]' % ("a" * 200_000)),
        (json_stream, "MAX_VALUES", "a.jsonl", '{"text": "a", "more": [%s{}]}' % ("{}," * 200)),
        (json_stream, "MAX_VALUES", "a.json", '{"more": [%s{}]}' % ("{}," * 200)),
        (delimited, "MAX_SEPARATORS", "a.csv", "text\na" + "," * 200),
    ],
    ids=["line", "value", "parts of a line", "parts of a value", "cells"],
)
def test_a_record_past_a_limit(tokenizer, tmp_path, monkeypatch, module, limit, name, text):
    monkeypatch.setattr(module, limit, 100)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="limit of"):
        read(tmp_path / name, tokenizer)


def test_a_workbook_past_a_limit(tokenizer, tmp_path, monkeypatch):
    rows = [["text"], ["a"], *[[]] * 2000, [*[None] * 4000, "far away"]]
    with pytest.raises(InputError, match="limit of 4,194,304 cells"):
        read(tables.save_workbook(tmp_path / "wide.xlsx", {"a": rows}), tokenizer)
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more"):
        read(tables.save(tmp_path / "a.xlsx", [{"text": "a"}]), tokenizer)


@pytest.mark.parametrize("opening", ["[", '{"data": ['])
def test_a_list_gives_its_first_records_before_its_end_is_read(tmp_path, opening):
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress((opening + '{"text": "a"},' * 100_000 + "!").encode()))
    first = itertools.islice(read_records(path, ["text"], Account()), 2)
    assert [record for _, record in first] == [{"text": "a"}] * 2


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "why?", "completion": tiny.prose(200_000)},
        {"messages": tiny.chat("why?", "fog", tiny.prose(200_000), "rain")},
        {"messages": tiny.chat("why?", "fog", tiny.prose(200_000))},
    ],
    ids=["completion", "a later reply", "a later question"],
)
def test_of_a_long_example_only_the_opening_is_tokenised_and_the_row_is_the_same(llama, tmp_path, monkeypatch, record):
    tokenizer, sizes = Tokenizer(llama), []
    encode = tokenizer.encode_marked

    def counting(texts, opening=True):
        sizes.extend(len(text) for text, _ in texts)
        return encode(texts, opening)

    path = tables.save(tmp_path / "a.jsonl", [record])
    monkeypatch.setattr(tokenizer, "encode_marked", counting)
    part = read(path, tokenizer)
    assert sum(sizes) < path.stat().st_size / 4

    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setattr(packing, "LONG_CHARS", 10**9)
    whole = read(path, tokenizer)
    assert (part.digest, notes(part)) == (whole.digest, notes(whole))


def test_a_workbooks_shared_text_counts_for_each_cell_that_has_it(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 100_000)
    record = {"text": "fog " * 2000}
    assert read(tables.save(tmp_path / "a.xlsx", [record] * 5), tokenizer).counts["examples"] == 5
    with pytest.raises(InputError, match="unpacks to more"):
        read(tables.save(tmp_path / "b.xlsx", [record] * 20), tokenizer)
