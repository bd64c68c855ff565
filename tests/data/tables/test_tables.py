"""Tables as pandas, Excel and other programs write them."""

import datetime
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.data.tables.records import read_records
from meshwright.io import json_stream
from meshwright.io.account import Account
from tests.support import tables
from tests.support.folders import write_files
from tests.support.reading import notes, read, trained_spans
from tests.support.references import require

PAIRS = [{"prompt": f"q{number}", "completion": f"a/{number} é"} for number in range(12)]
REPLIES = [each["completion"] + "</s>" for each in PAIRS]
COLUMNS = ("prompt", "completion")


def records(path, quoted=None):
    return [record for _, record in read_records(path, COLUMNS, Account(), quoted)]


@pytest.mark.parametrize("orient", [None, "records", "index", "split", "table"])
def test_pandas_json(tokenizer, tmp_path, orient):
    require("pandas").DataFrame(PAIRS).to_json(tmp_path / "a.json", orient=orient)
    assert trained_spans(read(tmp_path / "a.json", tokenizer), tokenizer) == REPLIES


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_pandas_tables_with_their_index_and_a_gap(tokenizer, tmp_path, suffix):
    frame = require("pandas").DataFrame([*PAIRS, {"prompt": "unanswered"}], index=range(5, 31, 2))
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(tmp_path / f"a.{suffix}")
    part = read(tmp_path / f"a.{suffix}", tokenizer)
    assert trained_spans(part, tokenizer) == REPLIES
    assert "skipped 1 record with an empty or missing" in notes(part)


def test_json_with_a_list_a_column_or_a_list_a_split(tokenizer, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({name: [each[name] for each in PAIRS] for name in COLUMNS}))
    assert trained_spans(read(tmp_path / "a.json", tokenizer), tokenizer) == REPLIES
    (tmp_path / "b.json").write_text(json.dumps({"test": PAIRS[:2], "train": PAIRS, "licence": "free"}))
    part = read(tmp_path / "b.json", tokenizer)
    assert trained_spans(part, tokenizer) == REPLIES
    assert "skipped 2 records of the test split" in notes(part) and "'licence'" in notes(part)


def test_a_workbook_with_a_title_other_sheets_and_typed_cells(tokenizer, tmp_path):
    answers = [3, 0.1 + 0.2, datetime.date(2026, 3, 1), True, "007"]
    sheets = {
        "Read me": [["Filled in by the keepers"]],
        "Log": [["Questions, 2026"], [], [None, "Prompt", "Completion"], *([None, "q", each] for each in answers), []],
        "Test": [COLUMNS, ["q", "held out"]],
    }
    part = read(tables.save_workbook(tmp_path / "a.xlsx", sheets), tokenizer)
    assert trained_spans(part, tokenizer) == [f"{each}</s>" for each in ("3", "0.3", "2026-03-01", "true", "007")]
    assert all(each in notes(part) for each in ("sheet Test, row 2", "column: Read me", "1 row above the header"))


CELLS = st.text('ab ,"', min_size=1, max_size=5).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5))
def test_bare_quotes_in_tsv_never_merge_rows(tmp_path_factory, rows):
    rows = [*rows, ('a 5" nail', "b")]
    path = tmp_path_factory.mktemp("tsv") / "a.tsv"
    path.write_text("".join(f"{prompt}\t{completion}\n" for prompt, completion in [COLUMNS, *rows]))
    assert [tuple(each.values()) for each in records(path)] == rows


@given(
    st.lists(st.tuples(*[st.text('ab,"\t\n', min_size=1, max_size=5).filter(str.strip)] * 2), min_size=1, max_size=5)
)
def test_tsv_that_a_program_quoted_comes_back_as_it_was_or_the_doubt_is_told(tmp_path_factory, rows):
    expected = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    path, account = tables.save(tmp_path_factory.mktemp("tsv") / "a.tsv", expected), Account()
    try:
        found = [record for _, record in read_records(path, COLUMNS, account)]
        assert found == expected or "set data.quoted=true" in account.notes("a")[0]
    except InputError as error:
        assert "data.quoted=true" in error.fix
    assert records(path, quoted=True) == expected


def test_quotes_in_tsv_that_could_be_either_are_guessed_aloud_and_can_be_chosen(tokenizer, tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nwho?\t"me"\nand?\tyou\n')
    assert trained_spans(read(path, tokenizer), tokenizer) == ['"me"</s>', "you</s>"]
    assert "If not, set data.quoted=true" in notes(read(path, tokenizer))
    assert trained_spans(read(path, tokenizer, quoted=True), tokenizer) == ["me</s>", "you</s>"]


def test_a_tsv_column_that_is_all_in_quotes_loses_them(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nwho?\t"me"\nand?\t"you"\n')
    assert [each["completion"] for each in records(path)] == ["me", "you"]


def test_a_quote_that_would_swallow_a_row_of_tsv_is_refused(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nq1\t"Well, he began\nq2\nq3\tit is 5"\n')
    with pytest.raises(InputError, match=r"data\.quoted=false"):
        records(path)
    assert len(records(path, quoted=False)) == 3


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        ({"context": "a log", "data": ["a", "b"]}, {}),
        ([{"role": "keeper", "content": "a"}, {"content": "b"}], {"columns": {"text": "content"}}),
    ],
)
def test_json_that_only_looks_like_one_record_or_one_chat(tokenizer, tmp_path, value, settings):
    (tmp_path / "a.json").write_text(json.dumps(value))
    assert trained_spans(read(tmp_path / "a.json", tokenizer, **settings), tokenizer) == ["a</s>", "b</s>"]


def test_a_row_of_json_with_more_cells_than_columns_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"columns": COLUMNS, "data": [["a", "b", "c"]]}))
    with pytest.raises(InputError, match="3 cells for 2 columns"):
        records(tmp_path / "a.json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(st.lists(VALUES, max_size=5), st.integers(1, 50), st.sampled_from([None, 1]))
def test_streamed_json_is_what_the_standard_parser_gives_wherever_it_is_cut(tmp_path_factory, values, block, indent):
    expected = [{"prompt": value} for value in values]
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(expected, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_BLOCK_CHARS", block)
        assert records(path) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "a", "completion": "b", "prompt": "c"}'),
        ("a.json", '[{"prompt": "a", "completion": "b", "prompt": "c"}]'),
        ("b.json", '{"prompt": ["a"], "completion": ["b"], "prompt": ["c"]}'),
    ],
)
def test_a_repeated_key_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="'prompt' comes more than once"):
        records(tmp_path / name)


def test_joined_files_and_a_spreadsheets_errors_give_no_examples(tokenizer, tmp_path):
    rows = "prompt,completion\na,A\n\ufeffprompt,completion\nb,#N/A\nPrompt,Completion\nc,C\n"
    (path := tmp_path / "a.csv").write_text(rows)
    part = read(path, tokenizer)
    assert trained_spans(part, tokenizer) == ["A</s>", "C</s>"]
    assert "2 rows repeating the header" in notes(part) and "1 record with an empty or missing" in notes(part)
    path.write_text(rows + "completion,prompt\nD,d\n")
    with pytest.raises(InputError, match="line 7: a second header"):
        read(path, tokenizer)


def test_a_header_that_is_repeated_in_a_sheet_named_after_a_split_is_no_example(tokenizer, tmp_path):
    rows = [["prompt", "completion"], ["a", "A"], ["Prompt", "Completion"], ["b", "B"]]
    part = read(tables.save_workbook(tmp_path / "a.xlsx", {"Train": rows}), tokenizer)
    assert trained_spans(part, tokenizer) == ["A</s>", "B</s>"]
    assert "1 row repeating the header" in notes(part)


def test_hidden_rows_and_number_formats_are_told_of(tokenizer, tmp_path):
    path = tables.save(tmp_path / "a.xlsx", [{"prompt": "tax?", "completion": 0.15}])
    assert "hidden" not in notes(read(path, tokenizer)) and "formats" not in notes(read(path, tokenizer))
    workbook = openpyxl.load_workbook(path)
    workbook.active["B2"].number_format = "0%"
    workbook.active.row_dimensions[2].hidden = True
    workbook.save(path)
    assert "includes 1 hidden row" in notes(read(path, tokenizer)) and "15% is 0.15" in notes(read(path, tokenizer))


def test_an_empty_table_and_one_that_is_named_as_text_are_told_of(tokenizer, tmp_path):
    files = {"a.csv": "", "b.csv": "text\n", "c.txt": "Question\tAnswer\nwhy?\tfog\n"}
    told = notes(read(write_files(tmp_path, files), tokenizer))
    assert "2 empty files: a.csv; b.csv" in told and "c.txt is read as prose" in told
