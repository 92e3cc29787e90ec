"""Text files and CSV tables as people save them."""

import csv
from collections.abc import Collection, Iterator
from io import StringIO
from pathlib import Path

from pixelwall.core.errors import UsageError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error


def read_table(
    path: Path, keys: Collection[str], columns: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells in `columns`, whose names are in lower case.

    The header is the first row that has one of `keys` under any usual delimiter.
    """
    lines = StringIO(read_text(path)).readlines()
    try:
        start, delimiter, header = _find_header(lines, keys, path)
        if repeated := [name for name in columns if header.count(name) > 1]:
            raise UsageError(f"{path} has more than one column named {repeated[0]}")
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            cells, line = [cell.strip() for cell in row], start + reader.line_num
            if any(cells[len(header) :]):
                raise UsageError(
                    f"{path}, line {line}: more cells than columns; quote text that holds {delimiter!r}"
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name in columns}
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from error


def _find_header(lines: list[str], keys: Collection[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if set(keys) & set(header := [cell.strip().lower() for cell in row]):
                return number, delimiter, header
    raise UsageError(f"{path} has no header row with a column named {' or '.join(keys)}")
