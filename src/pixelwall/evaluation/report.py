"""One HTML file that holds everything it shows, and runs no script."""

import json
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image, ImageOps

from pixelwall.evaluation.config import Config
from pixelwall.evaluation.findings import Cell, Estimate, Findings
from pixelwall.stats.rates import Rate

_SIDE = 224


def render(config: Config, summary: Mapping[str, Any], findings: Mapping[str, Findings]) -> str:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    pages.filters.update(parts=_parts, jpeg=_jpeg, svg=lambda svg: _address("svg+xml", svg))
    settings = json.dumps(config.table, indent=1, ensure_ascii=False, default=str)
    template = pages.get_template("report.html")
    return template.render(
        config=config, summary=summary, findings=_without_repeats(findings), settings=settings
    )


def _without_repeats(findings: Mapping[str, Findings]) -> dict[str, Findings]:
    """Studies that share attacks or fits would show the same examples and figures again."""
    shown: list[object] = []
    kept = {}
    for name, found in findings.items():
        figures = [each for each in found.figures if each not in shown]
        examples = [each for each in found.examples if each not in shown]
        kept[name] = replace(found, figures=figures, examples=examples)
        shown += [*figures, *examples]
    return kept


def _parts(cell: Cell) -> dict[str, str]:
    """A figure, and the small print under it."""
    if isinstance(cell, Rate) and cell.value is not None:
        low, high = cell.interval
        return {
            "figure": f"{cell.value:.1%}",
            "small": f"{low * 100:.1f} to {high * 100:.1f}; {cell.hits}/{cell.total}",
        }
    if isinstance(cell, Estimate):
        spread = " to ".join(cell.written(end).removesuffix("%") for end in cell.interval or ())
        paper = {} if cell.reference is None else {"paper": f"paper {cell.written(cell.reference)}"}
        return {"figure": cell.written(cell.value), "small": spread} | paper
    return {"text": cell} if isinstance(cell, str) else {"figure": "", "small": ""}


def _jpeg(picture: Image.Image) -> str:
    shown = ImageOps.contain(picture, (_SIDE * 3 // 2, _SIDE)) if max(picture.size) > _SIDE else picture
    shown.save(file := BytesIO(), "JPEG", quality=90, subsampling=0)
    return _address("jpeg", file.getvalue())


def _address(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(data).decode()}"
