"""Checks that a result does not depend on the mesh that computes it."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compare import device_copies, mismatches
from faketools._asserts.compare.device_copies import Copy, Parts
from faketools._asserts.compare.rules import (
    Close,
    Values,
    checked_tolerance,
    float_info,
    widened,
)
from faketools._asserts.placement.readable import why_unreadable
from faketools._asserts.placement.sharding_text import axis_names
from faketools._jax.tracing import is_staging
from faketools._jax.unknowns import Aspect
from faketools._mesh.fake import fake_mesh
from faketools._util.arguments import MAX_MESH_DEVICES
from faketools._util.text import brief, describe, table

_Shape = Mapping[str, int]
_AxisTypes = AxisType | Sequence[AxisType] | Mapping[str, AxisType] | None
_Row = tuple[str, str, str]

# The default tolerance asks that this share of a dtype's digits agree.
_DIGITS = 0.6
# For 8-bit floats that would let a factor of 2 pass.
_MAX_DEFAULT_RTOL = 0.125


@assertion
def assert_mesh_invariant(
    fn: Callable[[Mesh], object],
    meshes: Sequence[_Shape],
    *,
    axis_types: _AxisTypes = None,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that `fn(mesh)` gives the same result on each mesh as on one device.

    It catches a missing `psum`, a ring that turns the wrong way, and noise that
    depends on the sharding. Each call runs under `fake_mesh` and `jax.set_mesh`. The
    reference is the mesh with the same axes, all of size 1. Every device's copy of a
    result is compared, and a NaN fails. After a failure each axis is tried alone.

    Args:
        fn: Makes its own inputs, and returns a tree of arrays and numbers. Leaves
            are matched by path; callables and static data are not compared.
        meshes: The size of each axis by name, for each mesh, of up to 65,536 devices.
        axis_types: One `AxisType` for all axes, or one for each, in order or by name.
            With None they are Explicit, as `jax.make_mesh` makes them.
        rtol: The difference allowed, as a fraction of the reference's magnitude. The
            default allows another order of summation: 7e-5 for float32, 0.05 for
            bfloat16, 4e-10 for float64, and nothing for integers.
        atol: The difference allowed on top of that. The default is the default
            `rtol`, or `rtol` if that is less, times the leaf's typical magnitude.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a result differs. It names the leaves and the axes at fault.
        MisuseError: If no mesh has two devices, or `fn` returns nothing to compare.

    Example:
        >>> def total(mesh):
        ...     add = jax.shard_map(
        ...         jnp.sum, in_specs=jax.P("data"), out_specs=jax.P(), check_vma=False
        ...     )
        ...     return add(jax.device_put(np.ones(8, "float32"), jax.P("data")))
        >>> faketools.assert_mesh_invariant(total, [{"data": 4, "model": 2}])
        Traceback (most recent call last):
        AssertionError: ... 2.0 vs 8.0 ... Axis 'data' alone breaks the result; ...
    """
    if not callable(fn):
        raise Misuse(f"fn must be a function of a mesh, got {brief(fn)}.")
    shapes = _checked_meshes(meshes)
    for shape in shapes:
        _types_of(shape, axis_types)
    if is_staging():
        raise Misuse("it runs programs of its own, so call it outside jit.")
    trials = _Trials(
        fn,
        axis_types,
        None if rtol is None else checked_tolerance("rtol", rtol),
        None if atol is None else checked_tolerance("atol", atol),
    )
    for shape in shapes:
        if rows := trials.differences(shape):
            count = len({*trials.reference(shape), *(path for path, _, _ in rows)})
            raise Failure(
                f"{len(rows)} of {count} leaves differ between {_text(shape)} and one "
                "device",
                *table(rows, len(rows)),
                _diagnosis(trials, shape),
            )


def _checked_meshes(meshes: object) -> list[_Shape]:
    if not isinstance(meshes, Sequence) or not all(map(_is_shape, meshes)):
        raise Misuse(
            "meshes must be a list of sizes by axis name, such as "
            f"[{{'data': 2, 'model': 4}}], got {brief(meshes)}."
        )
    shapes: list[_Shape] = [{k: int(n) for k, n in each.items()} for each in meshes]
    sizes = [math.prod(shape.values()) for shape in shapes]
    if max(sizes, default=1) == 1:
        raise Misuse("no mesh has more than one device, so nothing would be checked.")
    if max(sizes) > MAX_MESH_DEVICES:
        raise Misuse(f"a mesh may have {MAX_MESH_DEVICES} devices, not {max(sizes)}.")
    return [shape for shape, size in zip(shapes, sizes, strict=True) if size > 1]


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Mapping) and all(
        isinstance(name, str)
        and isinstance(size, numbers.Integral)
        and not isinstance(size, bool)
        and int(size) > 0
        for name, size in shape.items()
    )


def _types_of(shape: _Shape, axis_types: _AxisTypes) -> tuple[AxisType, ...] | None:
    if axis_types is None:
        return None
    if isinstance(axis_types, Mapping):
        given: list[object] = [axis_types.get(name) for name in shape]
    elif isinstance(axis_types, Sequence):
        given = list(axis_types)
    else:
        given = [axis_types] * len(shape)
    types = tuple(kind for kind in given if isinstance(kind, AxisType))
    if not len(types) == len(given) == len(shape):
        raise Misuse(
            "axis_types must be an AxisType, or have one for each axis of "
            f"{_text(shape)}, got {brief(axis_types)}."
        )
    return types


def _text(shape: _Shape) -> str:
    return f"mesh({', '.join(f'{name}={size}' for name, size in shape.items())})"


class _Leaf(NamedTuple):
    """A result that has been read from its devices."""

    type: str
    parts: Parts
    default_rtol: float


class _Trials:
    """Runs the user's function on meshes, and compares what it returns."""

    def __init__(
        self,
        fn: Callable[[Mesh], object],
        axis_types: _AxisTypes,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._fn, self._axis_types, self._rtol, self._atol = fn, axis_types, rtol, atol
        self._references: dict[tuple[str, ...], dict[str, _Leaf]] = {}

    def reference(self, shape: _Shape) -> dict[str, _Leaf]:
        if (names := tuple(shape)) not in self._references:
            result = self._run(dict.fromkeys(names, 1))
            values = [_first_copy(leaf.parts) for leaf in result.values()]
            if not any(x.size and x.dtype.kind not in "OSU" for x in values):
                raise Misuse("fn returned no numbers, so nothing would be checked.")
            self._references[names] = result
        return self._references[names]

    def differences(self, shape: _Shape) -> list[_Row]:
        wanted, got = self.reference(shape), self._run(shape)
        rows = []
        for path, leaf in (got | wanted).items():
            if path not in got or path not in wanted:
                problem = f"{'missing' if path in wanted else 'only'} on this mesh"
            elif got[path].type != leaf.type:
                problem = f"is {got[path].type} on this mesh"
            else:
                problem = self._mismatch(got[path].parts, leaf)
            if problem:
                rows.append((path, leaf.type, problem))
        return rows

    def _run(self, shape: _Shape) -> dict[str, _Leaf]:
        sizes, types = tuple(shape.values()), _types_of(shape, self._axis_types)
        with fake_mesh(math.prod(sizes)):
            mesh = jax.make_mesh(sizes, tuple(shape), types)
            with jax.set_mesh(mesh):
                try:
                    result = jax.block_until_ready(self._fn(mesh))
                except Exception as error:
                    error.add_note(
                        f"assert_mesh_invariant: this was on {_text(shape)}."
                    )
                    raise
            return _read(result)

    def _mismatch(self, got: Parts, reference: _Leaf) -> str:
        wanted, default = _first_copy(reference.parts), reference.default_rtol
        rtol = self._rtol if self._rtol is not None else default
        atol = self._atol
        if atol is None:
            atol = min(rtol, default) and min(rtol, default) * _magnitude(got, wanted)
        found = mismatches.find(
            Close(rtol, atol, equal_nan=False), [got, reference.parts]
        )
        if not found:
            return ""
        return found.text(
            0, f"rtol={rtol:.2g}, atol={atol:.2g}" if rtol or atol else ""
        )


def _read(result: object) -> dict[str, _Leaf]:
    flat = {i: x for i, x in enumerate(leaves.measured(result)) if x is not None}
    if problems := {i: text for i, x in flat.items() if (text := why_unreadable(x))}:
        verdict = "of the result of fn cannot be read"
        raise Misuse(str(leaves.failure(result, problems, verdict)))
    leaves.refuse_unknown(result, Aspect.VALUES, Aspect.COPIES)
    paths, read = leaves.paths(result), {}
    for i, leaf in flat.items():
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        # Copied, since a later call of the function may donate or change it.
        parts = {
            region: [Copy(copy.value.copy(), copy.devices) for copy in copies]
            for region, copies in device_copies.read(array).items()
        }
        dtype = _first_copy(parts).dtype
        if type(leaf) in (float, complex):  # As from `float(loss)`.
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        # A class may give two of its leaves one path.
        read[paths[i] + f"#{i}" * (paths[i] in read)] = _Leaf(
            describe(array), parts, _default_rtol(dtype)
        )
    return read


def _first_copy(parts: Parts) -> Values:
    return next(iter(parts.values()))[0].value


def _default_rtol(dtype: np.dtype[np.generic]) -> float:
    is_inexact = dtype.kind in "fcV" and jnp.issubdtype(dtype, jnp.inexact)
    if not is_inexact:
        return 0.0
    return min(math.pow(float_info(dtype).eps, _DIGITS), _MAX_DEFAULT_RTOL)


@np.errstate(all="ignore")
def _magnitude(got: Parts, wanted: Values) -> float:
    """Returns the size of the terms whose rounding may show in a sum near zero.

    That is the mean magnitude of the elements that differ at all, since a mask such
    as -1e9 is the same in both results, and must not excuse errors in the others.
    In case only tiny ones differ, it is at least the lower quartile of all the
    distinct magnitudes.
    """
    wanted = widened(wanted)
    differs = np.zeros(wanted.shape, bool)
    for region, copies in got.items():
        cut = tuple(slice(*ends) for ends in region)
        differs[cut] = widened(copies[0].value) != wanted[cut]
    sizes = np.abs(wanted)
    usable = np.isfinite(sizes) & (sizes > 0)
    if not usable.any():
        return 0.0
    chosen = sizes[usable & differs]
    mean = (chosen / np.float64(chosen.size)).sum()
    return float(max(mean, np.quantile(np.unique(sizes[usable]), 0.25, method="lower")))


def _diagnosis(trials: _Trials, shape: _Shape) -> str:
    """Tries each axis alone, to say which one breaks the result."""
    one_device = dict.fromkeys(shape, 1)
    values = (_first_copy(leaf.parts) for leaf in trials.reference(shape).values())
    if any(x.dtype.kind in "fc" and np.isnan(x).any() for x in map(widened, values)):
        return "The result has a NaN even on one device."
    if trials.differences(one_device):
        return (
            "Two calls on one device differ too, so the mesh may not be the cause. "
            "fn must make its own inputs, from fixed seeds."
        )
    axes = [name for name, size in shape.items() if size > 1]
    bad, good, errors = list[str](), list[str](), list[str]()
    for name in axes:
        try:
            alone = one_device | {name: shape[name]}
            breaks = len(axes) == 1 or trials.differences(alone)
        except Exception as error:  # It must not hide the failure that is at hand.
            errors.append(f"With axis {name!r} alone, fn raised {brief(error)}.")
        else:
            (bad if breaks else good).append(name)
    if bad:
        verb = "alone breaks" if len(bad) == 1 else "each break"
        fine = f"; {axis_names(good)} {'does' if len(good) == 1 else 'do'} not"
        text = f"A{axis_names(bad)[1:]} {verb} the result{fine * bool(good)}."
    elif errors:
        text = "No axis was seen to break the result alone."
    else:
        text = "No axis breaks the result alone, only several together."
    return "\n".join([text, *errors])
