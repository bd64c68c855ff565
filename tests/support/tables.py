"""Saves the same records in every format of table."""

import csv
import json

import openpyxl
import pyarrow
import pyarrow.parquet

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet")


def save(path, records):
    """In the format that the name says. Where a cell cannot nest, it holds JSON text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(name for record in records for name in record))
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".parquet":
        table = pyarrow.table({name: [record.get(name) for record in records] for name in names})
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".xlsx":
        save_workbook(path, {"Sheet1": _rows(names, records)})
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(_rows(names, records))
    return path


def _rows(names, records):
    return [names, *([_cell(record.get(name)) for name in names] for record in records)]


def _cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


def save_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path
