"""JSON in and out. The upstream gets only what was serialised here, so it cannot parse it another way."""

import json
import math
from collections import Counter
from typing import Any

import orjson

from pixelwall.serving.refusals import Cause, Refusal, excerpt

MAX_VALUES = 2_000_000
"""A parsed value takes some twenty times its size in the request, so the byte limit alone is not enough."""


def parse_body(data: bytes, max_depth: int) -> dict[str, Any]:
    if len(data) > MAX_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise Refusal(Cause.TOO_LARGE, f"The request has over {MAX_VALUES:,} commas and brackets.")
    try:
        body = json.loads(data, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        raise Refusal(Cause.MALFORMED, f"The request is not valid JSON: {excerpt(error)}") from None
    if not isinstance(body, dict):
        raise Refusal(Cause.MALFORMED, "The request must be a JSON object.")
    check_depth(body, max_depth)
    return body


def check_depth(body: dict[str, Any], max_depth: int) -> None:
    level: list[Any] = [body]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise _too_deep(max_depth)


def dump_body(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:  # Valid JSON that orjson lacks: huge integers and lone surrogates.
        return json.dumps(body, separators=(",", ":")).encode()


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Refusal(Cause.MALFORMED, f"The key {excerpt(key)!r} appears twice in one object.")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _too_deep(max_depth: int) -> Refusal:
    return Refusal(Cause.MALFORMED, f"The request is nested more than {max_depth} deep (--max-depth).")
