"""The published peak speeds of accelerators and of their links.

The sources are named in brackets beside the figures:

- [info] JAX 0.12.1's jax/_src/tpu_info.py.
- [cloud] Google Cloud's pages docs.cloud.google.com/tpu/docs/v5e and .../tpu7x. They
  give a chip's ICI for both directions together, which is halved here.
- [book] "How to Scale Your Model" (github.com/jax-ml/scaling-book): tpus.md, gpus.md.
- [verda] verda.com/blog/gb300-nvl72-architecture, which lists NVIDIA's dense figures.
- [nvidia] NVIDIA's published figure. It was not rechecked against NVIDIA's own pages.
"""

from typing import NamedTuple

from faketools._hardware.description import GPUS, TPUS, Chip


class Speeds(NamedTuple):
    """What one chip does in a second at best. A TPU7x chip makes two devices.

    Attributes:
        flops: Operations of dense matrix products, on elements of 16, 8 and 4 bits.
            Wider types are no faster. A type that the chip lacks has the rate of the
            next wider one.
        inside: Bytes that it can receive from its own slice, over ICI or NVLink.
        across: Bytes that it can receive from other slices: its share of the network
            of the maker's reference system.
    """

    flops: tuple[float, float, float]
    inside: float
    across: float

    def flops_at(self, bits: int) -> float:
        return self.flops[0 if bits > 8 else 1 if bits > 4 else 2]


_A100 = Speeds(
    (312e12, 624e12, 1248e12),  # [book], [book], [nvidia]
    300e9,  # [nvidia]: NVLink 3.
    25e9,  # [nvidia]: 200 Gb/s for each GPU of a DGX A100.
)
_H100 = Speeds((990e12, 1979e12, 1979e12), 450e9, 50e9)  # [book], also for the H200.
_SPEEDS = {
    "v4": Speeds(
        (275e12, 275e12, 275e12),  # [info], [book]
        6 * 45e9,  # [book]: six links.
        25e9 / 4,  # [book]: four chips to a host.
    ),
    "v5e": Speeds(
        (197e12, 394e12, 788e12),  # [info]
        200e9,  # [cloud]
        6.4e12 / 8 / 256,  # [cloud]: 6.4 Tb/s for 256 chips.
    ),
    "v5p": Speeds((459e12, 918e12, 1840e12), 600e9, 50e9 / 8),  # [info], [cloud] x 2
    "v6e": Speeds((920e12, 1840e12, 3680e12), 400e9, 100e9 / 8),  # [info], [cloud] x 2
    "tpu7x": Speeds((2307e12, 4614e12, 4614e12), 600e9, 100e9 / 8),  # [cloud]
    "a100": _A100,
    "a100-40gb": _A100,
    "h100": _H100,
    "h200": _H100,
    "b200": Speeds(
        (2250e12, 4500e12, 9000e12),  # [book]
        900e9,  # [verda]
        50e9,  # [nvidia]: 400 Gb/s for each GPU of a DGX B200.
    ),
    "b300": Speeds(
        (2250e12, 4500e12, 14000e12),  # [verda]
        900e9,  # [verda]
        100e9,  # [nvidia]: one ConnectX-8 of 800 Gb/s for each GPU.
    ),
    "gb200": Speeds(
        (2500e12, 5000e12, 10000e12),  # [nvidia]: a 72nd of an NVL72 rack.
        900e9,  # [verda]
        50e9,  # [nvidia]: one ConnectX-7 of 400 Gb/s for each GPU.
    ),
    "gb300": Speeds(
        (2500e12, 5000e12, 15000e12),  # [verda]
        900e9,  # [verda]
        100e9,  # [nvidia]: one ConnectX-8 of 800 Gb/s for each GPU.
    ),
}
_BY_KIND = {chip.device_kind: _SPEEDS[key] for key, chip in (TPUS | GPUS).items()}


def speeds_of(chip: Chip) -> Speeds | None:
    """Returns None for a GPU that is known only from the user's file."""
    return _BY_KIND.get(chip.device_kind)
