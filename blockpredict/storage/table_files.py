"""Writing a table as CSV or Parquet, a batch of rows at a time."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import import_extra, require_extra
from blockpredict.storage.locations import is_url

Rows = NDArray[np.void]  # each field is a column, of numbers or of text
_ROWS_AT_ONCE = 2**16
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def checked_table_path(path: str) -> str:
    """Refuse a path that `write_table` can't write. It is a validator for the config."""
    if is_url(path) or not path.lower().endswith((".csv", ".parquet")):
        raise ValueError("must be a local file whose name ends in .csv or .parquet")
    if _is_parquet(path):
        require_extra("pyarrow", "parquet")
    return path


def write_table(draft: Path, path: str, columns: np.dtype[np.void], rows: Iterable[Rows]) -> None:
    """Write `draft` in the format that `path` names. The bytes don't depend on the batches."""
    write = _write_parquet if _is_parquet(path) else _write_csv
    write(draft, columns, _in_equal_batches(rows, columns))


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _in_equal_batches(batches: Iterable[Rows], columns: np.dtype[np.void]) -> Iterator[Rows]:
    held, count = np.empty(_ROWS_AT_ONCE, columns), 0
    for rows in batches:
        while taken := min(len(rows), _ROWS_AT_ONCE - count):
            held[count : count + taken], rows, count = rows[:taken], rows[taken:], count + taken
            if count == _ROWS_AT_ONCE:
                yield held
                count = 0
    if count:
        yield held[:count]


def _write_parquet(draft: Path, columns: np.dtype[np.void], batches: Iterable[Rows]) -> None:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    names = columns.names or ()
    schema = arrow.schema([(name, arrow.from_numpy_dtype(columns[name])) for name in names])
    with draft.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for rows in batches:
            writer.write_table(arrow.table([rows[name].copy() for name in names], schema=schema))


def _write_csv(draft: Path, columns: np.dtype[np.void], batches: Iterable[Rows]) -> None:
    names = columns.names or ()
    with draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(map(_as_text, names))
        # One format for a whole line is three times as fast as the csv module.
        line = ",".join("%.12g" if columns[name].kind == "f" else "%s" for name in names) + "\r\n"
        for rows in batches:
            for start in range(0, len(rows), 4096):  # Python's numbers are large
                part = rows[start : start + 4096]
                cells = (_cells(part[name]) for name in names)
                file.writelines(map(line.__mod__, zip(*cells, strict=True)))


def _cells(column: NDArray[np.generic]) -> Iterable[object]:
    values = column.tolist()
    if column.dtype.kind != "U":
        return values  # type: ignore[no-any-return]
    return map({text: _quoted(_as_text(text)) for text in set(values)}.get, values)


def _as_text(text: str) -> str:
    """Keep a spreadsheet from taking a text for a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\r\n') else text
