"""The images inside Parquet and Arrow files, such as a Hugging Face data set's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pixelwall.core.errors import ImageError
from pixelwall.images.formats import SUPPORTED, is_image, sniff
from pixelwall.images.frames import open_regular

NEEDS_PYARROW = "Parquet and Arrow files need an extra: pip install 'pixelwall[parquet]'"
_ROWS = 32  # Held at a time.


class _Cell(NamedTuple):
    column: str
    name: str
    data: bytes | None
    path: str | None = None


def is_table(name: str, head: bytes) -> bool:
    return head.startswith((b"PAR1\x15", b"ARROW1\0")) or name.lower().endswith((".parquet", ".arrow"))


def table_images(path: str) -> Iterator[tuple[str, bytes | Path]]:
    """Each image, named like `image[12]`, from binary values at any depth of lists and structs.

    Once a column is known to hold images, all its values count, so that broken ones are reported.
    """
    try:
        import pyarrow  # noqa: F401
    except ImportError as error:
        raise ImageError(NEEDS_PYARROW) from error
    with open_regular(path) as file:
        schema, batches = _open(file)
        image_columns, start = _declared_columns(schema), 0
        for batch in batches:
            cells = [
                cell
                for number, row in enumerate(batch.to_pylist(), start)
                for column, value in row.items()
                for cell in _cells(value, column, f"{column}[{number}]")
            ]
            start += batch.num_rows
            image_columns |= {cell.column for cell in cells if sniff(cell.data or b"") in SUPPORTED}
            for cell in cells:
                if cell.column in image_columns or is_image(cell.path or "", b""):
                    linked = cell.data is None and cell.path
                    yield cell.name, Path(path).parent / linked if linked else cell.data or b""


def _open(file: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    """The schema, and small batches of the columns that can hold bytes."""
    from pyarrow import ipc, parquet

    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema = table.schema_arrow
        return schema, table.iter_batches(_ROWS, columns=_binary_columns(schema), use_threads=False)
    if magic == b"ARRO":
        reader = ipc.open_file(file)
        stored = map(reader.get_batch, range(reader.num_record_batches))
    else:
        stored = reader = ipc.open_stream(file)
    columns = _binary_columns(reader.schema)
    slices = (batch.slice(row, _ROWS) for batch in stored for row in range(0, batch.num_rows, _ROWS))
    return reader.schema, (batch.select(columns) for batch in slices)


def _binary_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def _declared_columns(schema: Any) -> set[str]:
    """Columns named like images, and those that Hugging Face's metadata marks as images."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    named = {
        name for name in schema.names if name.lower() in ("image", "images") or is_image(f"x.{name}", b"")
    }
    return named | {column for name, value in (features or {}).items() for column in _marked(value, name)}


def _marked(feature: Any, column: str) -> Iterator[str]:
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return
    if feature.get("_type") == "Image":
        yield column
    elif "_type" in feature:
        yield from _marked(feature.get("feature"), column)
    else:
        for key, inner in feature.items():
            yield from _marked(inner, f"{column}.{key}")


def _cells(value: Any, column: str, name: str) -> Iterator[_Cell]:
    if isinstance(value, bytes):
        yield _Cell(column, name, value)
    elif isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        if value["bytes"] is not None or value["path"]:
            yield _Cell(column, name, value["bytes"], value["path"])
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _cells(inner, f"{column}.{key}", f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from _cells(inner, column, f"{name}[{index}]")
