"""Every number that decides the shipped detector."""

from pixelwall.core.settings import Settings
from pixelwall.detectors.record import ModelRecord
from pixelwall.detectors.window_net import Search, WindowSettings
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
    polish_steps: int = 1000
    polish_pairs: int = 32
    polish_rates: tuple[float, float, float] = (2e-4, 6e-4, 1e-4)
    """Of the screen, the rows and the adapter."""

    windows: WindowSettings = WindowSettings(
        searches=(
            Search(kind="perturbation", side=224),
            Search(kind="perturbation", side=140, offset=1.5),
            Search(kind="perturbation", side=84, offset=3),
            Search(kind="patch", side=42, offset=-2),
            Search(kind="noise", side=112, offset=-2),
        ),
    )
    made: int = 40
    """Pictures of each rendered and each treated kind, for tuning and again for calibration."""
    fpr: float = 0.008
    """Of a set that is far harder than ordinary traffic. Chosen on `dev` rows."""
