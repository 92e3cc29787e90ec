"""An output folder's record of what was made and how, which lets a run resume."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.store.folder import write_atomic

SETTINGS_FILE, MANIFEST_FILE = "attack.json", "manifest.jsonl"


class Record(Settings):
    """One line of the manifest."""

    source: str
    target: str | None
    output: str
    """A file name in the manifest's folder."""
    success: bool
    passed: bool | None
    """Whether the detector let it through. None without one."""
    linf: int
    l2: float
    details: dict[str, Any]
    inputs_sha256: str
    """Of the source's and the target's pixels."""
    output_sha256: str


def file_digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


class Journal:
    """`attack.json` holds the settings, and `manifest.jsonl` one `Record` for each finished image."""

    def __init__(self, folder: Path) -> None:
        """Reads only. Lines that a kill cut short, and those whose image is gone or changed, are left out."""
        self.folder = folder
        self.records: dict[str, Record] = {}
        path = folder / MANIFEST_FILE
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                record = Record(**json.loads(line))
            except ValueError, TypeError, ValidationError:
                continue
            if file_digest(self.output(record)) == record.output_sha256:
                self.records[record.source] = record

    def output(self, record: Record) -> Path:
        return self.folder / Path(record.output).name

    def matches(self, settings: dict[str, Any]) -> bool:
        """Whether the folder's results were made with `settings`."""
        path = self.folder / SETTINGS_FILE
        return path.exists() and path.read_bytes() == _encode(settings)

    def check_is_ours(self) -> None:
        settings, manifest = self.folder / SETTINGS_FILE, self.folder / MANIFEST_FILE
        ours = settings.is_file() and all(key in settings.read_bytes() for key in (b'"preset"', b'"tiles"'))
        if not ours and (taken := [path for path in (settings, manifest) if path.exists()]):
            raise UsageError(f"{taken[0]} was not written by an attack; choose another folder")

    def begin(self, settings: dict[str, Any], stale: Collection[str], inputs: Collection[Path]) -> None:
        """Drop the results of the `stale` sources, sparing any file among `inputs`, and save the settings."""
        for source in stale:
            output = self.output(self.records.pop(source))
            if output.resolve() not in inputs:
                output.unlink(missing_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomic(self.folder / SETTINGS_FILE, _encode(settings))
        write_atomic(self.folder / MANIFEST_FILE, _lines(self.records.values()))

    def add(self, records: Collection[Record]) -> None:
        with (self.folder / MANIFEST_FILE).open("ab") as file:
            file.write(_lines(records))
            file.flush()
            os.fsync(file.fileno())


def _encode(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"


def _lines(records: Collection[Record]) -> bytes:
    return "".join(json.dumps(record.model_dump()) + "\n" for record in records).encode()
