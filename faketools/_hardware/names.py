"""Turns the name under which people book a pod into its description."""

import dataclasses
import functools
import itertools
import math
import pathlib
import re
from collections.abc import Iterable

from faketools._hardware.description import GPUS, TPUS, Chip, Hardware, Shape
from faketools._util.arguments import MAX_MESH_DEVICES, checked_count
from faketools._util.text import brief, clip

MAX_SLICES = 256
_GPUS_PER_HOST = 8
# An NVL72 rack is one NVLink domain of 18 hosts, each with 4 GPUs (NVIDIA's reference
# architecture "NVL72 AI Factory", "System Hardware & Components").
_IN_RACKS = "gb200", "gb300"
_GPUS_PER_TRAY, _GPUS_PER_RACK = 4, 72
# Meshes whose sizes are powers of two leave two hosts of each rack as spares.
_GPUS_BESIDE_SPARES = 64


@dataclasses.dataclass(frozen=True)
class _TpuFamily:
    """A generation of TPUs.

    Attributes:
        rank: How many axes its network of chips has.
        counted: How many a chip counts for in a name such as `v5p-8`.
        most_chips: The size of its largest slice.
    """

    rank: int
    counted: int
    most_chips: int


_FAMILIES = {
    "v4": _TpuFamily(3, 2, 4096),
    "v5e": _TpuFamily(2, 1, 256),
    "v5p": _TpuFamily(3, 2, 8960),
    "v6e": _TpuFamily(2, 1, 256),
    "tpu7x": _TpuFamily(3, 2, 9216),
}
_OTHER_SPELLINGS = {"v5litepod": "v5e", "v7x": "tpu7x", "a100-80gb": "a100"}
_FLAT_SLICES = (1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)
_PARTS_OF_A_CUBE = (1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)


def parse(caller: str, name: object, slices: object = 1) -> Hardware:
    """Reads `v5p-256`, `v5p:4x4x8`, `h100-64` or `FILE:64`, without any compiler."""
    count = checked_count(caller, "slices", slices, MAX_SLICES)
    if not isinstance(name, str):
        raise TypeError(
            f"{caller}: name must be text such as 'v5e-256', got {brief(name)}."
        )
    try:
        return _parsed(name.strip(), count)
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None


def of_family(caller: str, family: object, count: int) -> Hardware:
    """Returns one slice of `count` devices of a kind, even if none can be booked."""
    key = family.strip().lower() if isinstance(family, str) else ""
    key = _OTHER_SPELLINGS.get(key, key)
    if key in GPUS:
        return Hardware(GPUS[key], count, 1, count, key)
    if key not in TPUS:
        raise ValueError(
            f"{caller}: hardware must be a kind of device, without a size: one of "
            f"{', '.join([*TPUS, *GPUS])}. Got {brief(family)}."
        )
    chip = TPUS[key] if count % 2 == 0 else dataclasses.replace(TPUS[key], devices=1)
    chips = count // chip.devices
    booked = (s for s in _shapes(_FAMILIES[key]) if math.prod(s) == chips)
    return Hardware(chip, count, 1, count, key, next(booked, (chips, 1, 1)))


def _parsed(name: str, slices: int) -> Hardware:
    if match := re.fullmatch(
        r"([\w-]+)(?:-(\d{1,9})|:(\d{1,9}(?:x\d{1,9})+))", name.lower()
    ):
        family = _OTHER_SPELLINGS.get(match[1], match[1])
        if family in _FAMILIES:
            if match[2]:
                return _tpu_pod(family, _booked_shape(family, int(match[2])), slices)
            shape = tuple(map(int, match[3].split("x")))
            return _tpu_pod(family, _checked_shape(family, shape), slices)
        if family in GPUS and match[2]:
            return _gpu_pod(GPUS[family], int(match[2]), slices, f"{family}-")
    if match := re.fullmatch(r"(.+\.\w+):(\d{1,9})", name):
        path = pathlib.Path(match[1])
        advice = (
            "Give the file *gpu_target_config.pbtxt that XLA_FLAGS=--xla_dump_to=DIR "
            "writes."
        )
        if not path.is_file():
            raise FileNotFoundError(
                f"the pod {name!r} needs a description of its GPU, but there is no "
                f"file {path.absolute()}. {advice}"
            )
        description = path.read_text(errors="replace")
        if "gpu_device_info" not in description:
            raise ValueError(f"{path} does not describe a GPU. {advice}")
        return _gpu_pod(_described(description), int(match[2]), slices, f"{match[1]}:")
    raise ValueError(
        f"there is no pod called {brief(name)}. Give a kind and a size, as "
        f"in 'v5e-256' or 'h100-64'; the kinds are {', '.join([*_FAMILIES, *GPUS])}. A "
        "TPU topology such as 'v5p:4x4x8' works too, and so does 'FILE.pbtxt:64' for "
        "64 of the GPU that a file describes."
    )


def _tpu_pod(family: str, shape: Shape, slices: int) -> Hardware:
    if math.prod(shape) * slices > MAX_MESH_DEVICES:
        raise ValueError(
            f"{slices} slices of {math.prod(shape)} chips are more than the "
            f"{MAX_MESH_DEVICES} that it can fake."
        )
    chip, chips = TPUS[family], math.prod(shape)
    # A flat slice of 8 chips is one machine; larger ones have 4 chips to a host.
    per_host = chips if chips == 1 or (len(shape) == 2 and chips <= 8) else 4
    count = chips * slices * chip.devices
    return Hardware(chip, count, slices, per_host * chip.devices, family, shape)


def _described(text: str) -> Chip:
    """Reads the GPU that XLA's text describes."""

    def field(name: str) -> str:
        found = re.search(rf'\b{name}: *"?([^"\n]*)', text)
        return found[1].strip() if found else "0"

    return Chip(
        "gpu",
        field("device_description_str"),
        int(field("device_memory_size")),
        int(field("core_count")),
        compute_capability=f"{field('major')}.{field('minor')}",
        description=text,
    )


def _gpu_pod(chip: Chip, count: int, slices: int, prefix: str) -> Hardware:
    if slices != 1:
        raise ValueError("slices is for TPUs. Give the number of all GPUs.")
    family = "" if chip.description else prefix.removesuffix("-")
    if any(chip.device_kind == GPUS[each].device_kind for each in _IN_RACKS):
        per_host, per_slice = _GPUS_PER_TRAY, _GPUS_PER_RACK
        sizes = {1, 2, *range(per_host, per_slice, per_host)}
        sizes |= {*_multiples(per_slice), *_multiples(_GPUS_BESIDE_SPARES)}
        note = "A host has 4 GPUs. Several racks each give all 72 of theirs, or 64."
        if count > per_slice and count % per_slice:
            per_slice = _GPUS_BESIDE_SPARES
    else:
        per_host = per_slice = _GPUS_PER_HOST
        sizes, note = {1, 2, 4, *_multiples(per_host)}, "A host has up to 8 GPUs."
    if count not in sizes:
        raise _no_such_size(prefix, count, sizes, note)
    # XLA gives each group of GPUs that NVLink joins a slice of its own.
    slices = max(1, count // per_slice)
    return Hardware(chip, count, slices, min(count, per_host), family)


def _multiples(size: int) -> range:
    return range(size, MAX_MESH_DEVICES + 1, size)


@functools.cache
def _shapes(family: _TpuFamily) -> list[Shape]:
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


def _booked_shape(name: str, size: int) -> Shape:
    family = _FAMILIES[name]
    sizes = {family.counted * math.prod(s): s for s in reversed(_shapes(family))}
    if size not in sizes:
        unit = "chips" if family.counted == 1 else "cores, two to a chip"
        raise _no_such_size(f"{name}-", size, sizes, f"The number counts {unit}.")
    return sizes[size]


def _checked_shape(name: str, shape: Shape) -> Shape:
    shapes = _shapes(_FAMILIES[name])
    # Whole cubes can be joined in any order.
    if shape in shapes or (min(shape) >= 4 and tuple(sorted(shape)) in shapes[5:]):
        return shape
    nearest = sorted(shapes, key=lambda s: abs(math.prod(s) - math.prod(shape)))[:3]
    raise ValueError(
        f"{name} has no topology {clip(_text(shape))}. The nearest are "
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
        f"there is no {prefix}{size}; the nearest "
        f"{'are' if len(nearest) > 1 else 'is'} "
        f"{' and '.join(f'{prefix}{n}' for n in nearest)}. {note}"
    )


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
