"""A replica's values: plain arrays, with the types that JAX gives them in a map."""

import collections
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import jax
import jax.numpy as jnp

from faketools._jax import meshes, tracing
from faketools._jax.extend import core
from faketools._jax.types import Aval
from faketools._replicas.core.body_trace import BodyTrace
from faketools._replicas.lockstep import gradient_origins, placement
from faketools._replicas.lockstep.replica import Replica

_Result = TypeVar("_Result")


def _on_value(convert: Callable[..., _Result]) -> Callable[..., _Result]:
    def method(self: "LockstepTracer", *args: object, **kwargs: object) -> _Result:
        self._trace.note_frame()
        return self._trace.outside.call(convert, self.val, *args, **kwargs)

    return method


def _shown(convert: Callable[..., str]) -> Callable[..., str]:
    return _on_value(lambda x, *args: convert(tracing.without_derivatives(x), *args))


class LockstepTracer(jax.core.Tracer):  # type: ignore[type-arg]
    """One replica's value. Assertions read `val` and `batch_dim`."""

    __slots__ = ("origin", "val")
    holds_replicas = True
    batch_dim = None
    _trace: "ReplicaTrace"

    def __init__(
        self, trace: "ReplicaTrace", aval: Aval, val: jax.Array, origin: int
    ) -> None:
        super().__init__(trace, aval)
        self.val, self.origin = val, origin

    def to_concrete_value(self) -> object:
        self._trace.note_frame()
        if tracing.value_is_asked_for_a_shortcut():
            return None
        if isinstance(self.val, jax.core.Tracer):
            return self.val.to_concrete_value()
        return self.val

    def full_lower(self) -> jax.Array:
        return self.val if self._trace.has_failed else self

    def block_until_ready(self) -> Self:
        jax.block_until_ready(self.val)
        return self

    __array__ = _on_value(lambda x, *args, **kwargs: x.__array__(*args, **kwargs))
    __complex__ = _on_value(complex)
    __float__ = _on_value(float)
    __reduce__ = _on_value(lambda x: x.__reduce__())
    tobytes = _on_value(lambda x, order="C": x.tobytes(order))
    tolist = _on_value(lambda x: x.tolist())
    __format__ = _shown(format)
    __repr__ = _shown(repr)
    __str__ = _shown(str)
    # How the tracers of a `grad` or `jvp` inside the map show this one.
    _short_repr = _shown(str)


class ReplicaTrace(BodyTrace):
    """Wraps and unwraps a replica's values. `LockstepTrace` computes with them."""

    def __init__(
        self,
        outside: meshes.Outside,
        replica: Replica,
        auto_axes: placement.AutoAxes,
        *,
        alone: bool = False,
    ) -> None:
        super().__init__(outside)
        self.replica, self.auto_axes = replica, auto_axes
        # Whether it runs a derivative's rule, for which no other replica will wait.
        self.alone = alone
        self.has_failed = False
        # For each axis, how often a value with a derivative from outside the map was
        # cast to varying.
        self.casts: collections.Counter[Hashable] = collections.Counter()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Runs a block as the body of the map. Its tracers end with it."""
        try:
            with self.replica.grid.inside(), core.set_current_trace(self):
                yield
        except Exception:
            self._release_values()
            raise
        finally:
            if not self.has_failed:
                self.invalidate()

    def _release_values(self) -> None:
        """Makes the tracers act as plain arrays, for a debugger after the failure."""
        self.has_failed = True
        # Keeping a list of them instead would slow every operation.
        for each in gc.get_referrers(self):
            if type(each) is LockstepTracer:
                each.val = tracing.without_derivatives(each.val)
                each.aval = jax.typeof(each.val)

    def note_frame(self) -> None:
        if self.replica.user_frame is None and self.is_valid():
            self.replica.note_user_frame()

    def tracer(self, aval: Aval, value: jax.Array, origin: int = 0) -> LockstepTracer:
        return LockstepTracer(self, aval, value, origin)

    def value_of(self, x: jax.Array) -> jax.Array:
        """Returns the plain value of an operand, which has no mesh in its type."""
        if type(x) is LockstepTracer:
            return x.val
        if isinstance(x, jax.Array):
            return self.outside.call(placement.for_replicas, x, self.auto_axes)
        return tracing.literal_without_mesh(x)

    def stage_value(self, val: jax.Array) -> LockstepTracer:
        if type(val) is LockstepTracer:
            return val
        aval, value = jax.typeof(val), self.value_of(val)
        if not isinstance(aval, jax.core.ShapedArray):
            return self.tracer(aval, value)
        if not isinstance(value, jax.Array) and aval.dtype != jax.dtypes.float0:
            value = self.outside.call(jnp.asarray, value)
        grid = self.replica.grid
        origin = gradient_origins.of_value(val) if grid.check_vma else 0
        return self.tracer(meshes.retyped(aval, aval.shape, grid.mesh), value, origin)
