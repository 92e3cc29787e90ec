"""Every number that decides the shipped detector."""

from pixelwall.core.settings import Settings
from pixelwall.detectors.record import ModelRecord
from pixelwall.detectors.window_net import Search, WindowSettings
from pixelwall.fitting.shipped.examples import Mix
from pixelwall.sae.trainer import SaeConfig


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

    windows: WindowSettings = WindowSettings(
        searches=(
            Search(kind="perturbation", side=224),
            Search(kind="perturbation", side=140, offset=2.05),
            Search(kind="perturbation", side=84, offset=2.51),
            Search(kind="patch", side=42, offset=-1),
            Search(kind="noise", side=112, offset=-2),
        ),
        shared=("patch",),
        allowance=0.152,
        clear_below=-3.7,
        keyed_offset=2.0,
        keyed_gap=5.5,
    )
    """The offsets line up the searches' clean tails, and the allowance is their rise with size.

    They are fixed, because the few highest scores of one split set them too unsteadily.
    """
    made: int = 40
    """Pictures of each rendered and each treated kind, for calibration."""
    fpr: float = 0.013
    """Of a set that is far harder than ordinary traffic. Chosen on `dev` rows."""
