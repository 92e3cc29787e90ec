"""The `pixelwall` entry point."""

import pkgutil
import sys
import traceback
import warnings
from importlib import import_module

import typer

from pixelwall.cli import commands
from pixelwall.core.errors import PixelwallError

EXIT_FAILED = 2


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Stop adversarial images before they reach a vision model.")(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module.name}").command
        app.command(module.name.replace("_", "-"))(command)
    return app


def main() -> None:
    # A damaged file can cause thousands, none of which names it; its verdict gives the cause.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        build_app()()
    except (PixelwallError, OSError) as error:
        print(f"pixelwall: {error}", file=sys.stderr)
        sys.exit(EXIT_FAILED)
    except Exception:
        # Python's own exit status for a crash is 1, which `scan` uses for "adversarial".
        traceback.print_exc()
        sys.exit(EXIT_FAILED)
