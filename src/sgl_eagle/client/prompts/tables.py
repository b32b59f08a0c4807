"""The rows of CSV, TSV and Parquet files, as records."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from sgl_eagle.client.prompts import files
from sgl_eagle.client.prompts.files import BrokenFileError, FileRecord
from sgl_eagle.client.prompts.values import no_such_field

_HEADER_LINES = 10  # Spreadsheets put a title, or `sep=;`, above the header.
_BATCH_ROWS = 32


def _lines(file: TextIO) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(files.MAX_RECORD_CHARACTERS + 1)):
            return
        files.check_record_length(len(line), f"line {number}")
        yield line.removeprefix("\ufeff")


def _names(header: list[str], wanted: Collection[str]) -> list[str]:
    """Column names as the record forms spell them, whatever their case and padding."""
    spelling = {name.strip().lower(): name for name in wanted}
    return [spelling.get(name := cell.strip().lower(), name) for cell in header]


def _find_header(
    lines: Iterator[str], delimiters: str, wanted: Collection[str]
) -> tuple[int, str, list[str]]:
    """The first line that names a wanted column: its number, its delimiter and its names."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        first = first or line.strip()
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if not set(names := _names(cells, wanted)).isdisjoint(wanted):
                return number, delimiter, names
    cause = no_such_field(wanted, [first]) if first else "there is none, so it holds no prompts"
    raise BrokenFileError(f"header: {cause}")


def csv_records(file: TextIO, suffix: str, wanted: Collection[str]) -> Iterator[FileRecord]:
    """`wanted` names the columns that may hold the prompts."""
    csv.field_size_limit(files.MAX_RECORD_CHARACTERS)
    lines = _lines(file)
    above, delimiter, names = _find_header(lines, "\t,;" if suffix == ".tsv" else ",;\t", wanted)
    if twice := [name for name in (*wanted, "system") if names.count(name) > 1]:
        raise BrokenFileError(f"line {above}: two columns are named {twice[0]}. Rename one")
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=len(names) > 1)
    number = above + 1
    try:
        for row in rows:
            if len(names) == 1:  # A lone column's delimiters are text, quoted or not.
                row = [delimiter.join(row)]
            if any(row[len(names) :]):
                cause = f"it has more cells than the header. Quote a cell that holds {delimiter!r}"
                yield FileRecord(number, ValueError(cause))
            elif "".join(row).strip() and _names(row, wanted) != names:  # Joined files repeat it.
                yield FileRecord(number, dict(zip(names, row, strict=False)))
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise BrokenFileError(
            f'line {number}: not valid CSV: {error}. Put a cell in quotes, and double each " in it'
        ) from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def parquet_records(path: Path, wanted: Collection[str]) -> Iterator[FileRecord]:
    import pyarrow  # Here, as it takes 50 MB and no other format needs it.
    from pyarrow import parquet

    with files.open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            files.check_size(path, sum(group.total_byte_size for group in groups), "unpacked to ")
            # No form has a time, and one in nanoseconds converts only with pandas.
            columns = [f.name for f in table.schema_arrow if not pyarrow.types.is_temporal(f.type)]
            if set(names := _names(columns, wanted)).isdisjoint(wanted):
                raise BrokenFileError(f"schema: {no_such_field(wanted, columns)}")
            number = size = 0
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                size += batch.nbytes  # The metadata counts a repeated value once.
                files.check_size(path, size, "unpacked to ")
                for row in batch.rename_columns(names).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    files.check_record_length(len(repr(row)), f"row {number}")
                    yield FileRecord(number, {k: _without_nulls(v) for k, v in row.items()})
        except (pyarrow.ArrowException, ValueError, KeyError) as error:
            raise BrokenFileError(
                f"as Parquet: {str(error).rstrip('.')}. Export it again"
            ) from None
