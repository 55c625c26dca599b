"""The mesh in JAX's types: how a replica sees its values, and how the outside does."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from faketools._jax.arrays import uncommitted_copy
from faketools._jax.names import private
from faketools._jax.tracing import outside_traces
from faketools._jax.types import Aval, Equation

_Result = TypeVar("_Result")

# These only change a value's type or placement.
CASTS = frozenset(
    {
        "all_gather_done",
        "all_to_all_done",
        "layout_constraint",
        "mesh_cast",
        "pbroadcast_done",
        "ppermute_done",
        "preduced",
        "psum_done",
        "pvary",
        "reduce_scatter_done",
        "reduced_vary_cast",
        "reduced_vary_cast_p",
        "relayout",
        "reshard",
        "shard_alike",
        "sharding_constraint",
        "vary_unreduced_cast",
        "vary_unreduced_cast_p",
    }
)


@functools.lru_cache(maxsize=256)
def pmap_mesh(axis_name: Any, size: int) -> AbstractMesh:
    return AbstractMesh((size,), (axis_name,), (AxisType.Manual,))


@contextlib.contextmanager
def manual_region(mesh: AbstractMesh, *, check_vma: bool = False) -> Iterator[None]:
    """The context in which JAX runs the body of a map over `mesh`'s manual axes."""
    sizes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with (
        private.extend_axis_env_nd(sizes),
        # A transformation may get here under a mesh of another size, which JAX refuses.
        jax.sharding.use_abstract_mesh(private.empty_abstract_mesh),
        jax.sharding.use_abstract_mesh(mesh),
        private.check_vma(check_vma),
    ):
        yield


@functools.cache
def _no_mesh_settings() -> list[tuple[Any, Any]]:
    return [
        (private.abstract_mesh_setting, private.empty_abstract_mesh),
        (private.concrete_mesh_setting, private.empty_concrete_mesh),
        (private.check_vma, False),
    ]


class no_mesh:
    """A context for computing on one device, whatever mesh is set.

    It surrounds each operation of a lock-step replica, so it is written for speed.
    """

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = [(s, s.swap_local(value)) for s, value in _no_mesh_settings()]

    def __exit__(self, *_: object) -> None:
        for setting, value in self._before:
            setting.set_local(value)


class Outside:
    """The trace and the named axes around a map, as they are when this is made."""

    def __init__(self) -> None:
        self._context = private.trace_ctx
        self.trace, self._axes = self._context.trace, self._context.axis_env

    def call(
        self, function: Callable[..., _Result], *args: object, **kwargs: object
    ) -> _Result:
        """Computes on one device, as if the map had not been entered.

        While any axis is bound, JAX takes a slow path for every operation.
        """
        context = self._context
        trace, axes = context.trace, context.axis_env
        context.set_trace(self.trace)
        context.set_axis_env(self._axes)
        try:
            with no_mesh():
                return function(*args, **kwargs)
        finally:
            context.set_trace(trace)
            context.set_axis_env(axes)


def of_array(aval: Aval) -> jax.core.ShapedArray:
    """Returns the type of an array, or of the one that a future or reference holds."""
    inner = getattr(aval, "inner_aval", aval)
    assert isinstance(inner, jax.core.ShapedArray), aval
    return inner


def retyped(
    aval: Aval, shape: tuple[int, ...], mesh: AbstractMesh | None = None
) -> jax.core.ShapedArray:
    """Returns `aval` with another shape, and on `mesh` or on none."""
    aval = of_array(aval)
    sharding = mesh and jax.NamedSharding(mesh, jax.P(*[None] * len(shape)))
    return jax.core.ShapedArray(shape, aval.dtype, aval.weak_type, sharding=sharding)


def constant_without_mesh(value: jax.Array) -> jax.Array:
    """A jaxpr's constant has in its type the mesh that it was made under."""
    aval = jax.typeof(value)
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.empty:
        return value
    if isinstance(value, np.ndarray):
        return private.TypedNdArray(value, retyped(aval, aval.shape))
    if isinstance(value, jax.core.Tracer):
        return value
    with outside_traces(), no_mesh():
        return uncommitted_copy(value)


def ppermute_axes(
    given: tuple[Hashable, ...], mesh_order: tuple[Hashable, ...]
) -> tuple[Hashable, ...]:
    """Returns the order of axes in which JAX numbers the replicas of a `ppermute`."""
    ordered = tuple(name for name in mesh_order if name in given)
    refuses = getattr(jax.config, "jax_raise_on_ppermute_sort_diff", None)
    if refuses and ordered != given:
        raise RuntimeError(f"ppermute: name the axes in the mesh's order, {ordered}.")
    return ordered if refuses is None else given


def without_shardings(params: Mapping[str, object]) -> dict[str, object]:
    """Returns a primitive's parameters for use under `no_mesh`."""
    return {name: _without_sharding(value) for name, value in params.items()}


def _without_sharding(param: object) -> object:
    if isinstance(param, jax.NamedSharding):
        return None
    if type(param) is tuple and param and type(param[0]) is jax.core.ShapedArray:
        return tuple(retyped(aval, aval.shape) for aval in param)
    return param


def entered(shard_map: Equation) -> AbstractMesh:
    """Returns the mesh that the body of a `shard_map` equation sees."""
    manual = dict.fromkeys(shard_map.params["newly_manual_axes"], AxisType.Manual)
    mesh: AbstractMesh = shard_map.params["mesh"].abstract_mesh.update_axis_types(
        manual
    )
    return mesh


def sharding_in_type(aval: object) -> jax.NamedSharding | None:
    """Returns the sharding over Explicit axes. Tokens and the like have none."""
    inner = getattr(aval, "inner_aval", aval)
    return inner.sharding if isinstance(inner, jax.core.ShapedArray) else None


def placed(aval: Aval, sharding: jax.NamedSharding) -> jax.core.ShapedArray:
    """Returns the type of a value of type `aval` that is put on `sharding`."""
    return of_array(private.update_aval_with_sharding(aval, sharding))


def with_devices(sharding: jax.NamedSharding) -> jax.NamedSharding:
    """Returns a type's sharding on the mesh that is set, or on the first devices."""
    abstract, mesh = sharding.mesh, private.get_concrete_mesh()
    if mesh.abstract_mesh != abstract:
        mesh = jax.make_mesh(
            abstract.axis_sizes, abstract.axis_names, abstract.axis_types
        )
    return jax.NamedSharding(mesh, sharding.spec)
