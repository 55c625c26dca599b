"""Moves arrays between a mesh and the one device where lock-step replicas compute.

`jax.device_put` would commit them to that device, and the backward pass of a `grad`
could then not combine them with anything on the mesh.
"""

from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from faketools._jax import meshes
from faketools._jax.arrays import uncommitted_copy
from faketools._jax.extend import core


def on_one_device(value: Any) -> Any:
    """Returns `value` uncommitted and with no mesh in its type. Derivatives follow."""
    if isinstance(value, jax.core.Tracer):
        sharding = getattr(value.aval, "sharding", None)
        if sharding is None or sharding.mesh.empty:
            return value
        return _place_p.bind(value, target=None)
    # A backward pass makes arrays that are not committed but have a mesh in their type.
    if isinstance(value, jax.Array) and (
        value.committed or not jax.typeof(value).sharding.mesh.empty
    ):
        return uncommitted_copy(value)
    return value


def on_mesh(value: Any, sharding: jax.NamedSharding) -> Any:
    return _place_p.bind(value, target=sharding)


def _impl(value: Any, *, target: Any) -> Any:
    return on_one_device(value) if target is None else jax.device_put(value, target)


def _abstract_eval(aval: Any, *, target: Any) -> Any:
    plain = meshes.retyped(aval, aval.shape)
    return plain if target is None else meshes.placed(plain, target)


def _transpose(cotangent: Any, value: Any, *, target: Any) -> list[Any]:
    source = value.aval.sharding
    if source.mesh.empty:
        return [_place_p.bind(cotangent, target=None)]
    return [on_mesh(cotangent, meshes.with_devices(source))]


def _batch(args: Any, dims: Any, *, target: Any) -> tuple[Any, int]:
    value = jax.numpy.moveaxis(args[0], dims[0], 0)
    if target is not None:
        target = target.update(spec=jax.P(None, *target.spec))
    return _place_p.bind(value, target=target), 0


_place_p = core.Primitive("lockstep_place")
_place_p.def_impl(_impl)
_place_p.def_abstract_eval(_abstract_eval)
ad.deflinear2(_place_p, _transpose)
batching.primitive_batchers[_place_p] = _batch
mlir.register_lowering(_place_p, lambda context, value, **_: [value])
