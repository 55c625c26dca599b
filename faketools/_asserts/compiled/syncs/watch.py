"""Notices reads of arrays, transfers that pass through the host, and callbacks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
from jax.sharding import Sharding

from faketools._asserts.compiled.syncs import buffer_protocol
from faketools._asserts.compiled.syncs.readers import reading_method
from faketools._asserts.placement.sharding_text import unreduced_axes
from faketools._jax.compiled.callbacks import functions_behind, host_callbacks
from faketools._jax.compiled.fake_programs import replica_slices
from faketools._jax.hooks import host_sync, launching, transfers
from faketools._jax.hooks.array_type import StandInArray
from faketools._jax.hooks.jit_calls import on_run
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names
from faketools._jax.releases import single_device_sharding
from faketools._jax.tracing import is_staging
from faketools._util.frames import user_location
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import describe

_CALLING_BACK = ("faketools._replicas.", "faketools._mesh.kernels.")


class Read(NamedTuple):
    line: str
    method: str
    """The function of JAX that was called for it, such as `__float__`."""
    array: str


class Syncs(NamedTuple):
    reads: list[Read]
    calls_back: dict[object, str]
    """Each executable that has callbacks, and the line that first ran it."""
    eager_callbacks: list[str]
    """The lines of the callbacks outside jit."""


@contextlib.contextmanager
def watching() -> Iterator[Syncs]:
    """Records what all threads do."""
    syncs = Syncs([], {}, [])
    with _WATCHES.on(syncs):
        yield syncs


def is_a_fakes_callback(callback: object) -> bool:
    """Through callbacks, fakes report what would hang devices, and simulate kernels."""
    modules = [str(function.__module__) for function in functions_behind(callback)]
    return any(module.startswith(_CALLING_BACK) for module in modules)


def _on_read(array: object, via: str) -> None:
    method = reading_method(of_a_stand_in=bool(via) or _is_stand_in(array))
    if method is not None:
        read = Read(user_location(skip_libraries=True), via or method, describe(array))
        for syncs in _WATCHES.settings():
            syncs.reads.append(read)


def _is_stand_in(array: object) -> bool:
    return issubclass(type(array), StandInArray)


def _on_device_put(
    put: Wrapper, array: object, aval: object, target: object, copy: object
) -> object:
    """Notes the read that JAX would make to cut a fake's array into other shards.

    For a real array JAX does make it, and `_on_read` hears of it directly.
    """
    result = put(array, aval, target, copy)
    if isinstance(target, jax.Device):
        target = single_device_sharding(target)
    data = getattr(array, "_base_array", array)  # Of keys.
    if isinstance(array, jax.Array) and isinstance(target, Sharding):
        held = replica_slices(array)
        if _is_stand_in(data) and _is_moved_by_the_host(array.sharding, target):
            held = list(array.sharding.devices_indices_map(array.shape).values())
        wanted = target.addressable_devices_indices_map(array.shape) if held else {}
        new = _regions(wanted.values(), array.shape) - _regions(held, array.shape)
        if len(held) > 1 and new:
            _on_read(array, "device_put")
    return result


def _is_moved_by_the_host(source: Sharding, target: Sharding) -> bool:
    """Whether JAX moves an array from Python, by whole shards or by cutting it anew.

    It runs a program instead to sum unreduced parts, or to reorder the same devices.
    """
    return not (
        unreduced_axes(source)
        or unreduced_axes(target)
        or (
            source.device_set == target.device_set
            and source._internal_device_list != target._internal_device_list
        )
    )


def _regions(
    indices: Iterable[tuple[slice, ...] | None], shape: tuple[int, ...]
) -> set[object]:
    return {tuple(map(slice.indices, index or (), shape)) for index in indices}


def _on_callback(bind: Wrapper, /, *args: object, **params: object) -> object:
    if not is_staging():
        for syncs in _WATCHES.settings():
            syncs.eager_callbacks.append(user_location(skip_libraries=True))
    return bind(*args, **params)


def _note_run(executable: object) -> None:
    if not all(map(is_a_fakes_callback, host_callbacks(executable))):
        for syncs in _WATCHES.settings():
            if executable not in syncs.calls_back:
                syncs.calls_back[executable] = user_location(skip_libraries=True)


def _on_jitted_call(
    run: Callable[..., tuple[object, ...]], /, *args: object, **kwargs: object
) -> object:
    outcome = run(*args, **kwargs)
    _note_run(outcome[1])
    return outcome


def _on_compiled_call(
    run: Wrapper, compiled: jax.stages.Compiled, /, *args: object, **kwargs: object
) -> object:
    _note_run(compiled._executable)
    return run(compiled, *args, **kwargs)


@contextlib.contextmanager
def _hooks(_: Syncs) -> Iterator[None]:
    with (
        host_sync.on_read(_on_read),
        buffer_protocol.turned_off(),
        transfers.on_device_put(_on_device_put),
        wrapped(Names.debug_callback_bind, _on_callback),
        wrapped(Names.debug_print_bind, _on_callback),
        on_run(_on_jitted_call),
        launching.on_compiled_call(_on_compiled_call),
    ):
        yield


_WATCHES: SharedPatch[Syncs] = SharedPatch(_hooks)
