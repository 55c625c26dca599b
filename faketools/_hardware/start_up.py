"""Lets `jax.distributed.initialize()` return at once, with no host to wait for."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator

import jax

from faketools._jax.compiled.types import Client
from faketools._jax.hooks.patch import Wrapper, changed, wrapped
from faketools._jax.names import Names, private
from faketools._util.shared_patch import SharedPatch


class Coordinator:
    """Stands for the client of JAX's coordination service, and opens no connection.

    Any other hosts are taken to do as this one does, so a barrier is passed at once.
    """

    def __init__(self) -> None:
        self._values: dict[str, str | bytes] = {}
        self._changed = threading.Condition()

    def key_value_set(
        self, key: str, value: str | bytes, allow_overwrite: bool = False
    ) -> None:
        with self._changed:
            if key in self._values and not allow_overwrite:
                raise jax.errors.JaxRuntimeError(f"ALREADY_EXISTS: {key} has a value.")
            self._values[key] = value
            self._changed.notify_all()

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str | bytes:
        with self._changed:
            if self._changed.wait_for(lambda: key in self._values, timeout_in_ms / 1e3):
                return self._values[key]
        raise jax.errors.JaxRuntimeError(f"DEADLINE_EXCEEDED: nobody has set {key}.")

    def key_value_try_get(self, key: str) -> str | bytes:
        with self._changed:
            if key not in self._values:
                raise jax.errors.JaxRuntimeError(f"NOT_FOUND: nobody has set {key}.")
            return self._values[key]

    def key_value_dir_get(self, key: str) -> list[tuple[str, str | bytes]]:
        folder = key.rstrip("/") + "/"
        with self._changed:
            return sorted(x for x in self._values.items() if x[0].startswith(folder))

    def key_value_delete(self, key: str) -> None:
        with self._changed:
            for each in key, *dict(self.key_value_dir_get(key)):
                self._values.pop(each, None)

    key_value_set_bytes = key_value_set
    blocking_key_value_get_bytes = blocking_key_value_get
    key_value_try_get_bytes = key_value_try_get
    key_value_dir_get_bytes = key_value_dir_get

    def wait_at_barrier(
        self, barrier_id: str, timeout_in_ms: int, process_ids: object = None
    ) -> None:
        pass

    def get_live_nodes(self, process_ids: list[int]) -> dict[int, int]:
        return dict.fromkeys(process_ids, 0)

    def shutdown(self) -> None:
        pass


class _NeverPreempted:
    def reached_sync_point(self, step_counter: int) -> bool:
        return False

    def shutdown(self) -> None:
        pass


def without_waiting() -> contextlib.AbstractContextManager[None]:
    return _PATCHES.on(None)


@contextlib.contextmanager
def only_before_use_of(client: Client) -> Iterator[None]:
    """As on a cluster, it is too late to initialize once JAX has asked for devices."""
    is_used = False

    def note_use(find: Callable[..., Client], platform: object = None) -> Client:
        nonlocal is_used
        found = find(platform)
        is_used = is_used or found is client
        return found

    def initialize(start: Wrapper, *args: object, **kwargs: object) -> None:
        nonlocal is_used
        if is_used:
            raise RuntimeError(
                "jax.distributed.initialize() must be called before the program first "
                "uses JAX's devices, as by jax.devices() or any computation."
            )
        start(*args, **kwargs)
        is_used = False  # Its own count of the hosts is no use by the program.

    with (
        wrapped(Names.get_backend_uncached, note_use),
        wrapped(Names.distributed_initialize, initialize),
    ):
        yield


def _initialize(_: Wrapper, *args: object, **kwargs: object) -> None:
    state = private.distributed_state
    if isinstance(state.client, Coordinator):
        raise RuntimeError("jax.distributed.initialize() must be called only once.")
    state.client, state.preemption_sync_manager = Coordinator(), _NeverPreempted()
    state.process_id, state.num_processes = 0, jax.process_count()


def _not_started(xla_bridge: types.ModuleType) -> object:
    """The fake has made the devices, which to JAX means that it is too late."""
    answers = {**vars(xla_bridge), "backends_are_initialized": lambda: False}
    return types.SimpleNamespace(**answers)


@contextlib.contextmanager
def _patches(_: None) -> Iterator[None]:
    before = dict(vars(private.distributed_state))
    try:
        with (
            wrapped(Names.distributed_initialize, _initialize, innermost=True),
            changed(Names.distributed_xla_bridge, _not_started),
        ):
            yield
    finally:
        vars(private.distributed_state).clear()
        vars(private.distributed_state).update(before)


_PATCHES: SharedPatch[None] = SharedPatch(_patches)
