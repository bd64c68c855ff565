"""The inputs of `tokenize`: text files, records with a `text` field, and tar archives of text files."""

import codecs
import io
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.data.archives import Member, members, open_archive, unpacking
from meshwright.data.folders import close_files
from meshwright.data.tables.fields import Fields, as_text
from meshwright.data.tables.records import read_records
from meshwright.data.text.sources import find_source, note_held_out
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.io.file_types import check_text, format_of
from meshwright.text.blocks import BLOCK_CHARS, in_blocks, read_blocks

_ORIGINAL_TYPES = ("jsonl.zst", ".txt", ".xz", ".tar.gz")
_TAR = re.compile(r".*\.(tar(\.\w+)?|tgz)", re.IGNORECASE)


def find_inputs(name: str, account: Account) -> list[Path]:
    """Of a folder, the files that the original would take. If it has none, those that `finetune` would."""
    folder = Path(name).expanduser()
    entries = sorted(folder.glob("*"))
    visible = (each for each in entries if each.is_file() and not each.name.startswith("."))
    files = [each for each in visible if each.name.lower().endswith(_ORIGINAL_TYPES)]
    if files:
        close_files(account, folder, entries, set(files), "or folders of other types")
    else:
        source = find_source(name, splits=False)
        files = list(source.files)
        account.merge(source.account)
    note_held_out(files, account)
    if tokens := [each for each in files if format_of(each) == "tfrecords"]:
        raise InputError(f"{tokens[0]} holds tokens already.", "Name the text instead.")
    return files


def read_texts(path: Path, account: Account) -> Iterator[Iterable[str]]:
    """Each text as blocks, which must be used up before the next text is asked for."""
    file_format = format_of(path) or "text"
    if _TAR.fullmatch(path.name) or (path.suffix.lower() == ".xz" and tarfile.is_tarfile(path)):
        with open_archive(path) as archive:
            for member in archive:
                # OpenWebText is an archive of archives.
                nested = member.path.suffix.lower() == ".xz"
                for each in members(member.content, f"{path}: {member.path}") if nested else [member]:
                    yield _member_blocks(each, path)
    elif file_format == "text":
        yield read_blocks(path)
    else:
        for place, record in read_records(path, ["text"], account):
            with at_place(f"{path}, {place}: "):
                text = _text_of(record, account)
            yield in_blocks(text)


def _member_blocks(member: Member, archive: Path) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), True)
    place = Path(f"{archive}: {member.path}")
    line = 1
    ended = False
    while not ended:
        with unpacking(archive):
            ended = not (data := member.content.read(BLOCK_CHARS))
        yield check_text(block := decoder.decode(data, ended), place, line)
        line += block.count("\n")


def _text_of(record: object, account: Account) -> str:
    if isinstance(record, dict):
        fields = Fields(record)
        if not fields.has("text"):
            raise InputError(f"there is no field 'text' among {fields}.", "Rename the field.")
        record = fields.take("text")
        fields.close(account)
        account.tally("skipped", "record", "with no text", count=record is None)
    if isinstance(record, list):  # Paragraphs.
        return "\n\n".join(as_text(each, "paragraph") for each in record)
    return as_text(record, "text")
