"""What the studies of one run share: data, models and the cache."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pixelwall.core.errors import UsageError
from pixelwall.evaluation.attacking import make_attacks
from pixelwall.evaluation.cache import Cache, digest
from pixelwall.evaluation.data import DataSet, Split
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.samples import Images
from pixelwall.models.adapter import Adapter
from pixelwall.models.classifier import Classifier, load_classifier
from pixelwall.models.loading import load_model
from pixelwall.models.runtime import pick_device
from pixelwall.models.vlm_loss import TextLoss, load_text_loss

if TYPE_CHECKING:
    from pixelwall.evaluation.config import Config

Track = Callable[[Sequence[Any], str], Iterable[Any]]


class Lab:
    def __init__(
        self,
        config: Config,
        cache: Path,
        *,
        root: Path | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        track: Track = lambda items, what: items,
    ) -> None:
        """The config's data paths start at `root`, by default its own folder."""
        self.config, self.cache, self.root, self.track = config, Cache(cache), root or config.folder, track
        self.device = pick_device(device)
        self.batch_size = batch_size or (8 if self.device.type == "cpu" else 128)
        self._shared: dict[Hashable, Any] = {}

    def shared[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Made once a run."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def data(self, name: str) -> DataSet:
        spec, seed = self.config.data[name], self.config.seed
        return self.shared(
            ("data", name), lambda: DataSet(name, spec, self.root, seed, self.data, self.cache.root)
        )

    def adapter(self, name: str, preprocessing: Mapping[str, Any] | None = None) -> Adapter:
        key = ("adapter", name, digest(preprocessing or {}))
        return self.shared(key, lambda: load_model(name, preprocessing=preprocessing, device=self.device))

    def vlm(self, name: str, *, tiles: bool = False) -> TextLoss:
        return self.shared(
            ("vlm", name, tiles), lambda: load_text_loss(name, device=self.device, tiles=tiles)
        )

    def classifier(self, name: str, *, crop: bool = True) -> Classifier:
        key = ("classifier", name, crop)
        return self.shared(
            key, lambda: load_classifier(name, device=self.device, crop=crop, dtype=torch.float32)
        )

    def made(self, data: str, attacks: Iterable[str]) -> list[str]:
        """Those of `attacks` that are made here. The rest must be ready-made in `data`."""
        ready, ours = self.data(data).ready_made, self.config.attacks
        for name in attacks:
            if name in ready and name in ours:
                raise UsageError(
                    f"{name!r} names both an attack and ready-made images of data.{data}; rename one"
                )
            if name not in ready and name not in ours:
                known = ", ".join([*ours, *ready]) or "none"
                raise UsageError(f"there is no attack {name!r} for data.{data}; there are: {known}")
        return [name for name in attacks if name in ours]

    def is_adaptive(self, attack: str) -> bool:
        return attack in self.config.attacks and self.config.attacks[attack].adaptive is not None

    def attacked(
        self, data: str, attack: str, split: Split, defaults: Mapping[str, Any], against: Guard | None = None
    ) -> Images:
        """`against` matters only to an adaptive attack."""
        images, against = self.data(data), against if self.is_adaptive(attack) else None

        def make() -> Images:
            if not self.made(data, [attack]):
                return images.attacked(attack, split)
            clean = images.clean(split)
            clean = Images(clean[: images.spec.fit_attacked]) if split == "fit" else clean
            with self.seeded():
                return make_attacks(
                    self, attack, self.config.attacks[attack].with_defaults(defaults), clean, against
                )

        return self.shared(
            ("attacked", data, attack, split, digest(defaults, against and against.calibrated_key)), make
        )

    def check_apart(self, source: str, target: str) -> None:
        """Refuses two data sets where one is tested on a file that the other is fitted or calibrated on."""
        splits = self.data(source).splits
        seen = {sample.content for sample in (*splits["fit"], *splits["calibrate"])}
        if leaked := [sample for sample in self.data(target).clean("test") if sample.content in seen]:
            raise UsageError(
                f"{leaked[0].path} is a test image of data.{target}, but data.{source} learns from it"
            )

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Makes defences that draw from torch's global generator repeatable."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(self.config.seed)
            yield
