"""A scan into a JSON Lines or Parquet file, which carries on after a kill."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from pixelwall.bulk.journal import Journal
from pixelwall.bulk.scanning import Job, Result
from pixelwall.bulk.tables import NEEDS_PYARROW
from pixelwall.core.errors import UsageError
from pixelwall.images.walk import Found, PathArgument, walk
from pixelwall.store.folder import atomic_file

Scanner = Callable[[Iterator[Job]], Iterable[Result]]
"""Gives every result of the jobs. Files may come in any order, but one file's results may not."""

_ROW_GROUP = 20_000


def check_destination(out: Path) -> None:
    if out.suffix not in _WRITERS:
        raise UsageError(f"the results file must end in .jsonl or .parquet, and {out.name!r} does not")
    if out.suffix == ".parquet" and not find_spec("pyarrow"):
        raise UsageError(NEEDS_PYARROW)
    if out.exists():
        raise UsageError(f"{str(out)!r} exists; delete it or choose another name")


def scan_to_file(
    paths: Iterable[PathArgument],
    out: Path,
    scanner: Scanner,
    *,
    fingerprint: str,
    on_progress: Callable[[Result, int], object] | None = None,
) -> Counter[str]:
    """Scan into `out`, and count the outcomes. `out` appears only when it is complete.

    Until then progress is kept in `<out>.progress`, and calling again carries on from there.
    `on_progress` gets each new result, and the number of files found to have been done before.
    """
    check_destination(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    progress = out.with_name(f"{out.name}.progress")
    outcomes: Counter[str] = Counter()

    def is_ours(found: Found) -> bool:
        named = progress.name in found.path and Path(found.path).name.removesuffix("-wal") == progress.name
        return named and Path(found.path).parent.resolve() == out.parent.resolve()

    def rows(results: Iterable[Result]) -> Iterator[dict[str, Any]]:
        for result in results:
            outcomes.update(filter(None, [result.outcome]))
            if result.verdict is not None:
                yield result.as_dict()

    with closing(Journal(progress, f"{fingerprint} {version('pixelwall')}")) as journal:
        for result in scanner(journal.jobs(found for found in walk(paths) if not is_ours(found))):
            journal.record(result)
            if on_progress:
                on_progress(result, journal.finished_before)
        with atomic_file(out) as staged:
            _WRITERS[out.suffix](rows(journal.results()), staged)
    progress.unlink()
    return outcomes


def _write_json_lines(rows: Iterator[dict[str, Any]], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _write_parquet(rows: Iterator[dict[str, Any]], path: Path) -> None:
    import pyarrow
    from pyarrow import parquet

    text, number = pyarrow.string(), pyarrow.float64()
    schema = pyarrow.schema(
        {"path": text, "verdict": text, "score": number, "threshold": number, "kind": text, "reason": text}
    )
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP)):
            for row in group:  # Parquet strings are UTF-8, which a file name need not be.
                row.update({key: row[key].encode(errors="backslashreplace") for key in ("path", "reason")})
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


_WRITERS = {".jsonl": _write_json_lines, ".parquet": _write_parquet}
