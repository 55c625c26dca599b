"""Takes over `jax.pmap` beneath its name, so that every alias of it follows.

A pmapped function looks up three helpers in `jax._src.pmap` on each call. With those
replaced, JAX still handles keywords, static arguments, `in_axes` and `.lower` itself.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.tree_util import PyTreeDef

from faketools._jax.compiled.pmapped import Pmapped, pmapped_from
from faketools._jax.hooks.patch import Amended, Wrapper, changed, wrapped
from faketools._jax.lookup import unsupported
from faketools._jax.names import Names, private


class Mode(Protocol):
    """A hashable way to run pmapped functions."""

    @property
    def fake_parallel_axis(self) -> bool: ...

    @property
    def gives_concrete_values(self) -> bool: ...

    def build(self, call: "PmapCall") -> Callable[..., object]:
        """Returns a function of the flat arguments, with a `trace` like `jit`'s."""


class Request(NamedTuple):
    """What the options of `jax.pmap` and the mapped size ask for."""

    mode: Mode
    devices: tuple[jax.Device, ...] | None
    backend: str | None
    size: int
    stated_size: int | None
    at_top_level: bool


@dataclasses.dataclass(frozen=True, eq=False)
class PmapCall:
    """A pmapped function, specialised to one structure of arguments."""

    request: Request
    pmapped: Pmapped
    in_axes: tuple[int | None, ...]
    out_axes: object
    donated: tuple[bool, ...]
    axis_name: Hashable

    @property
    def user_function(self) -> Callable[..., object]:
        return self.pmapped.function

    def __call__(
        self, *leaves: object
    ) -> tuple[list[jax.Array], PyTreeDef, list[int | None]]:
        """Runs the body. Returns its flat results, their tree and their axes."""
        result = self.pmapped.call(leaves)
        axes = private.broadcast_prefix(
            self.out_axes, result, is_leaf=lambda axis: axis is None
        )
        if self.request.mode.fake_parallel_axis:
            axes = [None] * len(axes)
        return *jax.tree.flatten(result), axes


def with_call_wrapped(
    traced: jax.stages.Traced,
    count: int,
    wrapper: Callable[..., object],
    *,
    every_time: bool,
) -> object:
    """Makes what `traced` compiles to run as `wrapper(run, args)`, on `count` args.

    Unless `every_time`, JAX's fast path takes over for arguments of a kind it has seen.
    """

    # JAX caches the originals, so they must stay as they are.
    def amend(executable: Any) -> Amended:
        def call(*args: object) -> object:
            first = len(args) - count  # JAX may pass constants first.
            run = functools.partial(executable.call, *args[:first])
            return wrapper(run, args[first:])

        create = (lambda _: None) if every_time else executable.create_cpp_call
        return Amended(executable, call=call, create_cpp_call=create)

    def lower() -> Amended:
        lowered = traced.lower()
        plain = lowered._lowering
        lowering = Amended(plain, compile=lambda **how: amend(plain.compile(**how)))
        return Amended(lowered, _lowering=lowering)

    return Amended(traced, lower=lower)


class _Built(NamedTuple):
    jitted_f: Callable[..., object]
    jitted_f_with_shardings: Callable[..., object]


def _build(*args: Any) -> _Built:
    if len(args) not in (8, 10):
        raise unsupported("pmap._cached_shard_map with its former arguments")
    *function, in_tree, in_axes, out_leaves, out_tree, donated, request, name = args
    pmapped, out_axes = pmapped_from(in_tree, *function), out_tree.unflatten(out_leaves)
    call = PmapCall(request, pmapped, in_axes, out_axes, donated, name)
    run = request.mode.build(call)
    return _Built(run, run)


@functools.cache
def _cached_build() -> Callable[..., _Built]:
    """Caches as JAX does, which depends on how it passes the function."""
    if jax.__version_info__ < (0, 12, 2):
        cache = private.linear_util_cache
    else:
        cache = private.weakref_lru_cache
    cached: Callable[..., _Built] = cache(_build)
    return cached


@contextlib.contextmanager
def pmap_taken_over(current_mode: Callable[[], Mode | None]) -> Iterator[None]:
    """Runs pmapped functions in `current_mode()`."""
    fake_build = _cached_build()

    # Every call passes through all three, so they spare the frame that `wrapped` adds.
    def size_from(real: Wrapper) -> Wrapper:
        def mapped_size(args: object, in_axes: object) -> object:
            mode = current_mode()
            return 1 if mode and mode.fake_parallel_axis else real(args, in_axes)

        return functools.update_wrapper(mapped_size, real)

    def devices_from(real: Wrapper) -> Wrapper:
        def mesh_devices(*options: Any) -> object:
            mode = current_mode()
            return Request(mode, *options) if mode else real(*options)

        return functools.update_wrapper(mesh_devices, real)

    def build_from(real: Wrapper) -> Wrapper:
        def build(*args: object) -> object:
            return (fake_build if type(args[-2]) is Request else real)(*args)

        return functools.update_wrapper(build, real)

    with (
        changed(Names.pmap_build, build_from),
        changed(Names.pmap_devices, devices_from),
        changed(Names.pmap_size, size_from),
    ):
        yield


def real_in_this_thread(
    devices: Callable[[int], Sequence[jax.Device]],
) -> contextlib.AbstractContextManager[None]:
    """Makes a faked pmap real again, on the `devices(count)` that it then needs."""
    thread = threading.get_ident()

    def mesh_devices(choose: Wrapper, *options: object) -> object:
        chosen = choose(*options)
        if type(chosen) is not Request or threading.get_ident() != thread:
            return chosen
        return tuple(chosen.devices or devices(chosen.size))[: chosen.size]

    return wrapped(Names.pmap_devices, mesh_devices)
