"""Checks that a result does not depend on the mesh that computes it."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Unpack

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.placement.sharding_text import axis_names
from faketools._equivalence import results, verdict
from faketools._equivalence.first_line.report import NO_LINE, Side, first_line
from faketools._equivalence.mesh_use import MeshUse, maps_follow_the_context
from faketools._equivalence.results import Result, Tolerance, Watch, unwatched
from faketools._hardware import description, names
from faketools._jax.tracing import is_staging
from faketools._mesh.fake import mesh_of
from faketools._util.arguments import MAX_MESH_DEVICES
from faketools._util.text import brief, table

_Shape = Mapping[str, int]
_AxisTypes = AxisType | Sequence[AxisType] | Mapping[str, AxisType] | None

# No accelerator rounds the operands of a float32 product to less than bfloat16.
_PRODUCT_PRECISION = 2.0**-7


@assertion
def assert_mesh_invariant(
    fn: Callable[[Mesh], object],
    meshes: Sequence[_Shape],
    *,
    axis_types: _AxisTypes = None,
    hardware: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that `fn(mesh)` gives the same result on each mesh as on one device.

    It catches a missing `psum`, a ring that turns the wrong way, and noise that
    depends on the sharding. Each call runs under `fake_mesh` and `jax.set_mesh`. The
    reference is the mesh with the same axes, all of size 1. Every device's copy of a
    result is compared, and a NaN fails. After a failure each axis is tried alone,
    and the first operation whose inputs agree and whose results do not is named.

    Args:
        fn: Makes its own inputs, and returns a tree of arrays and numbers. Leaves
            are matched by path; callables and static data are not compared.
        meshes: The size of each axis by name, for each mesh, of up to 65,536 devices.
        axis_types: One `AxisType` for all axes, or one for each, in order or by name.
            With None they are Explicit, as `jax.make_mesh` makes them.
        hardware: A kind of device, such as "v5p" or "h100". Both sides then run on
            such devices, with their branches, kernels and rounding.
        rtol: The difference allowed, as a fraction of the reference's magnitude. The
            default allows another order of summation: 7e-5 for float32, 0.05 for
            bfloat16, 4e-10 for float64, and nothing for integers.
        atol: The difference allowed on top of that. The default is the default
            `rtol`, or `rtol` if that is less, times the leaf's typical magnitude. A
            far smaller element gets only what rounding is measured to do to it.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a result differs. It names the leaves, axes and line.
        MisuseError: If no mesh has two devices, or `fn` splits nothing over them, or
            returns nothing to compare.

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
    trials = _Trials(fn, axis_types, hardware, Tolerance.checked(rtol, atol))
    use = MeshUse()
    for shape in shapes:
        try:
            judge, rows = trials, trials.differences(shape, use)
        except NotImplementedError as error:
            # `fake_mesh` refuses `float(loss)` if that comes from copies that differ.
            if (line := _first_line(trials, shape, [])).startswith(NO_LINE):
                raise
            summary = f"fn reads a value that is not defined on {_text(shape)}"
            raise Failure(summary, f"  {error}", line) from error
        if rows and hardware is not None:
            judge, rows = _apart_from_rounded_products(trials, shape)
        if rows:
            count = len({*judge.reference(shape), *(path for path, _, _ in rows)})
            raise Failure(
                f"{len(rows)} of {count} leaves differ between {_text(shape)} and one "
                "device",
                *table(rows, len(rows)),
                _diagnosis(judge, shape, [path for path, _, _ in rows]),
            )
    if not use.seen:
        raise Misuse(
            "fn never split an array or a computation over the mesh, so nothing was "
            "checked. Shard its inputs, as with jax.device_put(x, jax.P('data'))."
        )


def _apart_from_rounded_products(
    trials: "_Trials", shape: _Shape
) -> tuple["_Trials", list[verdict.Row]]:
    """An accelerator rounds a product's operands, which magnifies any last digit.

    So two right programs may differ by that much, but not once products are exact.
    """
    exact = dataclasses.replace(trials, exact_products=True)
    if exact_rows := exact.differences(shape):
        return exact, exact_rows
    coarse = trials.tolerance._replace(precision=_PRODUCT_PRECISION)
    trials = dataclasses.replace(trials, tolerance=coarse)
    return trials, trials.differences(shape)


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


@dataclasses.dataclass
class _Trials:
    """Runs the user's function on meshes, and compares what it returns."""

    fn: Callable[[Mesh], object]
    axis_types: _AxisTypes
    hardware: str | None
    tolerance: Tolerance
    exact_products: bool = False

    def __post_init__(self) -> None:
        self._references: dict[tuple[str, ...], Result] = {}

    def reference(self, shape: _Shape) -> Result:
        if (axes := tuple(shape)) not in self._references:
            self._references[axes] = self.run(_one_device(shape))
            results.refuse_empty(self._references[axes], "fn")
        return self._references[axes]

    def differences(self, shape: _Shape, watch: Watch = unwatched) -> list[verdict.Row]:
        wanted = self.reference(shape)
        run, rerun = (
            functools.partial(self.run, x) for x in (shape, _one_device(shape))
        )
        return verdict.differences(
            run(watch), wanted, self.tolerance, (run, rerun), "on this mesh"
        )

    def run(self, shape: _Shape, watch: Watch = unwatched) -> Result:
        sizes, types = tuple(shape.values()), _types_of(shape, self.axis_types)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mesh_of(_devices(self.hardware, math.prod(sizes))))
            stack.enter_context(maps_follow_the_context())
            if self.exact_products:
                stack.enter_context(jax.default_matmul_precision("highest"))
            mesh = _make_mesh(shape, types)
            with jax.set_mesh(mesh):
                try:
                    result = jax.block_until_ready(watch(lambda: self.fn(mesh)))
                except Exception as error:
                    error.add_note(
                        f"assert_mesh_invariant: this was on {_text(shape)}."
                    )
                    raise
            return results.read(result, "fn", may_be_lost=mesh.size > 1)


def _one_device(shape: _Shape) -> dict[str, int]:
    return dict.fromkeys(shape, 1)


def _devices(hardware: str | None, count: int) -> description.Hardware:
    if hardware is None:
        return description.cpus(count, 1)
    try:
        return names.of_family("", hardware, count)
    except ValueError as error:
        raise Misuse(str(error).removeprefix(": ")) from None


def _make_mesh(shape: _Shape, types: tuple[AxisType, ...] | None) -> Mesh:
    """Any sizes will do, even those that `jax.make_mesh` refuses on a TPU's links."""
    devices = np.reshape(np.array(jax.devices()), tuple(shape.values()))
    return Mesh(devices, tuple(shape), types or (AxisType.Explicit,) * len(shape))


def _diagnosis(trials: _Trials, shape: _Shape, paths: list[str]) -> str:
    """Says which axis alone breaks the results at `paths`, and at which line."""
    one_device = _one_device(shape)
    if results.has_nan(trials.reference(shape)):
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
    # The fewer devices, the quicker it is to keep all values.
    smaller = one_device | {bad[0]: shape[bad[0]]} if len(bad) == 1 else shape
    return "\n".join([text, *errors, _first_line(trials, smaller, paths)])


def _first_line(trials: _Trials, shape: _Shape, paths: list[str]) -> str:
    split = {name: size for name, size in shape.items() if size > 1}
    got = Side(functools.partial(trials.run, shape), f"on {_text(split)}")
    wanted = Side(functools.partial(trials.run, _one_device(shape)), "on one device")
    return first_line(got, wanted, paths, trials.tolerance, padded=False)
