"""What the features' timings share: inputs, servers, the clock and the table."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks import serving_rig
from benchmarks.clock import Jobs, race, wall
from benchmarks.scenes import TWELVE_MEGAPIXELS, rows_of, saved
from pixelwall import Firewall, load_image
from pixelwall.models.runtime import pick_device

HEADER = "| feature | through | input | time | beside | its time | its time over ours |\n|" + "---|" * 7


class Row(NamedTuple):
    through: str
    input: str
    ms: float
    beside: str
    its_ms: float

    def line(self, feature: str) -> str:
        ours, theirs = (
            f"{ms / 1000:,.2f} s" if ms >= 999.5 else f"{ms:.3g} ms" for ms in (self.ms, self.its_ms)
        )
        cells = feature, self.through, self.input, ours, self.beside, theirs, f"{self.its_ms / self.ms:.2f}x"
        return f"| {' | '.join(cells)} |"


class Bench:
    def __init__(self, data: Path, folder: Path, *, quick: bool, litellm: str | None) -> None:
        self.data, self.quick, self.litellm = data, quick, litellm
        self.device, self.servers = pick_device(), ExitStack()
        self._folder, self._uses = folder, count(1)

    def close(self) -> None:
        self.servers.close()

    def times(self, jobs: Jobs, repeats: int = 1, *, warm_up: bool = True) -> dict[str, float]:
        """By the clock, since some jobs run in other processes. `repeats` is for the quick size."""
        return race(jobs, self.device, repeats * (1 if self.quick else 3), warm_up=warm_up, clock=wall)

    def versus(
        self,
        through: str,
        input: str,
        ours: Callable[[], object],
        beside: str,
        theirs: Callable[[], object],
        repeats: int = 1,
    ) -> Row:
        times = self.times({"ours": ours, "theirs": theirs}, repeats)
        return Row(through, input, times["ours"], beside, times["theirs"])

    def command(self, input: str, *words: object, out: str | None = None, flags: bool = False) -> Row:
        """A cold start, beside that of torch alone. `flags` allows the exit status for a flagged image."""

        def run() -> None:
            destination = ("--out", self.new_folder() / out) if out else ()
            _python("-m", "pixelwall", *words, *destination, allowed=(0, 1) if flags else (0,))

        return Row("CLI", input, self.times({"": run}, warm_up=False)[""], "`import torch`", self._torch_ms)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def file(self, name: str, content: bytes) -> Path:
        (path := self.new_folder() / name).write_bytes(content)
        return path

    def linked(self, paths: list[Path]) -> Path:
        folder = self.new_folder()
        for path in paths:
            (folder / path.name).symlink_to(path.resolve())
        return folder

    def unseen(self, file: bytes) -> bytes:
        """Bytes after the end of a file keep it out of the server's cache, and leave its pixels alone."""
        return file + bytes(2 * next(self._uses))

    def paths(self, folder: str, use: str, most: int) -> list[Path]:
        return [row.path for row in rows_of(self.data, use) if row.path.parent.match(folder)][:most]

    def photo(self, width: int) -> Image.Image:
        return self._mosaic.resize((width, width * 3 // 4))

    @cached_property
    def firewall(self) -> Firewall:
        return Firewall.load()

    @cached_property
    def clean(self) -> dict[str, bytes]:
        """Files by what they are, smallest first."""
        small = saved(load_image(self.paths("nips17/clean", "train", 1)[0]), "PNG", 0)
        return {"224 px PNG": small} | {
            f"{width} x {width * 3 // 4} JPEG": saved(self.photo(width), "JPEG", 90) for width in (640, 4000)
        }

    @cached_property
    def attacked(self) -> dict[str, bytes]:
        picture, scene = load_image(self.paths("nips17/foa", "dev", 1)[0]), self.photo(1280)
        scene.paste(picture, (400, 300))
        pictures = {"224 px attack": picture, "the same inside 1280 x 960": scene}
        return {name: saved(each, "PNG", 0) for name, each in pictures.items()}

    @cached_property
    def upstream(self) -> int:
        self.servers.enter_context(serving_rig.mock_upstream(port := serving_rig.free_port()))
        return port

    @cached_property
    def server(self) -> tuple[int, int]:
        """The ports of the proxy, which repairs what it flags, and of `POST /scan`."""
        proxy, admin = serving_rig.free_port(), serving_rig.free_port()
        options = ("--action", "repair", "--admin-port", str(admin))
        self.servers.enter_context(serving_rig.pixelwall(proxy, self.upstream, *options))
        return proxy, admin

    @cached_property
    def _mosaic(self) -> Image.Image:
        """Twelve megapixels made of photos at their own size: good for timing and for nothing else."""
        mosaic, side = Image.new("RGB", TWELVE_MEGAPIXELS), 1000
        corners = product(range(0, mosaic.width, side), range(0, mosaic.height, side))
        for corner, path in zip(corners, sorted((self.data / "large").iterdir()), strict=False):
            mosaic.paste(load_image(path).crop((0, 0, side, side)), corner)
        return mosaic

    @cached_property
    def _torch_ms(self) -> float:
        return self.times({"": lambda: _python("-c", "import torch")}, warm_up=False)[""]


def _python(*words: object, allowed: tuple[int, ...] = (0,)) -> None:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode not in allowed:
        raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stderr}")
