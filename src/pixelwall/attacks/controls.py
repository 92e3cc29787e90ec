"""Controls: what a measurement gives when nobody is attacking."""

from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.region import gaussian


class NoAttack(Attack):
    """The clean image, through the same harness. Its accuracy must equal clean accuracy."""

    name = "none"

    def propose(self, task: Task) -> Tensor:
        return task.region.clean


class GaussianNoise(Attack):
    """Noise, clipped to the same budget as an attack."""

    name = "noise"
    std: float | None = Field(default=None, gt=0)
    """A share of the pixel range. By default, half of eps."""

    def propose(self, task: Task) -> Tensor:
        clean = task.region.clean
        return clean + (self.std or task.region.eps / 2) * gaussian(clean, task.generator)
