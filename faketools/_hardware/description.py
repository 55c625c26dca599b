"""Describes a pod: its kind of device, and where each device stands in it."""

import dataclasses
import math
from typing import Literal

Shape = tuple[int, ...]
Platform = Literal["cpu", "gpu", "tpu"]

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """A kind of accelerator, as one JAX device of it appears.

    Attributes:
        memory_bytes: All the memory of one device, or None if it is the host's.
        cores: A TPU device's TensorCores, or a GPU's multiprocessors.
        devices: How many JAX devices one chip makes.
        description: XLA's text about a GPU, if the user gave it.
    """

    platform: Platform
    device_kind: str
    memory_bytes: int | None = None
    cores: int = 1
    devices: int = 1
    compute_capability: str = ""
    description: str = ""


CPU = Chip("cpu", "cpu")

# Memory is from Google Cloud's page on each version ("HBM capacity per chip").
TPUS = {
    "v4": Chip("tpu", "TPU v4", 32 * _GIB, cores=2),
    "v5e": Chip("tpu", "TPU v5 lite", 16 * _GIB),
    "v5p": Chip("tpu", "TPU v5", 95 * _GIB, cores=2),
    "v6e": Chip("tpu", "TPU v6 lite", 32 * _GIB),
    "tpu7x": Chip("tpu", "TPU7x", 96 * _GIB, devices=2),
}


def _gpu(kind: str, memory_bytes: int, cores: int, capability: str) -> Chip:
    return Chip("gpu", f"NVIDIA {kind}", memory_bytes, cores, 1, capability)


# These figures are from XLA's descriptions, in xla/backends/gpu/target_config/specs.
GPUS = {
    "a100": _gpu("A100-SXM4-80GB", 85_100_068_864, 108, "8.0"),
    "a100-40gb": _gpu("A100-SXM4-40GB", 42_298_834_944, 108, "8.0"),
    "h100": _gpu("H100 80GB HBM3", 84_942_979_072, 132, "9.0"),
    "h200": _gpu("H200 141GB HBM3e", 151_397_597_184, 132, "9.0"),
    "b200": _gpu("B200", 191_502_876_672, 148, "10.0"),
    "b300": _gpu("B300", 287_416_123_392, 148, "10.3"),
    "gb200": _gpu("GB200", 197_897_617_408, 152, "10.0"),
    "gb300": _gpu("GB300", 297_020_948_480, 152, "10.3"),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """All the devices of a fake.

    Attributes:
        count: The devices of all slices.
        slices: The groups of devices that fast links join: ICI or NVLink.
        family: The key of `chip` in `TPUS` or `GPUS`, if it has one.
        shape: The chips of one TPU slice, along each axis of its network.
    """

    chip: Chip
    count: int
    slices: int
    per_host: int
    family: str = ""
    shape: Shape = ()

    @property
    def lowering_platform(self) -> str:
        """JAX says "gpu" of a device, but "cuda" of its backend's rules."""
        return "cuda" if self.chip.platform == "gpu" else self.chip.platform

    @property
    def host_shape(self) -> Shape:
        """The chips of one TPU host, along three axes."""
        alone = self.per_host * self.slices == self.count
        return (*self.shape, 1)[:3] if alone else (2, 2, 1)

    def slice_of(self, number: int) -> int:
        return number // (self.count // self.slices)

    def coords_of(self, number: int) -> list[int]:
        """Returns a TPU chip's place in its slice. Numbers run along x first."""
        chip = number % (self.count // self.slices) // self.chip.devices
        x, y, _ = (*self.shape, 1)[:3]
        return [chip % x, chip // x % y, chip // (x * y)]

    def host_of(self, number: int) -> int:
        if not self.shape:
            return number // self.per_host
        block, sizes = self.host_shape, (*self.shape, 1)[:3]
        hosts = [size // each for size, each in zip(sizes, block, strict=True)]
        x, y, z = (c // n for c, n in zip(self.coords_of(number), block, strict=True))
        before = self.slice_of(number) * math.prod(hosts)
        return before + x + hosts[0] * (y + hosts[1] * z)

    def attributes_of(self, number: int) -> dict[str, object]:
        """Returns what a device has besides the attributes that all platforms share."""
        chip = self.chip
        found: dict[str, object] = {"slice_index": self.slice_of(number)}
        if chip.platform == "tpu":
            found |= {
                "coords": self.coords_of(number),
                "core_on_chip": number % chip.devices,
                "num_cores": chip.cores,
            }
        elif chip.platform == "gpu":
            found |= {
                "compute_capability": chip.compute_capability,
                "core_count": chip.cores,
                "device_vendor": "NVIDIA Corporation",
                "partition_index": self.slice_of(number),
            }
        return found


def cpus(count: int, slices: int) -> Hardware:
    return Hardware(CPU, count, slices, per_host=count)
