"""Lets Orbax run in a dry run, which must leave the checkpoints on disk as they are.

A save writes nothing and deletes nothing, not even the steps beyond `max_to_keep`. A
restore checks shapes and shardings as ever, but reads only counters and keys.
"""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Protocol

import jax
import numpy as np

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.lookup import Name
from faketools._pod import runs
from faketools._pod.known import made_up
from faketools._util.after_import import changed_once_imported
from faketools._util.text import array_name

_NOT_SAVED = "Orbax was asked to save a checkpoint. A dry run writes none."
_MAX_INTEGERS_READ = 64


class _Stored(Protocol):
    """An array in a TensorStore."""

    shape: Sequence[int]
    dtype: "_Stored"
    numpy_dtype: np.dtype[np.generic]


class _Manager(Protocol):
    def wait_until_finished(self) -> None: ...


class _Saved(concurrent.futures.Future[None]):
    def on_complete(self, callback: Callable[[None], None]) -> None:
        callback(None)


def _save(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    if (run := runs.current()) is None:
        return original(*args, **kwargs)
    for array in _arrays_in((args, kwargs)) if jax.process_count() > 1 else ():
        if array.is_fully_addressable:
            raise ValueError(
                f"Orbax cannot save {array_name(array.dtype, array.shape)} on several "
                "hosts, since it is a host local array. Give it a sharding over all "
                "hosts, or save it as a NumPy array."
            )
    run.notes.add(_NOT_SAVED)
    return None


def _arrays_in(arguments: object) -> Iterator[jax.Array]:
    """Also looks inside Orbax's `args.Composite` and `args.*Save`."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from _arrays_in(list(leaf.values()))
        elif type(leaf).__name__ in ("PyTreeSaveArgs", "StandardSaveArgs"):
            yield from _arrays_in(leaf.item)


def _start_save(
    original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    done = _Saved()
    done.set_result(None)
    return _save(original, *args, **kwargs) or done


def _save_and_wait(
    original: Callable[..., object], manager: _Manager, *args: object, **kwargs: object
) -> object:
    """Or its thread might delete old steps just after the dry run has ended."""
    is_saved = original(manager, *args, **kwargs)
    if runs.current():
        manager.wait_until_finished()
    return is_saved


def _delete(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return None if runs.current() else original(*args, **kwargs)


async def _read_shard(
    original: Callable[..., Awaitable[object]],
    t: _Stored,
    *,
    new_shard_shape: Sequence[int],
    dtype: np.dtype[np.generic] | None,
    **domains: object,
) -> object:
    own = t.dtype.numpy_dtype
    is_counter = own.kind in "iu" and math.prod(t.shape) <= _MAX_INTEGERS_READ
    if is_counter or not runs.current():
        return await original(
            t, new_shard_shape=new_shard_shape, dtype=dtype, **domains
        )
    return made_up.filled(0, new_shard_shape, own if dtype is None else dtype)


_WRAPPERS: dict[str, dict[str, Wrapper]] = {
    "checkpoint_manager": {"CheckpointManager.save": _save_and_wait},
    "_src.checkpointers.checkpointer": {"Checkpointer.save": _save},
    "_src.checkpointers.async_checkpointer": {"AsyncCheckpointer.save": _save},
    "_src.path.deleter": {
        "StandardCheckpointDeleter.delete": _delete,
        "ThreadedCheckpointDeleter.delete": _delete,
        "ThreadedCheckpointDeleter.delete_steps": _delete,
    },
    "_src.serialization.serialization": {"_read_shard": _read_shard},
    "experimental.v1._src.saving.execution": {"save_checkpointables_impl": _start_save},
}


def left_as_they_are() -> AbstractContextManager[None]:
    """Orbax is slow to import, so this waits until the program does that."""
    return changed_once_imported(
        {
            f"orbax.checkpoint.{name}": functools.partial(_wrap, wrappers)
            for name, wrappers in _WRAPPERS.items()
        }
    )


@contextlib.contextmanager
def _wrap(wrappers: dict[str, Wrapper], module: ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path, wrapper in wrappers.items():
            stack.enter_context(wrapped(_InOrbax(module, path), wrapper))
        yield


class _InOrbax(Name):
    def __init__(self, module: ModuleType, path: str) -> None:
        super().__init__(f"{module.__name__}:{path}", "")
        *owners, last = path.split(".")
        self.place = functools.reduce(getattr, owners, module), last

    def __str__(self) -> str:
        return f"an Orbax with {self.path}"
