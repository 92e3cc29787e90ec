"""The two kinds of repair. A part of a detector that fits either protocol is found and used as one."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from torch import Tensor

from pixelwall.models.adapter import Adapter
from pixelwall.models.families import Inputs


@runtime_checkable
class PixelRepair(Protocol):
    """Gives an image back, so it works in front of any model. Safe to call from several threads."""

    @property
    def differentiable(self) -> bool:
        """Whether its gradient is of use to an adaptive attack, which otherwise takes it for the identity."""

    def __call__(self, pixels: Tensor) -> Tensor:
        """Float32 pixels [batch, 3, height, width] in [0, 1], of any size, to the same."""


@runtime_checkable
class AdjustableRepair(PixelRepair, Protocol):
    """A pixel repair that needs to know more of a picture than the tile that it is given."""

    def adjusted(self, *, inset: bool, shrunk: bool, sample: Tensor | None) -> PixelRepair:
        """The repair for one area, which may be an `inset` of a larger picture, or `shrunk` for the while.

        If the area is cut into tiles, `sample` is its middle, on which to decide for all of them alike.
        """


@runtime_checkable
class ModelRepair(Protocol):
    """Changes what the model computes, so it needs the model in-process."""

    def attached(
        self, adapter: Adapter, inputs: Inputs, rows: Collection[int]
    ) -> AbstractContextManager[None]:
        """Within this, the calling thread's run of the model on `inputs` is repaired for these batch rows.

        Other rows and other threads get what they would have got. The part is on the model's device.
        """
