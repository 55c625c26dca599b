"""Takes over `jax.shard_map` and `jax.smap` after JAX has checked their arguments."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from faketools._jax import jaxprs, tracing
from faketools._jax.hooks.patch import Wrapper, patched, wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Primitive, SourceInfo


def collective(name: str) -> Primitive:
    primitive: Primitive = Names.collectives.member(f"{name}_p").value
    return primitive


class _FlatTree(Protocol):
    """JAX's leaves together with their structure."""

    tree: jax.tree_util.PyTreeDef

    def __iter__(self) -> Iterator[jax.Array]: ...

    def update(self, leaves: Sequence[jax.Array]) -> object: ...


@dataclasses.dataclass(frozen=True)
class Returned:
    """What one run of the body returned."""

    _flat: _FlatTree
    specs: Sequence[PartitionSpec]

    @property
    def leaves(self) -> list[jax.Array]:
        return list(self._flat)

    @property
    def tree(self) -> jax.tree_util.PyTreeDef:
        return self._flat.tree

    def holding(self, leaves: Sequence[jax.Array]) -> object:
        """Returns the same structure with other leaves, as JAX expects it back."""
        return self._flat.update(leaves)


class ShardMapCall:
    """One call of a function that `shard_map` has mapped, on flat arguments."""

    def __init__(self, args: Sequence[jax.Array], params: Mapping[str, Any]) -> None:
        self.args, self._params = args, params
        self.in_specs: Sequence[PartitionSpec] = params["in_specs"]
        self.mesh: Mesh | AbstractMesh = params["mesh"]
        self.new_axes: frozenset[Hashable] = params["newly_manual_axes"]
        self.check_vma: bool = params["check_vma"]

    def __call__(self, *blocks: jax.Array) -> Returned:
        """Runs the body, and raises as JAX does if its results defy `out_specs`."""
        (function,) = self._params["subfuns"]
        flat, specs = function(*blocks).unpack_aux()
        avals = flat.map(jax.typeof)
        private.check_out_specs(specs, avals)
        if self.check_vma:
            private.check_varying_axes(self.mesh, specs, avals)
        return Returned(flat, specs)

    def run_in_jax(self) -> object:
        """Hands the call to the current trace, as if it had not been taken over."""
        return _real_bind(self.args, self._params)

    def run_compiled(self) -> object:
        """Runs the call as JAX does under `jit`."""

        def run(function: Callable[..., list[jax.Array]]) -> list[jax.Array]:
            with jax.disable_jit(False):
                results: list[jax.Array] = jax.jit(function)(*self.args)
            return results

        return _with_flat_results(self._params, run)

    def inner_mesh(self) -> AbstractMesh:
        outer = jax.sharding.get_abstract_mesh()
        manual = self.new_axes | set(outer.manual_axes)
        mesh: AbstractMesh = private.as_manual_mesh(self.mesh, manual)
        return mesh

    def concrete_mesh(self) -> Mesh:
        mesh = self.mesh
        if isinstance(mesh, AbstractMesh):
            context = private.get_concrete_mesh()
            values = map(tracing.without_derivatives, self.args)
            arrays = [x for x in values if not isinstance(x, jax.core.Tracer)]
            mesh = private.get_mesh_from_args(
                arrays, mesh if context.empty else context
            )
        assert isinstance(mesh, Mesh)
        return mesh

    def block_aval(self, spec: PartitionSpec, aval: ShapedArray) -> ShapedArray:
        shard: Callable[..., ShapedArray] = private.shard_aval
        return shard(self.mesh, self.new_axes, self.check_vma, spec, aval)

    def whole_aval(self, spec: PartitionSpec, aval: ShapedArray) -> ShapedArray:
        unshard: Callable[..., ShapedArray] = private.unshard_aval
        return unshard(self.mesh, self.check_vma, spec, aval)


def _real_bind(args: Sequence[jax.Array], params: Mapping[str, object]) -> _FlatTree:
    primitive = private.shard_map_p
    result: _FlatTree = type(primitive).bind(primitive, *args, **params)
    return result


def _with_flat_results(
    params: Mapping[str, object],
    run: Callable[[Callable[..., list[jax.Array]]], Sequence[jax.Array]],
) -> object:
    """Lets `run` call the real map as a function from leaves to leaves."""
    returned: list[_FlatTree] = []

    def shard_map(*args: jax.Array) -> list[jax.Array]:
        returned.append(_real_bind(args, params))
        return list(returned[-1])

    results = run(shard_map)
    return returned[-1].update(results)


def traced_first(args: Sequence[jax.Array], params: Mapping[str, object]) -> object:
    """Traces a map's body once, then runs the map with that jaxpr as its body.

    A body that `grad` has transformed must not be called twice.
    """

    def run(function: Callable[..., list[jax.Array]]) -> list[jax.Array]:
        jaxpr, captured = jaxprs.trace(function, list(map(jax.typeof, args)))
        return jaxprs.evaluate(jaxpr, *captured, *args)

    return _with_flat_results(params, run)


@contextlib.contextmanager
def shard_map_taken_over(run: Callable[[ShardMapCall], object]) -> Iterator[None]:
    def bind(*args: jax.Array, **params: object) -> object:
        return run(ShardMapCall(args, params))

    with patched(Names.shard_map_bind, bind):
        yield


_ORIGIN = "faketools_origin_"


@contextlib.contextmanager
def casts_marked(origin_of: Callable[[object], int | None]) -> Iterator[None]:
    """Marks each cast to varying, so that the sum that is its transpose can tell."""

    def bind(real_bind: Wrapper, value: object, **params: object) -> object:
        if (origin := origin_of(value)) is None:
            return real_bind(value, **params)
        # An equation keeps its name stack, and JAX restores it to transpose it.
        with jax.named_scope(f"{_ORIGIN}{origin % 2**32:08x}"):
            return real_bind(value, **params)

    with wrapped(Names.pvary_bind, bind):
        yield


def marked_origin(source_info: SourceInfo) -> str | None:
    """Returns the mark of the cast that is being transposed, if one is."""
    _, found, rest = str(source_info.name_stack).rpartition(_ORIGIN)
    return rest[:8] if found else None


class _Thread(threading.local):
    asks_for_size = False


_thread = _Thread()


@contextlib.contextmanager
def psum_of_constants_taken_over(replacement: Callable[..., object]) -> Iterator[None]:
    """Calls `replacement(constant, axes, groups, real_psum)` for what is no tracer.

    JAX's own queries of an axis's size, which it writes as `psum(1)`, are left alone.
    """

    def psum(
        real_psum: Wrapper,
        leaf: object,
        axes: object,
        *,
        axis_index_groups: object,
        **options: object,
    ) -> object:
        def real(value: object, axes: object, groups: object) -> object:
            return real_psum(value, axes, axis_index_groups=groups, **options)

        if isinstance(leaf, jax.core.Tracer) or _thread.asks_for_size:
            return real(leaf, axes, axis_index_groups)
        return replacement(leaf, axes, axis_index_groups, real)

    def axis_size(real_size: Wrapper, *args: object) -> object:
        _thread.asks_for_size = True
        try:
            return real_size(*args)
        finally:
            _thread.asks_for_size = False

    with wrapped(Names.psum, psum), wrapped(Names.axis_size, axis_size):
        yield
