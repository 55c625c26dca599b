"""Where colocated code runs and its objects live: on each host, or in this process."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.tree_util import PyTreeDef

from faketools._asserts.compare.traced.chexify import (
    block_until_chexify_assertions_complete,
)
from faketools._errors import HostError
from faketools._hosts.cluster import Cluster
from faketools._hosts.pickling import Codec
from faketools._hosts.shards import Shards, put_together, take_apart
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import default_in_this_thread

# Hosts that finish a call in which another has raised can go on being used.
_PATIENCE_SECONDS = 5.0


class Job(NamedTuple):
    """One call of colocated code.

    Attributes:
        key: Identifies the function, or the object, among those that are kept.
        method: The name of the object's method; None for a function.
    """

    key: int
    method: str | None
    devices: tuple[jax.Device, ...]
    in_tree: PyTreeDef
    inputs: list[Shards]


class Outcome(NamedTuple):
    """What a job returned on one host. In place of a non-array is its type's name."""

    process_index: int
    tree: PyTreeDef
    leaves: list[Shards | str]


class Executor(Protocol):
    def run(self, name: str, job: Job, make: Callable[[], object]) -> list[Outcome]:
        """Runs `job`. A copy of `make` gives its function or object, if it is new."""

    def release(self, key: int) -> None:
        """Drops a function or object. The garbage collector may call this."""


class _Store:
    def __init__(self) -> None:
        self.kept: dict[int, Any] = {}
        self._making: dict[int, threading.Lock] = {}

    def run(self, job: Job, make: Callable[[], object] | None) -> Outcome:
        __tracebackhide__ = True
        here = [d for d in job.devices if d.process_index == jax.process_index()]
        with jax.default_device(here[0]):
            with self._making.setdefault(job.key, threading.Lock()):
                if make and job.key not in self.kept:
                    self.kept[job.key] = make()
            target = self.kept[job.key]
            function = getattr(target, job.method) if job.method else target
            args, kwargs = job.in_tree.unflatten(map(put_together, job.inputs))
            leaves, tree = jax.tree.flatten(function(*args, **kwargs))
            outputs = [
                take_apart(leaf) if isinstance(leaf, jax.Array) else type_name(leaf)
                for leaf in leaves
            ]
        return Outcome(jax.process_index(), tree, outputs)

    def release(self, key: int) -> None:
        self._making.pop(key, None)
        self.kept.pop(key, None)


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")


class InProcess:
    """Runs jobs in the calling thread, which meanwhile sees only the CPU devices."""

    def __init__(self, client: Client) -> None:
        self._client, self._store = client, _Store()

    def run(self, name: str, job: Job, make: Callable[[], object]) -> list[Outcome]:
        __tracebackhide__ = True

        def make_from_copy() -> object:
            __tracebackhide__ = True
            codec = Codec(self._client.devices())
            return codec.loads(codec.dumps(make))()

        with default_in_this_thread(self._client):
            return [self._store.run(job, make_from_copy)]

    def release(self, key: int) -> None:
        self._store.release(key)

    @contextlib.contextmanager
    def running(self) -> Iterator[Executor]:
        try:
            yield self
        finally:
            self._store.kept.clear()


class OnHosts:
    """Runs each job on the hosts that own its devices, one job at a time."""

    def __init__(
        self, name: str, devices: Sequence[jax.Device], hosts: int, timeout: float
    ) -> None:
        size = len(devices) // hosts
        self._owned = [set(devices[i : i + size]) for i in range(0, len(devices), size)]
        self._codec = Codec(devices)
        self._name, self._cluster = name, Cluster(name, self._codec, timeout)
        self._holders: dict[int, set[int]] = {}
        self._released: list[int] = []
        self._lock = threading.Lock()
        self._open = False

    @contextlib.contextmanager
    def running(self) -> Iterator[Executor]:
        with self._cluster.running(len(self._owned), len(self._owned[0])):
            self._open = True
            try:
                yield self
            finally:
                with self._lock:  # Another thread's call may be under way.
                    self._released += self._holders
                    self._send_releases()
                    self._open = False

    def run(self, name: str, job: Job, make: Callable[[], object]) -> list[Outcome]:
        __tracebackhide__ = True
        try:
            with self._lock:
                if not self._open:
                    raise RuntimeError(f"{name}: {self._name} has ended.")
                return self._run(name, job, make)
        finally:
            self._release_if_free()

    def release(self, key: int) -> None:
        self._released.append(key)
        self._release_if_free()

    def _run(self, name: str, job: Job, make: Callable[[], object]) -> list[Outcome]:
        __tracebackhide__ = True
        hosts = [
            i for i, own in enumerate(self._owned) if own.intersection(job.devices)
        ]
        made = self._holders.setdefault(job.key, set())
        new = [index for index in hosts if index not in made]
        calls = {}
        for index in hosts:
            inputs = [shards.on(self._owned[index]) for shards in job.inputs]
            own = job._replace(inputs=inputs), make if index in new else None
            calls[index] = self._codec.dumps(functools.partial(_run_on_host, *own))
        outcomes = self._cluster.call(
            calls, what=name, new_code=bool(new), patience=_PATIENCE_SECONDS
        )
        made.update(new)
        return outcomes

    def _release_if_free(self) -> None:
        """The collector may interrupt a call, which then does this when it is done."""
        if self._released and self._lock.acquire(blocking=False):
            try:
                self._send_releases()
            finally:
                self._lock.release()

    def _send_releases(self) -> None:
        while self._released and self._open and not self._cluster.ended_by:
            keys = [self._released.pop() for _ in range(len(self._released))]
            for key in keys:
                self._holders.pop(key, None)
            call = self._codec.dumps(functools.partial(_release_on_host, keys))
            # There is nobody to tell: the next call reports hosts that have ended.
            with contextlib.suppress(HostError):
                everyone = range(len(self._owned))
                self._cluster.call(dict.fromkeys(everyone, call), what=self._name)


_host_store = _Store()


def _run_on_host(job: Job, make: Callable[[], object] | None) -> Outcome:
    outcome = _host_store.run(job, make)
    block_until_chexify_assertions_complete()  # The controller cannot collect them.
    return outcome


def _release_on_host(keys: list[int]) -> None:
    for key in keys:
        _host_store.release(key)
