"""Assertions on how arrays are split over devices. They never read array data."""

import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Unpack

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.tree_prefix import expected_per_leaf
from faketools._asserts.placement.sharding_text import (
    AnyMesh,
    Axes,
    Unknown,
    axes_in,
    axis_names,
    devices_of,
    dimensions,
    has_devices,
    mesh_text,
    place_text,
    real_axes,
    sharding_of,
    sharding_text,
    spec_text,
    split_axes,
)
from faketools._util.text import brief, bytes_text, describe, table

_WHERE_IT_IS_KNOWN = (
    "A sharding is known for an array, for a ShapeDtypeStruct that was given one, and "
    "for a tracer on an Explicit mesh. Otherwise, assert on the function's result."
)
_PYTHON_NUMBERS = (
    "A Python number counts as a leaf on the host. If it is only a setting of a model, "
    "such as a dropout rate, pass the model's arrays alone."
)


@assertion
def assert_tree_sharding(
    tree: object, expected: object, **options: Unpack[Options]
) -> None:
    """Checks that every leaf is split over the devices as `expected` says.

    Shardings are compared by meaning: `P('d')` is `P('d', None)`, and a mesh axis of
    size 1 splits nothing. `P.UNCONSTRAINED` matches any split of its dimension.

    Args:
        tree: Arrays, `ShapeDtypeStruct`s, or tracers on an Explicit mesh. A leaf
            whose sharding cannot be known is an error.
        expected: A `PartitionSpec`, a `Sharding`, or a pytree prefix of them. A spec
            refers to the leaf's own mesh. A `Sharding` also fixes the devices and
            the kind of memory.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a leaf has another sharding. It names each such leaf.
        MisuseError: If the tree has no array, or a sharding cannot be known.

    Example:
        >>> with faketools.fake_devices(2), jax.set_mesh(jax.make_mesh((2,), ("d",))):
        ...     tree = {"w": jax.device_put(np.ones((4, 4), "f"), jax.P("d"))}
        ...     faketools.assert_tree_sharding(tree, jax.P("d", None))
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
    # Most leaves share a few shardings, and comparing them is slow.
    verdicts: dict[Hashable, str | None] = {}
    problems = {}
    for i, (leaf, actual, want) in enumerate(zip(flat, shardings, wanted, strict=True)):
        if leaf is None:
            continue
        if isinstance(actual, Unknown):
            problems[i] = f"sharding unknown: {actual.reason}"
        elif actual is None:
            problems[i] = f"not on any device, expected {_expected_text(want)}"
        else:
            case = actual, want, len(leaves.shape_of(leaf) or ())
            if case not in verdicts:
                verdicts[case] = _difference(*case, usual_mesh)
            if problem := verdicts[case]:
                problems[i] = problem
    if any(isinstance(sharding, Unknown) for sharding in shardings):
        verdict = "cannot be shown to have the expected sharding"
        raise leaves.misuse(tree, problems, verdict, _WHERE_IT_IS_KNOWN)
    if problems:
        verdict = "do not have the expected sharding"
        raise leaves.failure(tree, problems, verdict, *_advice(flat, problems))


@assertion
def assert_tree_is_partitioned(
    tree: object,
    *,
    axes: str | Sequence[str] | None = None,
    max_replicated_fraction: float = 0.0,
    **options: Unpack[Options],
) -> None:
    """Checks that the tree's bytes are split over devices, as FSDP needs.

    A leaf on a single device or on the host counts as replicated.

    Args:
        tree: Arrays, `ShapeDtypeStruct`s, or tracers on an Explicit mesh.
        axes: The mesh axes that must each split a leaf, or else it counts as
            replicated. Those of size 1 are passed over, unless all have size 1.
            With None, any one axis is enough.
        max_replicated_fraction: The share of the tree's bytes, from 0 to 1, that may
            be in replicated leaves, such as biases and step counters.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If too much is replicated. It lists the largest leaves first.
        MisuseError: If the tree has no bytes, a sharding cannot be known, or no
            leaf's mesh has one of `axes`.

    Example:
        >>> mesh = jax.sharding.AbstractMesh((32, 2), ("fsdp", "tp"))
        >>> sharding = jax.NamedSharding(mesh, jax.P(None, "tp"))
        >>> w = jax.ShapeDtypeStruct((64, 64), "float32", sharding=sharding)
        >>> faketools.assert_tree_is_partitioned(w)
        >>> faketools.assert_tree_is_partitioned(w, axes="fsdp")
        Traceback (most recent call last):
        AssertionError: ... P(None, 'tp') keeps 32 copies over axis 'fsdp'
    """
    limit = max_replicated_fraction
    if isinstance(limit, bool) or not (
        isinstance(limit, numbers.Real) and 0 <= float(limit) <= 1
    ):
        raise Misuse(
            f"max_replicated_fraction must be a number from 0 to 1, got {brief(limit)}."
        )
    wanted = _checked_axes(axes)
    flat = _leaves_of(tree)
    sizes, shardings = _sizes_and_shardings(tree, flat, wanted)
    if not (total := sum(sizes)):
        raise Misuse("the tree holds no bytes, so nothing would be checked.")
    meshes = {s.mesh for s in set(shardings) if isinstance(s, NamedSharding)}
    lacking = [axis for axis in wanted if all(axis not in m.shape for m in meshes)]
    if meshes and lacking:
        raise Misuse(f"{mesh_text(meshes.pop())} has no {axis_names(lacking)}.")

    is_split = {sharding: _is_split(sharding, wanted) for sharding in set(shardings)}
    whole = [i for i, size in enumerate(sizes) if size and not is_split[shardings[i]]]
    replicated = sum(sizes[i] for i in whole)
    if replicated / total <= limit:
        return
    whole.sort(key=lambda i: -sizes[i])
    paths, mesh = leaves.paths(tree), _usual_mesh(shardings)

    def row(i: int) -> tuple[str, ...]:
        sharding, shape = shardings[i], leaves.shape_of(flat[i]) or ()
        if wanted and isinstance(sharding, NamedSharding):
            problem = _copies_kept(sharding, shape, wanted)
        else:
            problem = _unused(sharding, mesh)
        return paths[i], describe(flat[i]), bytes_text(sizes[i]), problem

    over = f" over {axis_names(wanted)}" if wanted else ""
    raise Failure(
        f"{bytes_text(replicated)} of {bytes_text(total)} is not partitioned{over}, in "
        f"{len(whole)} of {len(flat)} leaves (a fraction of "
        f"{replicated / total:.3g}, max_replicated_fraction={limit})",
        *table(map(row, whole), len(whole)),
        *_advice(flat, whole),
    )


def _advice(flat: Sequence[object], bad: Iterable[int]) -> list[str]:
    return [_PYTHON_NUMBERS] * any(type(flat[i]) in (bool, int, float) for i in bad)


def _checked_axes(axes: object) -> Axes:
    if axes is None:
        return ()
    names = tuple(axes) if isinstance(axes, tuple | list | set | frozenset) else (axes,)
    if not names or not all(isinstance(name, str) for name in names):
        raise Misuse(f"axes must be one or more names of mesh axes, got {brief(axes)}.")
    return tuple(dict.fromkeys(names))


def _sizes_and_shardings(
    tree: object, flat: Sequence[object], axes: Axes
) -> tuple[list[int], list[Sharding | None]]:
    """Returns the bytes and the sharding of each leaf, or refuses the call."""
    sizes, shardings, unknown = [], [], {}
    for i, leaf in enumerate(flat):
        sharding = sharding_of(leaf)
        shape, dtype = leaves.shape_of(leaf), leaves.dtype_of(leaf)
        if isinstance(sharding, Unknown):
            unknown[i] = f"sharding unknown: {sharding.reason}"
        elif leaf is not None and (shape is None or dtype is None):
            unknown[i] = "not an array, so its size is unknown"
        elif axes and sharding and (reason := _why_axes_unknown(sharding, axes)):
            unknown[i] = reason
        else:
            sizes.append(0 if shape is None else math.prod(shape) * dtype.itemsize)
            shardings.append(sharding)
    if unknown:
        verdict = "cannot be checked"
        raise leaves.misuse(tree, unknown, verdict, _WHERE_IT_IS_KNOWN)
    return sizes, shardings


def _why_axes_unknown(sharding: Sharding, axes: Axes) -> str | None:
    if not isinstance(sharding, NamedSharding):
        return None if sharding.is_fully_replicated else "its sharding names no axes"
    manual = [axis for axis in axes if axis in sharding.mesh.manual_axes]
    return f"it is one device's block on {axis_names(manual)}" if manual else None


def _leaves_of(tree: object) -> list[object]:
    """Returns the leaves, with None in place of each callable one."""
    flat: list[object] = leaves.measured(tree)
    if not flat:
        raise Misuse("the tree has no leaves, so nothing would be checked.")
    return flat


def _usual_mesh(shardings: Sequence[object]) -> AnyMesh | None:
    """Returns the mesh that a leaf without one presumably belongs on, if any."""
    meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
    candidates = itertools.chain(meshes, [jax.sharding.get_abstract_mesh()])
    return next((mesh for mesh in candidates if not mesh.empty), None)


def _expected_text(expected: PartitionSpec | Sharding) -> str:
    if isinstance(expected, PartitionSpec):
        return spec_text(expected)
    return sharding_text(expected)


def _difference(
    actual: Sharding,
    expected: PartitionSpec | Sharding,
    rank: int,
    usual_mesh: AnyMesh | None,
) -> str | None:
    spec = getattr(expected, "spec", expected)
    got, want = sharding_text(actual), _expected_text(expected)
    if isinstance(spec, PartitionSpec) and len(dimensions(spec)) > rank:
        return f"{got}, expected {want}, which has too many dimensions"

    if isinstance(expected, PartitionSpec):
        mesh = actual.mesh if isinstance(actual, NamedSharding) else usual_mesh
        if mesh is None:
            if actual.is_fully_replicated and not _named_axes(expected):
                return None
            return f"{got}, with no mesh, expected {want}"
        if missing := [a for a in _named_axes(expected) if a not in mesh.shape]:
            lack = f"{mesh_text(mesh)} has no {axis_names(missing)}"
            return f"{got}, expected {want}, but {lack}"
        if _follows(actual, expected, mesh, rank):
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
        got, want = place_text(actual), place_text(expected)
    return f"{got}, expected {want}"


def _named_axes(spec: PartitionSpec) -> list[Hashable]:
    return [*axes_in(spec), *spec.unreduced, *spec.reduced]


def _same(actual: Sharding, expected: Sharding, rank: int) -> bool:
    concrete = has_devices(actual) and has_devices(expected)
    if not isinstance(expected, NamedSharding):
        return concrete and bool(actual.is_equivalent_to(expected, rank))
    spec, mesh = expected.spec, expected.mesh
    if concrete and None not in dimensions(spec):
        return bool(actual.is_equivalent_to(expected, rank))
    if not isinstance(actual, NamedSharding):
        return _follows(actual, spec, mesh, rank)
    if concrete and devices_of(actual) != devices_of(expected):
        return False
    return (
        list(actual.mesh.shape.items()) == list(mesh.shape.items())
        and (actual.memory_kind or "device") == (expected.memory_kind or "device")
        and _follows(actual, spec, mesh, rank)
    )


def _follows(actual: Sharding, spec: PartitionSpec, mesh: AnyMesh, rank: int) -> bool:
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
        want is None or real_axes(mesh, got or ()) == real_axes(mesh, want)
        for got, want in pairs
    ) and not any(real_axes(mesh, got ^ want) for got, want in sums)


def _is_split(sharding: Sharding | None, axes: Axes) -> bool:
    """Whether each of `axes` splits an array; with none given, whether any does."""
    if not isinstance(sharding, NamedSharding):
        return sharding is not None and not sharding.is_fully_replicated
    split = split_axes(sharding)
    needed = {axis for axis in axes if sharding.mesh.shape.get(axis) != 1}
    return bool(needed and needed.issubset(split)) if axes else bool(split)


def _copies_kept(sharding: NamedSharding, shape: tuple[int, ...], axes: Axes) -> str:
    mesh, split = sharding.mesh, split_axes(sharding)
    if lacking := [axis for axis in axes if axis not in mesh.shape]:
        return f"{mesh_text(mesh)} has no {axis_names(lacking)}"
    unused = [axis for axis in real_axes(mesh, axes) if axis not in split]
    if not unused:
        return f"{mesh_text(mesh)} has only one device on {axis_names(axes)}"
    copies = math.prod(mesh.shape[axis] for axis in unused)
    text = f"{spec_text(sharding.spec)} keeps {copies} copies over {axis_names(unused)}"
    # JAX drops an axis from a sharding constraint if it does not divide the dimension.
    parts = itertools.chain(dimensions(sharding.spec), itertools.repeat(()))
    free = [size for size, part in zip(shape, parts, strict=False) if not part]
    if free and all(size % copies for size in free):
        text += f"; {copies} does not divide {' or '.join(map(str, free))}"
    return text


def _unused(sharding: Sharding | None, usual_mesh: AnyMesh | None) -> str:
    """Says where an unsplit leaf is, and which mesh axes could have split it."""
    mesh: AnyMesh | None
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
