import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from meshwright.compat.mtj.repack import Repacking, repack
from meshwright.compat.mtj.wikitext import detokenize
from meshwright.io.account import Account
from meshwright.text.tokenizer import Tokenizer
from tests.compat.mtj.test_records import tokens_in
from tests.support import tiny

TEXTS = [tiny.prose(40 + 9 * seed, seed) + "\nEnd é." for seed in range(5)]


def ids(model, text):
    return [*tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids, tiny.EOS]


def in_rows(tokens, width):
    return [tokens[start : start + width] for start in range(0, len(tokens) - width + 1, width)]


def tar(path, files):
    with tarfile.open(path, f"w:{Path(path).suffix[1:]}") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    with xopen(name, "wt", encoding="utf-8", threads=0) as file:
        file.write(text)


@pytest.fixture
def tokenize(command, gpt2):
    def call(line):
        status, output, errors = command(f"tokenize {line} out --tokenizer {gpt2} --seq-len 31 --json")
        assert status == 0, errors
        result = json.loads(output)
        assert Path(result["path"]).name == f"out_{result['sequences']}.tfrecords"
        return tokens_in(result["path"]), result, errors

    return call


def test_every_kind_of_input_gives_the_same_rows(tokenize, gpt2):
    files = {f"texts/{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
    for name, data in files.items():
        write(name, data.decode())
    write("texts/notes.md", "Not an input of the original.")
    write("one.TXT", "\ufeff" + "</s>".join(TEXTS).replace("\n", "\r\n") + "</s>")
    write("one.txt.xz", "</s>".join(TEXTS))
    records = [{"text": TEXTS[0], "meta": {}}, TEXTS[1], {"Text": [TEXTS[2]]}, {"text": "</s>".join(TEXTS[3:])}]
    write("a.jsonl.zst", "".join(json.dumps(each) + "\n" for each in records))
    tar("a.tar.gz", {"texts/._0.txt": b"\0\5", **files})
    tar("urlsf_subset00-1_data.xz", files)
    tar("openwebtext.tar.xz", {"openwebtext/urlsf_subset00-1_data.xz": Path("urlsf_subset00-1_data.xz").read_bytes()})
    tokens = [token for text in TEXTS for token in ids(gpt2, text)]
    for name in ("texts", "one.TXT", "one.txt.xz", "a.jsonl.zst", "a.tar.gz", *map(str, Path().glob("[uo][rp]*.xz"))):
        rows, result, _ = tokenize(f"--preserve-data-order --output-dir made/here {name}")
        assert (rows, result["documents"], result["dropped_tokens"]) == (in_rows(tokens, 32), 5, len(tokens) % 32), name
    assert len(list(Path("made/here").iterdir())) == 1


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 3), st.booleans(), st.sampled_from([0, 13]), st.integers(16, 60))
def test_shuffling_and_repacking_by_their_definition(gpt2, tmp_path_factory, seed, epochs, in_order, least, width):
    folder = tmp_path_factory.mktemp("repacked")
    texts = [*TEXTS, "bell " * 150]
    (folder / "a.txt").write_text("</s>".join(texts))
    generator, documents, expected = random.Random(seed), [ids(gpt2, text) for text in texts], []
    shuffle = (lambda items: None) if in_order else generator.shuffle
    for _ in range(epochs):
        shuffle(documents)
        tokens = list(itertools.chain(*documents))
        rows = [row for row in in_rows(tokens, width) if len(set(row)) >= least]
        shuffle(rows)
        expected += rows
        documents = [tokens[len(tokens) // width * width :], *rows] if in_order else documents
    how = Repacking(width - 1, min_unique_tokens=least, epochs=epochs, seed=seed, preserve_order=in_order)
    repacked = repack([folder / "a.txt"], folder, "a", Tokenizer(gpt2), how, Account())
    assert tokens_in(repacked.path) == expected


def test_normalising_and_excluding(tokenize, gpt2):
    write("a.txt", "the keeperâ€™s ﬁrst bell ( at 1 @.@ 5 ) , rang\n" * 20 + "bell " * 200)
    flags = "--normalize-with-ftfy --normalize-with-wikitext-detokenize --min-unique-tokens 5 --verbose"
    rows, result, errors = tokenize(f"--preserve-data-order {flags} a.txt")
    assert rows[:3] == in_rows(ids(gpt2, "the keeper's first bell (at 1.5), rang\n" * 20), 32)[:3]
    assert result["excluded_sequences"] == errors.count("Excluded") > 0


def test_wikitext():
    text = " = = Tide = = \n The ships ' N masts , \" 3 @,@ 000 \" [ sic ] : a well @-@ lit 9 ° bay . It 's so ( \n"
    assert detokenize(text) == " == Tide ==\nThe ships'N masts, \"3,000\" [sic]: a well-lit 9°bay. It's so (\n"
    assert detokenize("( " * 500_000) == "( " * 500_000


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.txt", lambda name: write(name, "Too short."), "one sequence takes 2,049"),
        ("a.txt", lambda name: Path(name).write_bytes(b"one\ntw\xff"), "a.txt, line 2: not UTF-8"),
        ("a.jsonl.zst", lambda name: write(name, '{"text": "a"}\n{"body": "b"}\n'), "line 2: there is no field 'text'"),
        ("a.tar.gz", lambda name: tar(name, {"in/b.txt": b"\xff"}), "a.tar.gz: in/b.txt, line 1: not UTF-8"),
        ("a.tar.gz", lambda name: tar(name, {"../b.txt": b"b"}), "escapes the archive"),
        ("a.tar.gz", lambda name: write(name, "no archive"), "Cannot unpack"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(command, gpt2, name, make, message):
    make(name)
    status, _, errors = command(f"tokenize {name} out --tokenizer {gpt2}")
    assert status == 2 and message in errors and [each.name for each in Path().iterdir()] == [name]
