"""Seeded splits that keep all versions of a picture on one side."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from pixelwall.core.errors import UsageError


def split_by_picture[Item](
    items: Iterable[Item], fractions: Sequence[float], *, picture: Callable[[Item], str] = str, seed: int = 0
) -> list[list[Item]]:
    """One list for each fraction of the pictures. The items' order does not affect where a picture lands."""
    if not fractions or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
        raise UsageError(f"the fractions of a split must add up to 1, and {list(fractions)} do not")
    named = [(picture(item), item) for item in items]
    shuffled = sorted(
        {name for name, _ in named}, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest()
    )
    ends = [round(share * len(shuffled)) for share in accumulate(fractions)]
    side = {
        name: index
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        for name in shuffled[start:end]
    }
    parts: list[list[Item]] = [[] for _ in fractions]
    for name, item in named:
        parts[side[name]].append(item)
    return parts
