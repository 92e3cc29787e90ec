"""How well a repaired copy stands in for the clean twin, when `diagnose` has no diagnoser."""

import argparse
import statistics
from collections import Counter
from pathlib import Path

from pixelwall import Firewall, load_image
from pixelwall.firewall.diagnose import Diagnostician
from pixelwall.stats.rates import Rate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with nips17/clean, foa and ssa-cwa")
    parser.add_argument("--pictures", type=int, nargs=2, default=(0, 50), metavar=("FIRST", "END"))
    options = parser.parse_args()
    diagnostician = Diagnostician(Firewall.load())
    for attack in ("foa", "ssa-cwa"):
        pairs = []
        for index in range(*options.pictures):
            attacked, clean = (
                load_image(options.data / "nips17" / name / f"{index}.webp") for name in (attack, "clean")
            )
            if found := diagnostician.diagnose(attacked).finding:
                pairs.append((found, diagnostician.compare(attacked, clean)))
        shifts = [[each.disruption.shift for each in side] for side in zip(*pairs, strict=True)]
        print(f"{attack}: named {len(pairs)} of {len(range(*options.pictures))}")
        print(f"  as {dict(Counter(ours.behaviour for ours, _ in pairs))}")
        print(
            f"  the clean twin gives the same name: {Rate.of(a.behaviour == b.behaviour for a, b in pairs)}"
        )
        print(
            "  median shift {:.2f}, and {:.2f} against the clean twin".format(*map(statistics.median, shifts))
        )
        print(f"  correlation of the two shifts: {statistics.correlation(*shifts):.2f}")
