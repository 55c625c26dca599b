"""Turns the name under which people book a pod into a client for its compiler."""

import dataclasses
import functools
import itertools
import math
import pathlib
import re
from collections.abc import Iterable

import jax

from faketools._jax.patches.backends import Client
from faketools._jax.patches.pod import compilers
from faketools._util.text import brief, clip

MAX_DEVICES = 65536
_GPUS_PER_HOST = 8
_Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _TpuFamily:
    """A generation of TPUs.

    Attributes:
        rank: How many axes its network of chips has.
        counted: How many a chip counts for in a name such as `v5p-8`.
        most_chips: The size of its largest slice.
        megacore: Whether the two cores of a chip act as one device.
    """

    rank: int
    counted: int
    most_chips: int
    megacore: bool = False


_TPUS = {
    "v4": _TpuFamily(3, 2, 4096, megacore=True),
    "v5e": _TpuFamily(2, 1, 256),
    "v5p": _TpuFamily(3, 2, 8960, megacore=True),
    "v6e": _TpuFamily(2, 1, 256),
    "tpu7x": _TpuFamily(3, 2, 9216),
}
_OTHER_SPELLINGS = {"v5litepod": "v5e", "v7x": "tpu7x", "a100-80gb": "a100"}
_GPUS = {
    "a100": "NVIDIA A100-SXM4-80GB",
    "a100-40gb": "NVIDIA A100-SXM4-40GB",
    "h100": "NVIDIA H100 80GB HBM3",
    "h200": "NVIDIA H200 141GB HBM3e",
    "b200": "NVIDIA B200",
    "b300": "NVIDIA B300",
}
_FLAT_SLICES = (1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)
_PARTS_OF_A_CUBE = (1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)


@dataclasses.dataclass(frozen=True)
class TpuPod:
    """Some slices of one family of TPUs, each with this many chips on each axis."""

    family: str
    shape: _Shape
    slices: int

    def client(self) -> Client:
        family, chips = _TPUS[self.family], math.prod(self.shape)
        # A flat slice of 8 chips is one machine; larger ones have 4 chips to a host.
        one_host = chips == 1 or (family.rank == 2 and chips <= 8)
        host = (*self.shape, 1)[:3] if one_host else (2, 2, 1)
        # Links close into a ring in whole cubes, and along a flat pod's full side.
        cubes = family.rank == 3 and chips >= 64
        rings = [cubes or (family.rank == 2 and size == 16) for size in self.shape]
        return compilers.tpu_client(
            f"{self.family}:{_text(self.shape)}",
            chip_config_name="megacore" if family.megacore else "default",
            chips_per_host_bounds=host,
            wrap=(*rings, False)[:3],
            num_slices=self.slices,
        )


@dataclasses.dataclass(frozen=True)
class GpuPod:
    """Some GPUs: a model in `_GPUS`, or else XLA's description of one."""

    model: str
    count: int

    def client(self) -> Client:
        kind = _GPUS.get(self.model)
        description = compilers.gpu_description(kind) if kind else self.model
        per_host = min(self.count, _GPUS_PER_HOST)
        try:
            return compilers.gpu_client(description, self.count // per_host, per_host)
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(
                f"fake_pod: XLA cannot use this GPU's description: {clip(str(error))}"
            ) from None


@functools.lru_cache(16)
def client_of(pod: TpuPod | GpuPod) -> Client:
    """Reuses clients, so that what was compiled in one block serves the next."""
    return pod.client()


def parse(name: object, slices: int) -> TpuPod | GpuPod:
    """Reads `v5p-256`, `v5p:4x4x8`, `h100-64` or `FILE:64`, without any compiler."""
    if not isinstance(name, str):
        raise TypeError(
            f"fake_pod: name must be text such as 'v5e-256', got {brief(name)}."
        )
    if match := re.fullmatch(r"([\w-]+)(?:-(\d{1,9})|:(\d{1,9}(?:x\d{1,9})+))", name):
        family = _OTHER_SPELLINGS.get(match[1].lower(), match[1].lower())
        if family in _TPUS:
            if match[2]:
                return _tpu_pod(family, _booked_shape(family, int(match[2])), slices)
            shape = tuple(map(int, match[3].split("x")))
            return _tpu_pod(family, _checked_shape(family, shape), slices)
        if family in _GPUS and match[2]:
            return _gpu_pod(family, int(match[2]), slices, f"{family}-")
    if match := re.fullmatch(r"(.+\.\w+):(\d{1,9})", name):
        description = pathlib.Path(match[1]).read_text(errors="replace")
        if "gpu_device_info" not in description:
            raise ValueError(
                f"fake_pod: {match[1]} does not describe a GPU. Give the file "
                "*gpu_target_config.pbtxt that XLA_FLAGS=--xla_dump_to=DIR writes."
            )
        return _gpu_pod(description, int(match[2]), slices, f"{match[1]}:")
    raise ValueError(
        f"fake_pod: there is no pod called {brief(name)}. Give a kind and a size, as "
        f"in 'v5e-256' or 'h100-64'; the kinds are {', '.join([*_TPUS, *_GPUS])}. A "
        "TPU topology such as 'v5p:4x4x8' works too, and so does 'FILE.pbtxt:64' for "
        "64 of the GPU that a file describes."
    )


def _tpu_pod(family: str, shape: _Shape, slices: int) -> TpuPod:
    if math.prod(shape) * slices > MAX_DEVICES:
        raise ValueError(
            f"fake_pod: {slices} slices of {math.prod(shape)} chips are more than the "
            f"{MAX_DEVICES} that it can fake."
        )
    return TpuPod(family, shape, slices)


def _gpu_pod(model: str, count: int, slices: int, prefix: str) -> GpuPod:
    if slices != 1:
        raise ValueError("fake_pod: slices is for TPUs. Give the number of all GPUs.")
    sizes = (1, 2, 4, *range(_GPUS_PER_HOST, MAX_DEVICES + 1, _GPUS_PER_HOST))
    if count not in sizes:
        raise _no_such_size(prefix, count, sizes, "A host has up to 8 GPUs.")
    return GpuPod(model, count)


@functools.cache
def _shapes(family: _TpuFamily) -> list[_Shape]:
    """Returns the shapes that a slice can have, those nearest to a cube first."""
    if family.rank == 2:
        return list(_FLAT_SLICES)
    most = family.most_chips
    whole_cubes = [
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(range(4, 97, 4), 2)
        for z in range(y, most // (x * y) + 1, 4)
    ]
    return [*_PARTS_OF_A_CUBE, *sorted(whole_cubes, key=sum)]


def _booked_shape(name: str, size: int) -> _Shape:
    family = _TPUS[name]
    sizes = {family.counted * math.prod(s): s for s in reversed(_shapes(family))}
    if size not in sizes:
        unit = "chips" if family.counted == 1 else "cores, two to a chip"
        raise _no_such_size(f"{name}-", size, sizes, f"The number counts {unit}.")
    return sizes[size]


def _checked_shape(name: str, shape: _Shape) -> _Shape:
    shapes = _shapes(_TPUS[name])
    # Whole cubes can be joined in any order.
    if shape in shapes or (min(shape) >= 4 and tuple(sorted(shape)) in shapes[5:]):
        return shape
    nearest = sorted(shapes, key=lambda s: abs(math.prod(s) - math.prod(shape)))[:3]
    raise ValueError(
        f"fake_pod: {name} has no topology {clip(_text(shape))}. The nearest are "
        f"{', '.join(f'{name}:{_text(each)}' for each in nearest)}."
    )


def _no_such_size(
    prefix: str, size: int, sizes: Iterable[int], note: str
) -> ValueError:
    ordered = sorted(sizes)
    nearest = [n for n in ordered if n < size][-1:] + [n for n in ordered if n > size][
        :1
    ]
    return ValueError(
        f"fake_pod: there is no {prefix}{size}; the nearest "
        f"{'are' if len(nearest) > 1 else 'is'} "
        f"{' and '.join(f'{prefix}{n}' for n in nearest)}. {note}"
    )


def _text(shape: _Shape) -> str:
    return "x".join(map(str, shape))
