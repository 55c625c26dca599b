"""What a sharding means, where it can be known, and how it is shown."""

from collections.abc import Hashable, Iterable, Sequence, Set
from typing import NamedTuple

import jax
from jax.experimental.layout import Layout
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from faketools._jax.releases import partitions
from faketools._jax.tracing import without_derivatives
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.text import device_names, listing

Axes = tuple[Hashable, ...]
AnyMesh = Mesh | AbstractMesh


class Unknown(NamedTuple):
    """Stands for a sharding that cannot be read."""

    reason: str


def sharding_of(leaf: object) -> Sharding | Unknown | None:
    """Returns a leaf's sharding without touching its data; None for a host value."""
    leaf = without_derivatives(leaf)
    if reason := why_unknown(leaf, Aspect.SHARDING):
        return Unknown(reason)
    if isinstance(leaf, jax.core.Tracer):
        leaf = jax.typeof(leaf)
    if isinstance(leaf, jax.core.ShapedArray):
        return _from_type(leaf.sharding)
    sharding = getattr(leaf, "sharding", None)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _from_struct(sharding)
    return sharding if isinstance(sharding, Sharding) else None


def _from_type(sharding: NamedSharding) -> NamedSharding | Unknown:
    mesh = sharding.mesh
    if mesh.empty:
        return Unknown("traced without an Explicit mesh")
    if auto := real_axes(mesh, mesh.auto_axes):
        return Unknown(f"the compiler decides on Auto {axis_names(auto)}")
    if mesh.manual_axes and not mesh.explicit_axes:
        return Unknown("inside shard_map or pmap it is one device's block")
    return sharding


def _from_struct(sharding: Sharding | None) -> Sharding | Unknown:
    if sharding is None:
        return Unknown("this ShapeDtypeStruct has no sharding")
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh, sharding.spec
        if None in dimensions(spec):
            return Unknown("its spec is partly UNCONSTRAINED")
        # `eval_shape` fills in the Explicit axes of a mixed mesh, and only those.
        from_eval_shape = isinstance(mesh, AbstractMesh) and mesh.explicit_axes
        if from_eval_shape and set(axes_in(spec)).isdisjoint(mesh.auto_axes):
            return _from_type(sharding)
    return sharding


def dimensions(spec: PartitionSpec) -> list[Axes | None]:
    """Returns the mesh axes that split each dimension, or None if unconstrained."""
    parts: list[Axes | None] = []
    for part in partitions(spec):
        if part is PartitionSpec.UNCONSTRAINED:
            parts.append(None)
        elif part is None:
            parts.append(())
        else:
            parts.append(part if isinstance(part, tuple) else (part,))
    while parts and parts[-1] == ():
        parts.pop()
    return parts


def axes_in(spec: PartitionSpec) -> list[Hashable]:
    """Returns the mesh axes that `spec` gives to any dimension."""
    return [axis for part in dimensions(spec) for axis in part or ()]


def real_axes(mesh: AnyMesh, axes: Iterable[Hashable]) -> Axes:
    """Leaves out the axes of size 1, which split nothing."""
    return tuple(axis for axis in axes if mesh.shape[axis] > 1)


def split_axes(sharding: NamedSharding) -> Axes:
    """Returns the mesh axes that split some dimension."""
    return real_axes(sharding.mesh, axes_in(sharding.spec))


def unreduced_axes(sharding: Sharding) -> Set[Hashable]:
    """Returns the mesh axes whose devices hold the terms of a sum, and not copies."""
    return sharding.spec.unreduced if isinstance(sharding, NamedSharding) else set()


def devices_of(sharding: Sharding) -> list[jax.Device]:
    """Returns a sharding's devices in their own order, other hosts' included."""
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return list(sharding.mesh.devices.flat)
    return sorted(sharding.device_set, key=lambda device: device.id)


def has_devices(sharding: object) -> bool:
    """False for a sharding on an abstract mesh."""
    return not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def region_text(region: Iterable[tuple[int, int]]) -> str:
    """Returns `[0:4, 8:16]`."""
    return f"[{', '.join(f'{start}:{stop}' for start, stop in region)}]"


def axis_names(axes: Sequence[Hashable]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {listing(list(map(repr, axes)))}"


def spec_text(spec: PartitionSpec) -> str:
    """Returns one spelling for specs that differ only in form."""
    parts = [
        "UNCONSTRAINED"
        if axes is None
        else repr(axes if len(axes) > 1 else next(iter(axes), None))
        for axes in dimensions(spec)
    ]
    for word, axes in ("unreduced", spec.unreduced), ("reduced", spec.reduced):
        if axes:
            parts.append(f"{word}={{{', '.join(sorted(map(repr, axes)))}}}")
    return f"P({', '.join(parts)})"


def mesh_text(mesh: AnyMesh) -> str:
    axes = (
        f"{name}={size}{'' if kind.name == 'Auto' else ' ' + kind.name}"
        for (name, size), kind in zip(mesh.shape.items(), mesh.axis_types, strict=True)
    )
    return f"mesh({', '.join(axes)})"


def sharding_text(sharding: Sharding, *, with_devices: bool = False) -> str:
    """Returns `P('d') on mesh(d=4)` or `whole on cpu:0`."""
    if isinstance(sharding, NamedSharding):
        text = f"{spec_text(sharding.spec)} on {mesh_text(sharding.mesh)}"
        if with_devices and has_devices(sharding):
            text += f" of {device_names(devices_of(sharding))}"
    elif sharding.is_fully_replicated:
        text = f"whole on {device_names(devices_of(sharding))}"
    else:
        text = repr(sharding)
    memory = sharding.memory_kind
    return text if memory in (None, "device") else f"{text} in {memory}"


def place_text(sharding: Sharding) -> str:
    """Returns `P('d') on mesh(d=2) of cpu:0, cpu:1`."""
    return sharding_text(sharding, with_devices=True)


def layout_text(layout: Layout) -> str:
    """Returns `Layout((1, 0))`, with the tiles and the bits if there are any."""
    parts = [str(layout.major_to_minor)]
    if layout.tiling:
        parts.append(f"tiling={layout.tiling}")
    if bits := layout.sub_byte_element_size_in_bits:
        parts.append(f"sub_byte_element_size_in_bits={bits}")
    return f"Layout({', '.join(parts)})"


def same_place(a: Sharding, b: Sharding, rank: int) -> bool:
    if not (has_devices(a) and has_devices(b)):
        return bool(a == b)
    if any(len(getattr(sharding, "spec", ())) > rank for sharding in (a, b)):
        return bool(a == b)  # JAX would raise.
    return bool(a.is_equivalent_to(b, rank))
