"""CSV files that list images with their labels."""

from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from pixelwall.core.errors import UsageError
from pixelwall.images.tables import read_table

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
    rows = read_table(path, ("path",), _COLUMNS)
    return [_row(cells, path.parent, f"{path}, line {line}") for line, cells in rows]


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
