"""Assertions on how arrays are split over devices. They never read array data."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Unpack

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.tree_prefix import expected_per_leaf
from faketools._asserts.placement.sharding_text import (
    Unknown,
    axis_names,
    dimensions,
    has_devices,
    mesh_text,
    real_axes,
    sharding_of,
    sharding_text,
    spec_text,
)
from faketools._util.text import brief, bytes_text, describe, table

_WHERE_IT_IS_KNOWN = (
    "A sharding is known for an array, for a ShapeDtypeStruct that was given one, and "
    "for a tracer on an Explicit mesh. Otherwise, assert on the function's result."
)


@assertion
def assert_tree_sharding(tree: Any, expected: Any, **options: Unpack[Options]) -> None:
    """Checks that every leaf is split over the devices as `expected` says.

    Shardings are compared by meaning: `P('d')` is `P('d', None)`, and a mesh axis of
    size 1 splits nothing. `P.UNCONSTRAINED` matches any split of its dimension.

    Args:
        tree: Arrays, `ShapeDtypeStruct`s, or tracers on an Explicit mesh. A leaf
            whose sharding cannot be known is an error.
        expected: A `PartitionSpec`, a `Sharding`, or a pytree prefix of them. A spec
            refers to the leaf's own mesh. A `Sharding` also fixes the devices and
            the kind of memory.
    """
    flat = _leaves_of(tree)
    wanted = expected_per_leaf(
        tree,
        expected,
        lambda node: isinstance(node, PartitionSpec | Sharding),
        "a PartitionSpec or a Sharding",
    )
    shardings = list(map(sharding_of, flat))
    usual_mesh = _usual_mesh(shardings)
    verdicts: dict[Any, str | None] = {}
    problems = {}
    for i, (leaf, actual, want) in enumerate(zip(flat, shardings, wanted, strict=True)):
        if isinstance(actual, Unknown):
            problems[i] = f"sharding unknown: {actual.reason}"
        elif actual is None:
            problems[i] = f"not on any device, expected {_expected_text(want)}"
        else:
            case = actual, want, len(leaf.shape)
            if case not in verdicts:
                verdicts[case] = _difference(*case, usual_mesh)
            if problem := verdicts[case]:
                problems[i] = problem
    if any(isinstance(sharding, Unknown) for sharding in shardings):
        verdict = "cannot be shown to have the expected sharding"
        raise Misuse(str(leaves.failure(tree, problems, verdict, _WHERE_IT_IS_KNOWN)))
    if problems:
        raise leaves.failure(tree, problems, "do not have the expected sharding")


@assertion
def assert_tree_is_partitioned(
    tree: Any, *, max_replicated_fraction: float = 0.0, **options: Unpack[Options]
) -> None:
    """Checks that the tree's bytes are split over devices, as FSDP needs.

    A leaf counts as replicated if each device that has it holds all of it. So does
    one on a single device or on the host. One split over any mesh axis does not.

    Args:
        tree: Arrays, `ShapeDtypeStruct`s, or tracers on an Explicit mesh.
        max_replicated_fraction: The share of the tree's bytes, from 0 to 1, that may
            be in replicated leaves, such as biases and step counters.
    """
    limit = max_replicated_fraction
    if isinstance(limit, bool) or not (
        isinstance(limit, numbers.Real) and 0 <= float(limit) <= 1
    ):
        raise Misuse(
            f"max_replicated_fraction must be a number from 0 to 1, got {brief(limit)}."
        )
    flat = _leaves_of(tree)
    shardings = list(map(sharding_of, flat))
    sizes, unknown = [], {}
    for i, (leaf, sharding) in enumerate(zip(flat, shardings, strict=True)):
        shape, dtype = leaves.shape_of(leaf), leaves.dtype_of(leaf)
        if isinstance(sharding, Unknown):
            unknown[i] = f"sharding unknown: {sharding.reason}"
        elif shape is None or dtype is None:
            unknown[i] = "not an array, so its size is unknown"
        else:
            sizes.append(math.prod(shape) * dtype.itemsize)
    if unknown:
        verdict = "cannot be checked"
        raise Misuse(str(leaves.failure(tree, unknown, verdict, _WHERE_IT_IS_KNOWN)))
    if not (total := sum(sizes)):
        raise Misuse("the tree holds no bytes, so nothing would be checked.")

    is_whole = {sharding: _is_whole(sharding) for sharding in set(shardings)}
    whole = [i for i, size in enumerate(sizes) if size and is_whole[shardings[i]]]
    replicated = sum(sizes[i] for i in whole)
    if replicated / total <= limit:
        return
    whole.sort(key=lambda i: -sizes[i])
    paths, mesh = leaves.paths(tree), _usual_mesh(shardings)
    rows = (
        (paths[i], describe(flat[i]), bytes_text(sizes[i]), _unused(shardings[i], mesh))
        for i in whole
    )
    raise Failure(
        f"{bytes_text(replicated)} of {bytes_text(total)} is not partitioned, in "
        f"{len(whole)} of {len(flat)} leaves (a fraction of "
        f"{replicated / total:.3g}, max_replicated_fraction={limit})",
        *table(rows, len(whole)),
    )


def _leaves_of(tree: Any) -> list[Any]:
    flat: list[Any] = jax.tree.leaves(tree)
    if not flat:
        raise Misuse("the tree has no leaves, so nothing would be checked.")
    return flat


def _usual_mesh(shardings: Sequence[Any]) -> Any:
    """Returns the mesh that a leaf without one presumably belongs on, if any."""
    meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
    candidates = itertools.chain(meshes, [jax.sharding.get_abstract_mesh()])
    return next((mesh for mesh in candidates if not mesh.empty), None)


def _expected_text(expected: PartitionSpec | Sharding) -> str:
    if isinstance(expected, PartitionSpec):
        return spec_text(expected)
    return sharding_text(expected)


def _difference(actual: Any, expected: Any, rank: int, usual_mesh: Any) -> str | None:
    spec = getattr(expected, "spec", expected)
    is_spec = isinstance(spec, PartitionSpec)
    got, want = sharding_text(actual), _expected_text(expected)
    if is_spec and len(dimensions(spec)) > rank:
        return f"{got}, expected {want}, which has too many dimensions"

    if isinstance(expected, PartitionSpec):
        mesh = actual.mesh if isinstance(actual, NamedSharding) else usual_mesh
        if mesh is None:
            if actual.is_fully_replicated and not _named_axes(spec):
                return None
            return f"{got}, with no mesh, expected {want}"
        if missing := [a for a in _named_axes(spec) if a not in mesh.shape]:
            lack = f"{mesh_text(mesh)} has no {axis_names(missing)}"
            return f"{got}, expected {want}, but {lack}"
        if _follows(actual, spec, mesh, rank):
            return None
        on = "" if isinstance(actual, NamedSharding) else f" on {mesh_text(mesh)}"
        return f"{got}, expected {want}{on}"

    if _same(actual, expected, rank):
        return None
    if (
        has_devices(actual)
        and has_devices(expected)
        and (got == want or actual.device_set != expected.device_set)
    ):
        got, want = (sharding_text(s, with_devices=True) for s in (actual, expected))
    return f"{got}, expected {want}"


def _named_axes(spec: PartitionSpec) -> list[Any]:
    split = [axis for part in dimensions(spec) for axis in part or ()]
    return [*split, *spec.unreduced, *spec.reduced]


def _same(actual: Any, expected: Any, rank: int) -> bool:
    concrete = has_devices(actual) and has_devices(expected)
    if not isinstance(expected, NamedSharding):
        return concrete and bool(actual.is_equivalent_to(expected, rank))
    spec, mesh = expected.spec, expected.mesh
    if concrete and None not in dimensions(spec):
        return bool(actual.is_equivalent_to(expected, rank))
    if not isinstance(actual, NamedSharding):
        return _follows(actual, spec, mesh, rank)
    if concrete and list(actual.mesh.devices.flat) != list(mesh.devices.flat):
        return False
    return (
        list(actual.mesh.shape.items()) == list(mesh.shape.items())
        and (actual.memory_kind or "device") == (expected.memory_kind or "device")
        and _follows(actual, spec, mesh, rank)
    )


def _follows(actual: Any, spec: PartitionSpec, mesh: Any, rank: int) -> bool:
    """Whether `actual` is what `spec` means on `mesh`."""
    if not isinstance(actual, NamedSharding):
        if actual.num_devices != mesh.size:
            return False
        if actual.is_fully_replicated:
            return not real_axes(mesh, _named_axes(spec))
        return (
            isinstance(mesh, jax.sharding.Mesh)
            and None not in dimensions(spec)
            and actual.is_equivalent_to(NamedSharding(mesh, spec), rank)
        )
    pairs = itertools.zip_longest(
        dimensions(actual.spec), dimensions(spec), fillvalue=()
    )
    sums = (actual.spec.unreduced, spec.unreduced), (actual.spec.reduced, spec.reduced)
    return all(
        want is None or real_axes(mesh, got) == real_axes(mesh, want)
        for got, want in pairs
    ) and not any(real_axes(mesh, got ^ want) for got, want in sums)


def _is_whole(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        parts = dimensions(sharding.spec)
        return not any(real_axes(sharding.mesh, axes) for axes in parts)
    return sharding is None or bool(sharding.is_fully_replicated)


def _unused(sharding: Any, usual_mesh: Any) -> str:
    if isinstance(sharding, NamedSharding):
        mesh, place = sharding.mesh, "replicated"
    else:
        mesh = usual_mesh
        place = "on the host" if sharding is None else sharding_text(sharding)
    if mesh is None:
        return f"{place}, with no mesh"
    free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if axes := real_axes(mesh, free):
        return f"{place}, leaves mesh {axis_names(axes)} unused"
    return f"{mesh_text(mesh)} has only one device to split it over"
