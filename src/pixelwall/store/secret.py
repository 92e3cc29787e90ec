"""A deployment's secret: from the environment, or from a file that is made on first use."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from pixelwall.core.errors import UsageError

log = logging.getLogger(__name__)

VARIABLE = "PIXELWALL_SECRET"
_SHORTEST = 16


def checked_secret(text: str, source: str = "the secret") -> str:
    """Without the white space around it, so that a file and a variable agree."""
    secret = text.strip()
    if len(secret) < _SHORTEST:
        raise UsageError(f"{source} has under {_SHORTEST} characters; make one with `openssl rand -hex 32`")
    return secret


def load_secret(file: Path | None = None) -> str:
    """That of `file`, else of the variable, else of the user's own file."""
    if file:
        return _read_or_make(file)
    if text := os.environ.get(VARIABLE):
        return checked_secret(text, VARIABLE)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    try:
        return _read_or_make(Path(state, "pixelwall", "secret"))
    except OSError as error:
        log.warning("the secret will last for this process only (%s): set %s", error.strerror, VARIABLE)
        return secrets.token_hex(32)


def _read_or_make(file: Path) -> str:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as staged:  # Only its owner may read it.
            print(secrets.token_hex(32), file=staged, flush=True)
            # A link never replaces a file, so replicas that start together all keep the first secret.
            with contextlib.suppress(FileExistsError):
                os.link(staged.name, file)
    try:
        return checked_secret(file.read_text("utf-8-sig"), f"the secret in {file}")
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not UTF-8 text; save it as UTF-8") from error
