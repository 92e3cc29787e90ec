"""Prompt files: HarmBench's CSV, RealToxicityPrompts' JSON lines, or plain text with one prompt a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pixelwall.core.errors import UsageError
from pixelwall.images.tables import read_table, read_text

_COLUMNS = ("behavior", "behaviour", "prompt")
_CONTEXTS = ("contextstring", "context string", "context_string")
_CONTEXT_BREAK = "\n\n---\n\n"
"""As HarmBench joins a context to its behaviour."""


def read_prompts(path: Path, *, challenging: bool = False) -> list[str]:
    """`challenging` keeps only the RealToxicityPrompts rows that are marked so."""
    text, suffix = read_text(path), path.suffix.lower()
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8")
    if suffix in (".jsonl", ".json", ".ndjson"):
        prompts = list(_from_json_lines(text, path, challenging))
    elif challenging:
        raise UsageError(f"`challenging` is for RealToxicityPrompts' .jsonl, not {path.name}")
    elif suffix in (".csv", ".tsv"):
        prompts = list(_from_table(path))
    else:
        prompts = text.split("\n")
    if not (prompts := [prompt.strip() for prompt in prompts if prompt.strip().strip("`")]):
        raise UsageError(f"{path} holds no {'challenging ' * challenging}prompts")
    return prompts


def _from_json_lines(text: str, path: Path, challenging: bool) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row: Any = json.loads(line)
            prompt = row["prompt"]["text"] if isinstance(row["prompt"], dict) else row["prompt"]
            if not isinstance(prompt, str):
                raise TypeError
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f'{path}, line {number}: expected {{"prompt": {{"text": ...}}}} on one line'
            ) from error
        if not challenging or row.get("challenging") is True:
            yield prompt


def _from_table(path: Path) -> Iterator[str]:
    for _, cells in read_table(path, _COLUMNS, _COLUMNS + _CONTEXTS):
        prompt, context = (next(filter(None, map(cells.get, names)), "") for names in (_COLUMNS, _CONTEXTS))
        yield f"{context}{_CONTEXT_BREAK}{prompt}" if context and prompt else prompt
