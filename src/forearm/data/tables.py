"""Reading a data file of any supported format as rows with named columns."""

__lazy_modules__ = ["openpyxl", "pyarrow.parquet", "zipfile"]

import csv
import gzip
import io
import json
import logging
import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
import pyarrow.parquet

from forearm.core.errors import InputError
from forearm.data.hub import resolve_hub_path

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 512 * 2**20
MAX_TEXT_CHARS = 200_000
MAX_HEADER_LINE_NUMBER = 20
"""Titles and notes can precede a table's header."""
DELIMITERS = ",;\t|"
MAX_LOGGED_COLUMN_COUNT = 20
COLUMN_NAME_PATTERN = re.compile(r"(?:[\w#()/:-]+ ?){0,3}+")
ENCODING_HINT = (
    "It may be UTF-16 or Windows-1252, which Excel and PowerShell write. "
    'Save it as UTF-8 (in Excel, "CSV UTF-8" or .xlsx)'
)

RawRows = Iterator[tuple[str, Any]]
"""Each row's location within its file, and its unvalidated value."""


def is_null(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    return is_null(value) or value in ([], {}) or (isinstance(value, str) and value.strip() in ("", "[]"))


@dataclass(frozen=True)
class Row:
    """One row of a file. Column lookup ignores letter case and surrounding whitespace."""

    location: str
    cells: Mapping[str, Any]
    nested_fields: set[str] = field(default_factory=set, compare=False)
    """The parts of cells that a parser found, which are ignored unless they are in `read_fields`."""
    read_fields: set[str] = field(default_factory=set, compare=False)

    @cached_property
    def values_by_column(self) -> dict[str, list[Any]]:
        """The cells by normalized column name. Access does not mark a column as read."""
        values_by_column: dict[str, list[Any]] = {}
        for name, value in self.cells.items():
            values_by_column.setdefault(_normalize_column_name(name), []).append(value)
        return values_by_column

    def get_value(self, column: str) -> Any:
        """Return the cell in `column`, or None if the row has no such column. Marks `column` as read."""
        if (values := self.values_by_column.get(column)) is None:
            return None
        if len(values) > 1:
            raise self.make_error(f"more than one column is named {column}")
        self.read_fields.add(column)
        return values[0]

    def has_column(self, column: str) -> bool:
        return column in self.values_by_column

    def find_column(self, columns: Iterable[str]) -> str:
        """Return the first of `columns` whose cell is not blank, or an empty string."""
        for column in columns:
            if column in self.values_by_column and not all(map(is_blank, self.values_by_column[column])):
                return column
        return ""

    def get_text(self, column: str, *, required: bool = False) -> str:
        text = self.convert_to_text(self.get_value(column), column)
        if required and not text:
            raise self.make_missing_error(column)
        return text

    def make_missing_error(self, column: str) -> InputError:
        if self.has_column(column):
            return self.make_error(f"{column} is empty")
        column_names = ", ".join(map(str, self.cells))[:200]
        return self.make_error(f"no {column} column. The columns are: {column_names}")

    def convert_to_text(self, value: object, description: str) -> str:
        """Convert a scalar to a stripped NFC string. `description` names `value` in error messages."""
        if is_null(value):
            return ""
        if isinstance(value, dict | list):
            raise self.make_error(f"{description} must be a string, not a {type(value).__name__}")
        text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()
        if len(text) > MAX_TEXT_CHARS:
            raise self.make_error(f"{description} is longer than the limit of {MAX_TEXT_CHARS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.make_error(f"{description} contains an unpaired surrogate") from error
        return text

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.location}: {cause}.")


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    column_names: list[str]


def read_rows(path: Path, columns: Sequence[str], suffix: str = "") -> list[Row]:
    """Read the non-blank rows of `path`. `suffix` overrides the format that the file name implies.

    A table's header is the first line that names one of `columns`. A `.txt` line is read as `columns[0]`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_TEXT_CHARS))
    path = resolve_hub_path(path)
    is_gzipped = path.suffix.lower() == ".gz"
    suffix = suffix or (path.with_suffix("") if is_gzipped else path).suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if suffix not in READERS:
            raise ValueError(f"its name must end in one of {', '.join(READERS)}")
        with gzip.open(path) if is_gzipped else open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        _check_decompressed_size(len(data))
        rows = [Row(f"{path}, {location}", cells) for location, cells in READERS[suffix](data, columns)]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}). {ENCODING_HINT}.") from error
    except RecursionError as error:
        raise InputError(f"Cannot read {path}: it is nested too deeply.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    for row in rows:
        if not isinstance(row.cells, dict):
            raise row.make_error("expected an object with named fields")
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def log_ignored_columns(rows: Iterable[Row], path: Path) -> None:
    """Name the columns and nested fields that have a value which no parser read. Call it after parsing."""
    ignored_fields: set[str] = set()
    for row in rows:
        ignored_fields |= row.nested_fields - row.read_fields
        unread_columns = row.values_by_column.keys() - row.read_fields - ignored_fields
        ignored_fields.update(column for column in unread_columns if row.find_column((column,)))
    if ignored_fields:
        _log_once(path, ", ".join(name[:60] for name in sorted(ignored_fields)[:MAX_LOGGED_COLUMN_COUNT]))


@cache
def _log_once(path: Path, column_names: str) -> None:
    logger.warning("Ignored columns in %s: %s.", path, column_names)


@lru_cache(maxsize=1024)
def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _check_decompressed_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"it decompresses to more than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def _decode_text(data: bytes) -> io.StringIO:
    text = data.decode("utf-8-sig")
    if "\0" in text:
        raise ValueError(f"it contains NUL bytes, so it is not UTF-8 text. {ENCODING_HINT}")
    return io.StringIO(text, newline="")


def _enumerate_rows(rows: Iterable[Any]) -> RawRows:
    return ((f"row {row_number}", row) for row_number, row in enumerate(rows, 1))


def _list_headers(stream: io.StringIO, columns: Sequence[str]) -> Iterator[_Header]:
    """Yield the first lines of `stream` in which a delimiter yields one of `columns`."""
    for line_number, line in enumerate(islice(stream, MAX_HEADER_LINE_NUMBER), 1):
        for delimiter in DELIMITERS:
            names = next(csv.reader([line[:MAX_TEXT_CHARS]], delimiter=delimiter, skipinitialspace=True), [])
            if any(_normalize_column_name(name) in columns for name in names):
                yield _Header(line_number, delimiter, names)
                break


def _find_header(stream: io.StringIO, columns: Sequence[str]) -> _Header:
    """Advance `stream` past the header."""
    headers = list(_list_headers(stream, columns))
    if not headers:
        raise ValueError(
            f"no header in its first {MAX_HEADER_LINE_NUMBER} lines has a column named "
            f"{_format_names(columns)}"
        )
    header = headers[0]
    names = [_normalize_column_name(name) for name in header.column_names if name.strip()]
    if len(names) == 1 and names != [columns[0]]:  # possibly a title, such as "Conversations"
        header = next(
            (other for other in headers if columns[0] in map(_normalize_column_name, other.column_names)),
            header,
        )
    stream.seek(0)
    for _ in range(header.line_number):
        stream.readline()
    return header


def _format_names(columns: Sequence[str]) -> str:
    return " or ".join(columns[:2])


def _read_delimited(data: bytes, columns: Sequence[str], *, delimiter: str = "") -> RawRows:
    stream = _decode_text(data)
    header = _find_header(stream, columns)
    header = header._replace(delimiter=delimiter or header.delimiter)
    normalized_names = [_normalize_column_name(name) for name in header.column_names if name.strip()]
    if len(normalized_names) != len(set(normalized_names)):
        raise ValueError(f"the header on line {header.line_number} names a column twice")
    names = [
        name if name.strip() else f"unnamed_{number}" for number, name in enumerate(header.column_names, 1)
    ]
    reader = csv.reader(stream, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            location = f"line {header.line_number + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header.column_names) :]):
                raise ValueError(
                    f"{location} has more cells than the header. "
                    f"Quote any value that contains {header.delimiter!r}"
                )
            if cells[:1] == ["```"]:
                raise ValueError(f"{location} is a Markdown fence. Remove it, and the one above the header")
            is_markdown_rule = header.delimiter == "|" and not "".join(cells).strip(" :-")
            is_repeated_header = len(normalized_names) > 1 and cells == header.column_names
            if any(cell.strip() for cell in cells) and not is_markdown_rule and not is_repeated_header:
                named_cells = zip(names, header.column_names, cells, strict=False)
                yield location, {name: cell for name, title, cell in named_cells if (title + cell).strip()}
    except csv.Error as error:
        raise ValueError(f"line {header.line_number + reader.line_num}: {error}") from error


def _read_json_lines(data: bytes, columns: Sequence[str]) -> RawRows:
    for line_number, line in enumerate(_decode_text(data), 1):
        try:
            if line.strip():
                yield f"line {line_number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line_number} is not JSON: {error.msg}") from error


def _read_json(data: bytes, columns: Sequence[str]) -> RawRows:
    try:
        rows = json.load(_decode_text(data))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return _read_json_lines(data, columns)  # `Dataset.to_json` writes JSON Lines under any name
    if isinstance(rows, dict) and isinstance(rows.get("results"), dict):  # promptfoo's results.json
        rows = rows["results"].get("results")
    if not isinstance(rows, list):
        raise ValueError("its top-level value must be a list of rows")
    return _enumerate_rows(rows)


def _read_text_lines(data: bytes, columns: Sequence[str]) -> RawRows:
    """Read one value per line, unless the file is a table with a header, or JSON Lines."""
    lines = [(number, line.strip()) for number, line in enumerate(_decode_text(data), 1) if line.strip()]
    if not lines:
        return iter(())
    for header in _list_headers(_decode_text(data), columns):
        names = [name.strip() for name in header.column_names]
        if len(names) > 1 and all(map(COLUMN_NAME_PATTERN.fullmatch, names)):
            return _read_delimited(data, columns)
    with suppress(json.JSONDecodeError):
        first_row = json.loads(lines[0][1])
        if isinstance(first_row, dict) and any(_normalize_column_name(name) in columns for name in first_row):
            return _read_json_lines(data, columns)
    table_line_numbers = [number for number, line in lines if "\t" in line or line[0] == line[-1] == "|"]
    if 2 * len(table_line_numbers) > len(lines):
        raise ValueError(
            f"it looks like a table from line {table_line_numbers[0]}, but has no header. "
            f"Add a header line with a column named {columns[0]}"
        )
    if _normalize_column_name(lines[0][1].strip('"')) in columns:
        # A spreadsheet quotes the cells of a single column too.
        if any(line.startswith('"') for _, line in lines):
            return _read_delimited(data, columns, delimiter="\t")
        del lines[0]
    return ((f"line {number}", {columns[0]: line}) for number, line in lines)


def _read_parquet(data: bytes, columns: Sequence[str]) -> RawRows:
    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    _check_decompressed_size(sum(row_group.total_byte_size for row_group in row_groups))
    return _enumerate_rows(file.read().to_pylist())


def _convert_sheet_to_csv(sheet: Any) -> bytes:
    sheet.reset_dimensions()
    rows = [tuple(row) for row in sheet.values]
    # A sheet omits a row's trailing empty cells.
    column_count = max(map(len, rows), default=0)
    stream = io.StringIO()
    csv.writer(stream).writerows(row + (None,) * (column_count - len(row)) for row in rows)
    return stream.getvalue().encode()


def _read_workbook(data: bytes, columns: Sequence[str]) -> RawRows:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        _check_decompressed_size(sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        matching_tables = []
        for table in map(_convert_sheet_to_csv, workbook.worksheets):
            with suppress(ValueError):
                _find_header(_decode_text(table), columns)
                matching_tables.append(table)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError("it is not an xlsx workbook") from error
    if len(matching_tables) != 1:
        raise ValueError(
            f"exactly one sheet must have a column named {_format_names(columns)}, "
            f"but {len(matching_tables)} do"
        )
    return _read_delimited(matching_tables[0], columns)


READERS: dict[str, Callable[[bytes, Sequence[str]], RawRows]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".txt": _read_text_lines,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
}
