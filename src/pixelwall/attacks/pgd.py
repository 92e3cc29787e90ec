"""FGSM and its iterated relatives. They work on any goal."""

from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import GradientAttack, Task
from pixelwall.attacks.loop import Direction, Update, gradient_of
from pixelwall.attacks.region import choose
from pixelwall.attacks.tracker import Tracker


class PGD(GradientAttack):
    """Projected gradient descent from a random start (Madry et al., 2018)."""

    name = "pgd"
    random_start: bool = True
    samples: int = Field(default=1, ge=1)
    """Gradients to average in each step, for a model or goal that is random."""
    stop_early: bool = False
    """Leave each image at its first success: quick for measuring accuracy, but the images are weaker."""

    def direction(self, task: Task) -> Direction:
        def direction(pixels: Tensor) -> Tensor:
            total = gradient_of(task.goal.gain, pixels)
            for _ in range(self.samples - 1):
                total += gradient_of(task.goal.gain, pixels)
            return total

        return direction

    def propose(self, task: Task) -> Tensor:
        if not self.stop_early:
            return super().propose(task)
        tracker = Tracker(task, samples=self.samples, stop_early=True)
        last = self.follow(lambda pixels: tracker.slope(pixels).gradient, task, tracker.finished)
        return choose(tracker.done, tracker.best, last)


class BIM(PGD):
    """The basic iterative method (Kurakin et al., 2017): PGD from the clean image."""

    name = "bim"
    random_start: bool = False


class FGSM(BIM):
    """One full step (Goodfellow et al., 2015)."""

    name = "fgsm"
    steps: int = Field(default=1, ge=1, le=1)


class MIM(BIM):
    """The momentum iterative method (Dong et al., 2018)."""

    name = "mim"
    update: Update = "momentum"


class EOTPGD(PGD):
    """PGD on the expected gradient (Athalye et al., 2018). On a deterministic model it equals PGD."""

    name = "eot-pgd"
    samples: int = Field(default=2, ge=1)
