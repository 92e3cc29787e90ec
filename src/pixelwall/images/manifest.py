"""CSV files that list images with their labels."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unicodedata import normalize

from pixelwall.core.errors import UsageError

_COLUMNS = ("path", "label", "domain", "picture", "use", "note")
_KEYWORDS = ("label", "use")  # Compared with fixed words, so case must not matter.


@dataclass(frozen=True, kw_only=True)
class ManifestRow:
    path: Path
    """Resolved against the manifest's folder."""
    picture: str
    """Shared by rows that show the same photo. The row's own path if the manifest does not say."""
    label: str = ""
    domain: str = ""
    use: str = ""
    note: str = ""


def read_manifest(path: str | Path) -> list[ManifestRow]:
    """Read a UTF-8 CSV with a `path` column. Unknown columns are ignored; every listed file must exist."""
    path = Path(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    try:
        return [_row(cells, path.parent, f"{path}, line {line}") for line, cells in _records(text, path)]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from error


def _records(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, which is the first row with a cell `path` under any usual delimiter."""
    lines = StringIO(text).readlines()
    start, delimiter, header = _find_header(lines, path)
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UsageError(f"{path} has more than one column named {repeated[0]}")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        cells, line = [cell.strip() for cell in row], start + reader.line_num
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: more cells than columns; quote text that holds {delimiter!r}"
            )
        if any(cells) and [cell.lower() for cell in cells] != header:
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if "path" in (header := [cell.strip().lower() for cell in row]):
                return number, delimiter, header
    raise UsageError(f"{path} has no header row with a column named path")


def _row(cells: dict[str, str], folder: Path, where: str) -> ManifestRow:
    name = cells.pop("path", "")
    if not name:
        raise UsageError(f"{where}: the path is empty")
    # A list made on Windows has backslashes, and one made on macOS may compose accents another way.
    spellings = [name, *(normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    file = next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)
    if file is None:
        raise UsageError(f"{where}: there is no file {name!r} in {folder}")
    cells |= {column: cells[column].lower() for column in _KEYWORDS if column in cells}
    return ManifestRow(path=file, picture=cells.pop("picture", "") or name, **cells)
