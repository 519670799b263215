"""Results as JSON Lines, and as CSV that is safe to open in a spreadsheet."""

import base64
import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import msgspec
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from pyarrow import csv

from jobs.errors import UsageError
from jobs.inputs.batch import python_values

# Spreadsheets run a cell that begins like this, unless it is just a number. The syntax is RE2's.
_FORMULA = r"^(?:[\t\r]|[\pZ\pC]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NUMBER = r"^[+-]?[0-9]*[.,]?[0-9]*(?:[eE][+-]?[0-9]+)?$"
_JSON = msgspec.json.Encoder(decimal_format="number")


def records(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        names = table.column_names
        for values in zip(*map(_values, table.columns), strict=True):
            yield dict(zip(names, values, strict=True))


def write_jsonl(file: IO[bytes], rows: Iterable[dict[str, Any]]) -> None:
    file.writelines(_JSON.encode(row) + b"\n" for row in rows)


def write_csv(file: IO[bytes], names: list[str], tables: Iterable[pa.Table], delimiter: str) -> None:
    # Without a byte-order mark, Excel does not read UTF-8.
    file.write(codecs.BOM_UTF8)
    options = csv.WriteOptions(include_header=False, delimiter=delimiter, eol="\r\n")
    header = pa.table([[name] for name in names], names)
    for table in chain([header], tables):
        csv.write_csv(pa.table(list(map(_cells, table.columns)), names), file, options)


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind in (pa.float32(), pa.float64()):
        return column
    if kind not in (pa.string(), pa.large_string()):
        column = pa.array(map(_text, _values(column)), pa.large_string())
    is_formula = pc.and_not(*(pc.match_substring_regex(column, each) for each in (_FORMULA, _NUMBER)))
    return pc.if_else(is_formula, pc.binary_replace_slice(column, 0, 0, "'"), column)


def _text(value: Any) -> str | None:
    if isinstance(value, dict | list):
        return _JSON.encode(value).decode()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if value is None else str(value)


def _values(column: pa.ChunkedArray) -> list[Any]:
    try:
        return python_values(column)
    except ValueError, OverflowError:
        raise UsageError("A value of the input has no form as text. Export as Parquet.") from None
