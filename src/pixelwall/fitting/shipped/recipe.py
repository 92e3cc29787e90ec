"""Every number that decides the shipped detector."""

from typing import NamedTuple

from pixelwall.core.settings import Settings
from pixelwall.detectors.record import ModelRecord
from pixelwall.detectors.window_settings import Appeal, Search, WindowSettings
from pixelwall.fitting.shipped.examples import Mix
from pixelwall.sae.trainer import SaeConfig

_REFEREE_MIX = Mix(
    kinds=(1, 0, 0),
    treatments=(7, 2, 3, 2, 0.5, 1, 2, 3),
    moved=0.45,
    intact=0.4,
    masked=0.2,
    large=0.25,
    placed=0.35,
)


class Hearing(NamedTuple):
    """One source of the referee's cases."""

    rounds: int
    folders: tuple[str, ...]
    """Of attacks, taken in turn. `attacks` are the scorer's own."""
    clean: int
    """Further clean windows for each pair."""
    mix: Mix


class Recipe(Settings):
    seed: int = 0
    backbone: ModelRecord = ModelRecord(
        id="facebook/dinov2-small", revision="ed25f3a31f01632728cabb09d1542f84ab7b0056"
    )
    layers: tuple[str, ...] = ("vision.0", "vision.1", "vision.3")

    rendered: int = 400
    """Training pictures of each rendered kind."""
    attack_batches: int = 63
    attack_batch: int = 128
    attack_effort: float = 1.0

    sae: SaeConfig = SaeConfig(latents=4096, k=32, steps=200)
    counted: int = 256
    """Features a layer in the paper's count."""
    rows: int = 512
    adapter_rank: int = 96
    adapter_rate: float = 4e-4
    steps: int = 6000
    pairs: int = 48
    """A step's attacked windows. It has twice as many clean ones."""
    learning_rate: float = 4e-3

    scorer: str = "adapted"
    """The candidate to polish and ship."""
    screen_steps: int = 1000
    screen_pairs: int = 32
    screen_rate: float = 2e-4
    screen_mix: Mix = Mix(kinds=(76, 22, 2), treatments=(6, 3, 2, 4, 1, 1.5, 2, 3), moved=0.35, halved=0.25)
    patch_batches: int = 500
    """Of four patches each, from which their votes are fitted again."""

    referee_attacks: tuple[tuple[str, int], ...] = (("transfer", 24), ("faint", 100), ("smooth", 70))
    """Batches of each family. They are fresh, as the scorer is too sure of those that it trained on."""
    referee_batch: int = 8
    referee_pairs: int = 160
    """In each round."""
    hearings: tuple[Hearing, ...] = (
        Hearing(160, ("attacks", "transfer", "faint", "smooth"), 5, _REFEREE_MIX),
        # Without these, a doubtful window with heavy JPEG would nearly always be clean.
        Hearing(
            40,
            ("transfer",),
            2,
            _REFEREE_MIX._replace(compressed=0.9, masked=0, treatments=(2, 0, 1, 0, 0, 0, 0, 4), large=0.7),
        ),
    )

    windows: WindowSettings = WindowSettings(
        searches=(
            Search(kind="perturbation", side=224),
            Search(kind="perturbation", side=140, offset=2.05),
            Search(kind="perturbation", side=84, offset=2.51),
            Search(kind="patch", side=42, offset=-1.33),
            Search(kind="noise", side=112, offset=-2.33),
        ),
        shared=("patch",),
        # Not patches: a referee learns what ours look like, and then acquits other people's.
        refereed=(Appeal(kind="perturbation", between=(-2, 5), offset=1),),
        disturbed=(Appeal(kind="perturbation", between=(-2, 2), weight=1.75, offset=-4),),
        allowance=0.152,
        clear_below=-3.7,
        keyed_offset=2.0,
        keyed_gap=5.5,
    )
    """The offsets line up the searches' clean tails, and the allowance is their rise with size.

    They are fixed, because the few highest scores of one split set them too unsteadily. The appeals' numbers
    were chosen on `dev` rows and the `tune` split, with offsets that keep the threshold near zero.
    """
    made: int = 100
    """Pictures of each rendered and each treated kind, for calibration."""
    fpr: float = 0.005
    """Of a set that is far harder than ordinary traffic. Chosen on `dev` rows."""
