"""`pixelwall serve`."""

import inspect
import logging
import os
from typing import Annotated, Any

import typer

from pixelwall.cli.terminal import note
from pixelwall.serving.config import ServerConfig, variable_name

_LIMIT_WORDS = ("max_", "_mb", "_timeout", "workers")


def command(**options: Any) -> None:
    """Run the firewall in front of a model server, or on its own as a scan API and page.

    Every option can also be set by a variable, such as PIXELWALL_MAX_IMAGES.
    """
    config = ServerConfig.from_env(**{name: value for name, value in options.items() if value is not None})

    import torch

    from pixelwall.serving.gate import Gate
    from pixelwall.serving.server import Server

    def announce() -> None:
        role = f"Guarding {config.upstream} ({config.action})" if config.upstream else "Scan page and API"
        for what, url in zip((role, "Scan page and API"), server.urls, strict=False):
            note(f"{what} at {url}")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    server = Server(config)
    if "OMP_NUM_THREADS" not in os.environ:  # The workers share the cores rather than fight over them.
        torch.set_num_threads(max(1, torch.get_num_threads() // config.workers))
    server.run(Gate.load(config), announce)


def _option(name: str) -> inspect.Parameter:
    """Each setting is described once, in `ServerConfig`."""
    field = ServerConfig.model_fields[name]
    repeatable = field.default == ()
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=field.description,
        envvar=variable_name(name),
        show_envvar=False,
        rich_help_panel="Limits" if any(word in name for word in _LIMIT_WORDS) else None,
    )
    kind: Any = list[str] | None if repeatable else field.annotation
    default = None if repeatable else field.default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


_FIRST = ("upstream", "host", "port", "action")
command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_option(name) for name in dict.fromkeys((*_FIRST, *ServerConfig.model_fields))]
)
