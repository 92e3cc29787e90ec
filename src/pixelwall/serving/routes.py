"""The routes that are served. Any other may take images in a way that we do not know."""

import re
from collections.abc import Collection

from pixelwall.serving.refusals import Cause, Dialect, Refusal, excerpt

_NAME = r"[\w@:+-][\w@:+. -]*"
"""A path segment that is not `.` or `..`."""

_INSPECTED = re.compile(
    r"(/v1)?/(chat/completions|completions?|embeddings?|responses(/input_tokens)?|messages(/count_tokens)?)"
    r"|/(tokenize|detokenize)"
    r"|/api/(chat|generate|embed|embeddings|show)"
    rf"|(/v1)?/responses/{_NAME}/cancel"
)
_READ_ONLY = re.compile(
    rf"(/v1)?/(models(/{_NAME})*|responses/{_NAME}(/input_items)?|health)"
    r"|/(|ping|version|props|metrics)"
    r"|/api/(tags|ps|version)"
)
_DELETABLE = re.compile(rf"(/v1)?/responses/{_NAME}")
_BY_METHOD = {
    "POST": [_INSPECTED],
    "GET": [_READ_ONLY],
    "HEAD": [_READ_ONLY],
    "DELETE": [_DELETABLE],
    "OPTIONS": [_INSPECTED, _READ_ONLY],
}


def check_route(method: str, path: str, also: Collection[str]) -> None:
    patterns = _BY_METHOD.get(method)
    if not patterns or not (path in also or any(pattern.fullmatch(path) for pattern in patterns)):
        raise Refusal(
            Cause.UNKNOWN_ROUTE,
            f"The image firewall does not serve {method} {excerpt(path)}. "
            "Its operator can add a JSON route with --allow-route.",
        )


def dialect_of(path: str) -> Dialect:
    if path.startswith("/api/"):
        return "ollama"
    return "anthropic" if path.removeprefix("/v1").startswith("/messages") else "openai"
