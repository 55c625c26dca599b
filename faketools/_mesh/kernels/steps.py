"""Fills gaps in the steps of the TPU's simulator, which are callbacks on the host.

Each takes a token, a device and a core. One that touches memory then takes a memory
space, a buffer, and the transforms that select a part of it.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names, private
from faketools._mesh.kernels.plain import swapped, unchecked_indices

_Step = Callable[..., Any]
_COPY_TARGET = 11  # The argument of a copy that names the other device.
_BEYOND_ANY_END = 2**30
_PLACE = 5  # The arguments before the transforms.
# A write through a view replaces more than it changes, and must not undo another.
_writing = threading.Lock()


def mended(step: Wrapper) -> Wrapper:
    name = getattr(getattr(step, "func", step), "__name__", "")
    if name == "_validate":  # It only prints, and too early. `Waits` checks instead.
        return lambda token, _: token
    if name not in _MENDED:
        return step
    # If a step fails, it must tell the other devices, which would wait for ever.
    reporting: Callable[[Wrapper], Wrapper] = private.tpu_simulator.fail_on_exception
    bare = inspect.unwrap(getattr(step, "func", step))
    options = getattr(step, "keywords", {})
    return reporting(functools.partial(_MENDED[name], bare, **options))


@contextlib.contextmanager
def copies_through_views() -> Iterator[None]:
    """A copy is no step of its own, and calls these when it is awaited."""
    with (
        wrapped(Names.tpu_simulator.member("get.__wrapped__"), _get),
        wrapped(Names.tpu_simulator.member("store.__wrapped__"), _store),
    ):
        yield


def _signal(step: _Step, *args: Any, **options: object) -> object:
    """A signal with no target would go to core 0, and not to the core that sends it."""
    *_, device, core = args
    _check_exists(device)
    core = args[2] if device is None and core is None else core
    return step(*args[:-1], core, **options)


def _copy(step: _Step, *args: Any, **options: object) -> object:
    _check_exists(args[_COPY_TARGET])
    return step(*args, **options)


def _check_exists(device: Any) -> None:
    count = Names.tpu_simulator.member("_shared_memory").value.num_devices
    if device is not None and not 0 <= device < count:
        raise IndexError(f"device_id is {device}, but the mesh has {count} devices")


def _split(transforms: Sequence[object]) -> tuple[tuple[object, ...], Sequence[Any]]:
    """Returns the first indexers, and the *view*: all from a reshape or bitcast on.

    The simulator knows only indexers.
    """
    kind = private.Indexer
    transforms = tuple(map(_with_numbers, transforms))
    known = tuple(itertools.takewhile(lambda x: isinstance(x, kind), transforms))
    view = transforms[len(known) :]
    if not _is_in_bounds(view):
        raise IndexError(f"an index is out of bounds, in {view}")
    return known, view


def _with_numbers(transform: Any) -> object:
    """Gives an indexer Python's integers, and none that counts from the end."""
    if not isinstance(transform, private.Indexer):
        return transform

    def plain(index: Any) -> object:
        if hasattr(index, "start"):
            start, size = plain(index.start), int(index.size)
            return dataclasses.replace(index, start=start, size=size)
        return int(index) if index >= 0 else _BEYOND_ANY_END

    return dataclasses.replace(transform, indices=tuple(map(plain, transform.indices)))


def _is_in_bounds(transforms: Iterable[object]) -> bool:
    indexers = (each for each in transforms if isinstance(each, private.Indexer))
    return not any(any(unchecked_indices(each)) for each in indexers)


def _get(step: _Step, *args: Any, **options: object) -> object:
    known, view = _split(args[_PLACE])
    token, value = step(*args[:_PLACE], known, *args[_PLACE + 1 :], **options)
    if view:
        value = np.asarray(private.transformed(jnp.asarray(value), view))
    return token, value


def _written(args: Sequence[Any]) -> tuple[object, Sequence[object]]:
    """Returns what a view held, and the arguments for writing without that view."""
    known, view = _split(args[_PLACE])
    if not view:
        return None, (*args[:_PLACE], known, *args[_PLACE + 1 :])
    _, whole = private.tpu_simulator.get.__wrapped__(*args[:_PLACE], known)
    old, whole = swapped(private.write_ref, jnp.asarray(whole), view, args[_PLACE + 1])
    return old, (*args[:_PLACE], known, np.asarray(whole), *args[_PLACE + 2 :])


def _store(step: _Step, *args: object, **options: object) -> object:
    with _writing:
        return step(*_written(args)[1], **options)


def _swap(step: _Step, *args: Any, **options: object) -> object:
    *place, transforms, new, mask = args
    is_in_bounds = _is_in_bounds(map(_with_numbers, transforms))
    if mask is None and not is_in_bounds:  # Only a copy may reach a tile's padding.
        raise IndexError(f"it writes out of bounds, to {transforms}")
    with _writing:
        if mask is not None and is_in_bounds:
            # The simulator checks each dimension of a mask against the first.
            _, kept = private.tpu_simulator.get.__wrapped__(*place, transforms)
            new, mask = np.where(mask, new, kept), None
        old, plain = _written((*place, transforms, new, mask))
        token, value = step(*plain, **options)
    return token, value if old is None else old


_MENDED: dict[str, Wrapper] = {
    "get": _get,
    "swap": _swap,
    "semaphore_signal": _signal,
    "dma_start": _copy,
}
