"""Lets a function run on one mesh after another, and sees whether it uses them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import jax
from jax.sharding import AbstractMesh, Sharding

from faketools._jax import jaxprs
from faketools._jax.hooks.jit_calls import JitCall, Proceed, on_jit_call
from faketools._jax.hooks.launching import on_compiled_call
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._jax.releases import partitions
from faketools._jax.types import Equation


@contextlib.contextmanager
def maps_follow_the_context() -> Iterator[None]:
    """A `shard_map` without `mesh=` takes the mesh that is set, at every call.

    JAX stores that mesh in the mapped function at its first call, with the names of
    its axes, and from then on refuses any other.
    """

    def checks(
        real: Callable[..., object], mesh: object, names: Set[object], *rest: object
    ) -> object:
        now = jax.sharding.get_abstract_mesh()
        if isinstance(mesh, AbstractMesh) and not now.empty and mesh != now:
            return real(None, set() if names == {*mesh.axis_names} else names, *rest)
        return real(mesh, names, *rest)

    with wrapped(Names.shard_map_checks, checks):
        yield


class MeshUse:
    """A `Watch` that notes whether data or work is ever split between devices."""

    seen = False

    def __call__(self, function: Callable[[], object]) -> object:
        if self.seen:
            return function()
        with (
            on_jit_call(self._jit_call, every_call=False),
            on_compiled_call(self._compiled_call),
        ):
            result = function()
        self._note(result)
        return result

    def _note(self, tree: object) -> None:
        self.seen = self.seen or any(map(_is_split, jax.tree.leaves(tree)))

    def _jit_call(self, proceed: Proceed, call: JitCall) -> Sequence[jax.Array]:
        self._note(
            [call.args, call.in_shardings, call.out_shardings, call.jaxpr.consts]
        )
        self.seen = self.seen or any(map(_splits, jaxprs.equations(call.jaxpr)))
        return proceed(call.args)

    def _compiled_call(
        self,
        call: Callable[..., object],
        compiled: Any,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        self._note([compiled.input_shardings, compiled.output_shardings])
        return call(compiled, *args, **kwargs)


def _splits(equation: Equation) -> bool:
    params = equation.params
    if axes := params.get("newly_manual_axes"):  # A shard_map.
        sizes = params["mesh"].shape
        specs = *params["in_specs"], *params["out_specs"]
        used: list[object] = [
            partitions(spec) for spec in specs if isinstance(spec, jax.P)
        ]
        used += [[e.name for e in params["jaxpr"].effects if hasattr(e, "name")]]
        return any(sizes[name] > 1 for name in axes & {*jax.tree.leaves(used)})
    types = [v.aval for v in equation.outvars]
    shardings = [params.get(k) for k in ("sharding", "in_shardings", "out_shardings")]
    return any(map(_is_split, jax.tree.leaves([types, shardings])))


def _is_split(value: object) -> bool:
    """Takes an array, its type or its sharding."""
    sharding = (
        value if isinstance(value, Sharding) else getattr(value, "sharding", None)
    )
    if isinstance(sharding, jax.NamedSharding):
        names = jax.tree.leaves([partitions(sharding.spec), *sharding.spec.unreduced])
        return any(sharding.mesh.shape.get(name, 1) > 1 for name in names)
    return isinstance(sharding, Sharding) and not sharding.is_fully_replicated
