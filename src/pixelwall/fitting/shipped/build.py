"""The stages of the rebuild. Each leaves its result in the work folder and is skipped if that is there."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import cast

import safetensors.torch
import torch
from torch import Tensor

from pixelwall.detectors.detector import Detector
from pixelwall.detectors.record import Calibration, DetectorRecord, Probe
from pixelwall.detectors.rows import RowScorer
from pixelwall.detectors.screen import Screen
from pixelwall.detectors.window_net import WindowNet
from pixelwall.firewall.backbone_cache import plain_backbone
from pixelwall.firewall.probe import make_probe
from pixelwall.firewall.standalone import Firewall
from pixelwall.firewall.windows import WindowViews
from pixelwall.fitting.shipped.attack_mix import AttackMix, family_of
from pixelwall.fitting.shipped.corpus import clean_pictures, gather, seeded
from pixelwall.fitting.shipped.examples import Examples, Mix
from pixelwall.fitting.shipped.polishing import polish_screen, refit_patch_votes
from pixelwall.fitting.shipped.pool import CleanPool
from pixelwall.fitting.shipped.recipe import Hearing, Recipe
from pixelwall.fitting.shipped.refereeing import DOUBTFUL, Cases, doubtful_cases, fit_referee
from pixelwall.fitting.shipped.training import Training
from pixelwall.models.backbone import Backbone
from pixelwall.models.runtime import fast_dtype
from pixelwall.store.folder import atomic_folder, write_atomic

log = logging.getLogger(__name__)

_PROBE_TOLERANCE = 0.4
"""Several times the gap between float32 and bfloat16."""


class Build:
    def __init__(self, recipe: Recipe, data: Path, work: Path, device: torch.device) -> None:
        self.recipe, self.data, self.work, self.device = recipe, data, work, device
        self.workers = max(0, (os.cpu_count() or 1) - 2)

    def gather(self) -> Path:
        corpus = self.work / "corpus"
        if not corpus.exists():
            with atomic_folder(corpus) as staged:
                gather(self.data, self.work / "packages", staged, self.recipe.seed)
        return corpus

    def attack(self) -> list[Path]:
        recipe = self.recipe
        return [
            self._shard("attacks", index, family_of(index), recipe.attack_batch)
            for index in range(recipe.attack_batches)
        ]

    def train(self) -> Path:
        """One uncalibrated detector folder for each candidate scorer."""
        recipe, candidates = self.recipe, self.work / "candidates"
        if not candidates.exists():
            model, windows = recipe.backbone, recipe.windows
            examples = Examples(self._pool, self.attack(), recipe.seed, recipe.pairs, Mix())
            backbone = Backbone(model.id, model.revision, recipe.layers, windows.mean, windows.std)
            training = Training(recipe, examples, backbone, self.device, self.workers)
            trained = training.run(self.work / "checkpoint.pt")
            # Placeholders that no picture can match, so that a candidate cannot be used as it stands.
            record = DetectorRecord(
                model=model,
                views="windows",
                preprocessing=windows.model_dump(mode="json"),
                calibration=Calibration(threshold=-1e9, fpr=1, size=1, above=1, interval=(1, 1)),
                probe=Probe(score=1e9, tolerance=0),
            )
            with atomic_folder(candidates) as staged:
                for name, parts in trained.items():
                    Detector(record, [part.half() for part in parts]).save(staged / name)
        return candidates

    def polish(self) -> Path:
        recipe, out = self.recipe, self.work / "polished"
        if not out.exists():
            candidate, device = Detector.load(self.train() / recipe.scorer), self.device
            backbone = plain_backbone(candidate, recipe.windows, device, fast_dtype(device))
            rows, screen, _ = (part.to(device) for part in candidate.parts)
            torch.manual_seed(recipe.seed)
            varied = Examples(
                self._pool, self.attack(), recipe.seed + 1, recipe.screen_pairs, recipe.screen_mix
            )
            polish_screen(
                cast(Screen, screen),
                partial(varied.batches, workers=self.workers, device=device),
                recipe.screen_steps,
                recipe.screen_rate,
                self.work / "screen.pt",
            )
            varied.pairs, varied.mix = 4, recipe.screen_mix._replace(kinds=(0, 1, 0))
            patched = varied.batches(range(recipe.patch_batches), self.workers, device)
            refit_patch_votes(cast(RowScorer, rows), backbone, patched)
            Detector(candidate.record, [part.half() for part in candidate.parts]).save(out)
        return out

    def referee(self) -> Path:
        recipe, out = self.recipe, self.work / "refereed"
        if not out.exists():
            polished, kinds = (
                Detector.load(self.polish()),
                [appeal.kind for appeal in recipe.windows.refereed],
            )
            # One look a window: the referee learns as much, in a fifth of the time.
            plain = {"doubt": (DOUBTFUL[0],) * 2, "refereed": (), "disturbed": ()}
            settings = recipe.windows.model_copy(update=plain).model_dump(mode="json")
            engine = WindowViews.for_detector(
                polished.with_record(preprocessing=settings), self.device, fast_dtype(self.device)
            )
            net = engine.quickened(0).net

            rounds = [
                path
                for number, hearing in enumerate(recipe.hearings)
                for path in self._cases(f"cases-{number}", hearing, net, kinds)
            ]
            torch.manual_seed(recipe.seed)
            referee = fit_referee(kinds, map(safetensors.torch.load_file, rounds))
            Detector(polished.record, [part.half() for part in (*polished.parts, referee)]).save(out)
        return out

    def calibrate(self) -> Path:
        recipe, out = self.recipe, self.work / "detector"
        if not out.exists():
            detector = Detector.load(self.referee())
            detector = detector.with_record(preprocessing=recipe.windows.model_dump(mode="json"))
            engine = WindowViews.for_detector(detector, self.device, fast_dtype(self.device))
            detector = detector.with_record(probe=make_probe(engine, _PROBE_TOLERANCE))
            clean = clean_pictures(self.gather(), "calibrate", recipe.seed, recipe.made)
            detector = Firewall(detector, engine.quickened(0)).calibrated((x for _, x in clean), recipe.fpr)
            # Nothing is lost: the candidate was saved in half precision.
            Detector(detector.record, [part.half() for part in detector.parts]).save(out)
        return out

    def _shard(self, folder: str, index: int, family: str, count: int) -> Path:
        rng = seeded(self.recipe.seed, folder, index)
        return self._kept(folder, index, lambda: self._attack_mix.make(family, rng, count))

    def _kept(self, folder: str, index: int, make: Callable[[], dict[str, Tensor]]) -> Path:
        path = self.work / folder / f"{index:04}.safetensors"
        if not path.exists():
            write_atomic(path, safetensors.torch.save({name: t.contiguous() for name, t in make().items()}))
            log.info("%s: made number %d", folder, index + 1)
        return path

    def _cases(self, folder: str, hearing: Hearing, net: WindowNet, kinds: Sequence[str]) -> list[Path]:
        recipe = self.recipe

        @cache
        def examples(family: str) -> Examples:
            if family == "attacks":
                shards = self.attack()
            else:
                batches = range(dict(recipe.referee_attacks)[family])
                shards = [self._shard(family, index, family, recipe.referee_batch) for index in batches]
            return Examples(self._pool, shards, recipe.seed, 1, hearing.mix)

        def cases(index: int) -> Cases:
            streams, rng = list(map(examples, hearing.folders)), seeded(recipe.seed, folder, index)
            return doubtful_cases(net, kinds, streams, recipe.referee_pairs, hearing.clean, rng)

        return [self._kept(folder, index, partial(cases, index)) for index in range(hearing.rounds)]

    @cached_property
    def _attack_mix(self) -> AttackMix:
        return AttackMix(self._pool, self.device, self.recipe.attack_effort)

    @cached_property
    def _pool(self) -> CleanPool:
        return CleanPool(self.gather(), self.recipe.seed, self.recipe.rendered, self.workers)
