"""Bounds the time of a call from below, by the hardware's published peak speeds."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from faketools._hardware.description import Hardware
from faketools._hardware.speeds import speeds_of
from faketools._jax.compiled.flops import Work
from faketools._pod.report.traffic import Axes, Exchange, Numbers


@dataclasses.dataclass(frozen=True)
class TimeBound:
    """A time that one call cannot beat. It is no prediction: real calls take longer.

    Attributes:
        compute_seconds: For its products, spread evenly and at the peak rate.
        inside_seconds: For its traffic inside slices, on all links at their peak.
        across_seconds: For its traffic across slices, likewise.
        set_by: Which of those is the longest: `computation`, or such as
            `traffic over 'model' across slices`.
    """

    compute_seconds: float
    inside_seconds: float
    across_seconds: float
    set_by: str

    @property
    def seconds(self) -> float:
        """The bound. It is the longest of the three, since they may all overlap."""
        return max(self.compute_seconds, self.inside_seconds, self.across_seconds)


def time_bound(
    work: Work, found: Sequence[Exchange], hardware: Hardware, devices: Numbers
) -> TimeBound | None:
    """Returns None if the hardware's speeds are not known."""
    if (speeds := speeds_of(hardware.chip)) is None:
        return None
    to_a_chip, to_a_slice = hardware.chip.devices, hardware.count // hardware.slices
    rate = speeds.flops_at(work.bits) * len(devices) / to_a_chip
    chips = len(np.unique(devices // to_a_chip))
    # A slice's chips can share its network, also those that the program does not use.
    senders = len(np.unique(devices // to_a_slice)) * to_a_slice / to_a_chip
    inside, across = (collections.defaultdict[Axes, float](float) for _ in range(2))
    for each in found:
        inside[each.collective.axes] += each.inside / (chips * speeds.inside)
        across[each.collective.axes] += each.across / (senders * speeds.across)
    parts = {
        "computation": work.least / rate,
        f"traffic{_over(inside)} inside slices": sum(inside.values(), 0.0),
        f"traffic{_over(across)} across slices": sum(across.values(), 0.0),
    }
    computing, near, far = parts.values()
    return TimeBound(computing, near, far, max(parts, key=parts.__getitem__))


def _over(seconds: dict[Axes, float]) -> str:
    """Names the axes that take the longest."""
    axes = max(seconds, key=seconds.__getitem__, default=None)
    return f" over {', '.join(map(repr, axes))}" if axes else ""
