"""Takes over `jax.shard_map` and `jax.smap` after JAX has checked their arguments."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from faketools._jax.patches.patch import patched
from faketools._jax.private import private


def _shard_map(name: str) -> Any:
    return private("shard_map", name)


def collective(name: str) -> Any:
    return private("lax.parallel", f"{name}_p")


@dataclasses.dataclass(frozen=True)
class Returned:
    """What one run of the body returned."""

    _flat: Any
    specs: Sequence[Any]

    @property
    def leaves(self) -> list[Any]:
        return list(self._flat)

    @property
    def tree(self) -> Any:
        return self._flat.tree

    def holding(self, leaves: Sequence[Any]) -> Any:
        """Returns the same structure with other leaves, as JAX expects it back."""
        return self._flat.update(leaves)


@dataclasses.dataclass(frozen=True)
class ShardMapCall:
    _function: Callable[..., Any]
    args: Sequence[Any]
    in_specs: Sequence[Any]
    mesh: Mesh | AbstractMesh
    new_axes: frozenset[Hashable]
    check_vma: bool

    def __call__(self, *blocks: Any) -> Returned:
        """Runs the body, and raises as JAX does if its results defy `out_specs`."""
        flat, specs = self._function(*blocks).unpack_aux()
        avals = flat.map(jax.typeof)
        _shard_map("_check_names")(specs, avals)
        if self.check_vma:
            _shard_map("_check_mats")(self.mesh, specs, avals)
        return Returned(flat, specs)

    def inner_mesh(self) -> AbstractMesh:
        outer = jax.sharding.get_abstract_mesh()
        manual = self.new_axes | set(outer.manual_axes)
        mesh: AbstractMesh = _shard_map("_as_manual_mesh")(self.mesh, manual)
        return mesh

    def concrete_mesh(self) -> Mesh:
        mesh = self.mesh
        if isinstance(mesh, AbstractMesh):
            context = private("mesh", "get_concrete_mesh")()
            arrays = [x for x in self.args if not isinstance(x, jax.core.Tracer)]
            mesh = _shard_map("get_mesh_from_args")(
                arrays, mesh if context.empty else context
            )
        assert isinstance(mesh, Mesh)
        return mesh

    def block_aval(self, spec: Any, aval: Any) -> Any:
        shard = _shard_map("shard_aval")
        return shard(self.mesh, self.new_axes, self.check_vma, spec, aval)

    def whole_aval(self, spec: Any, aval: Any) -> Any:
        return _shard_map("unshard_aval")(self.mesh, self.check_vma, spec, aval)


def as_weak(array: Any) -> Any:
    return private("lax.lax", "_convert_element_type")(
        array, array.dtype, weak_type=True
    )


@contextlib.contextmanager
def shard_map_taken_over(
    wanted: Callable[[], bool], run: Callable[[ShardMapCall], Any]
) -> Iterator[None]:
    primitive = _shard_map("shard_map_p")
    real_bind = primitive.bind

    def bind(*args: Any, **params: Any) -> Any:
        if not wanted():
            return real_bind(*args, **params)
        (function,) = params["subfuns"]
        options = ("in_specs", "mesh", "newly_manual_axes", "check_vma")
        return run(ShardMapCall(function, args, *(params[name] for name in options)))

    with patched(primitive, "bind", bind):
        yield


_ORIGIN = "faketools_origin_"


@contextlib.contextmanager
def casts_marked(origin_of: Callable[[Any], int | None]) -> Iterator[None]:
    """Marks each cast to varying, so that the sum that is its transpose can tell."""
    primitive = private("core", "pvary_p")
    real_bind = primitive.bind

    def bind(value: Any, **params: Any) -> Any:
        if (origin := origin_of(value)) is None:
            return real_bind(value, **params)
        # An equation keeps its name stack, and JAX restores it to transpose it.
        with jax.named_scope(f"{_ORIGIN}{origin % 2**32:08x}"):
            return real_bind(value, **params)

    with patched(primitive, "bind", bind):
        yield


def marked_origin(source_info: Any) -> str | None:
    """Returns the mark of the cast that is being transposed, if one is."""
    _, found, rest = str(source_info.name_stack).rpartition(_ORIGIN)
    return rest[:8] if found else None


class _Thread(threading.local):
    asks_for_size = False


@contextlib.contextmanager
def psum_of_constants_taken_over(replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls `replacement(constant, axes, groups, real_psum)` for what is no tracer.

    JAX's own queries of an axis's size, which it writes as `psum(1)`, are left alone.
    """
    real_psum = private("lax.parallel", "_psum")
    real_size = private("lax.parallel", "_axis_size")
    thread = _Thread()

    def psum(leaf: Any, axes: Any, *, axis_index_groups: Any, **options: Any) -> Any:
        def real(value: Any, axes: Any, groups: Any) -> Any:
            return real_psum(value, axes, axis_index_groups=groups, **options)

        if isinstance(leaf, jax.core.Tracer) or thread.asks_for_size:
            return real(leaf, axes, axis_index_groups)
        return replacement(leaf, axes, axis_index_groups, real)

    def axis_size(*args: Any) -> Any:
        thread.asks_for_size = True
        try:
            return real_size(*args)
        finally:
            thread.asks_for_size = False

    with (
        patched("lax.parallel", "_psum", psum),
        patched("lax.parallel", "_axis_size", axis_size),
    ):
        yield
