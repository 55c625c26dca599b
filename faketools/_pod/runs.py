"""The dry runs that are in progress, and what the stand-in runtime asks of one."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import jax

from faketools._errors import NoDataError
from faketools._hardware.description import Hardware
from faketools._jax.compiled.buffers import Executable, Lowering
from faketools._jax.compiled.flops import Work
from faketools._jax.compiled.types import Client
from faketools._jax.names import private

Devices = frozenset[jax.Device]


class Allocation(Protocol):
    """Some bytes on each of some devices, in use until freed or no longer held."""

    devices: Devices
    array: str
    freed: bool

    def free(self) -> None: ...


class Program(Protocol):
    """A program that has been compiled for a pod."""

    executable: Executable
    flops: Work

    def compiled(self) -> jax.stages.Compiled: ...


class DryRun(Protocol):
    """Keeps the account of one `fake_pod` block. Any step may refuse by raising."""

    client: Client
    hardware: Hardware
    label: str
    read_as: complex | None
    notes: set[str]

    def allocate(self, devices: Devices, size: int, array: str) -> Allocation:
        """Takes `size` bytes on each device, for an array that is described so."""

    def adopt(self, allocation: Allocation) -> None:
        """Counts an array that may have been made in an earlier block."""

    def compiling(
        self, lowering: Lowering, name: str, devices: Sequence[jax.Device]
    ) -> AbstractContextManager[None]:
        """Surrounds a compilation."""

    def calling(
        self,
        program: Program,
        devices: Devices,
        arguments: Sequence[Sequence[Allocation]],
    ) -> AbstractContextManager[Sequence[int]]:
        """Surrounds a call, and gives the indices of the arguments that it consumes."""

    def memory_stats(self, device: jax.Device) -> dict[str, int]:
        """Answers `device.memory_stats()`."""


_running: list[DryRun] = []


@contextlib.contextmanager
def running(run: DryRun) -> Iterator[None]:
    _running.append(run)
    try:
        yield
    finally:
        _running.remove(run)


def run_on(client: object) -> DryRun | None:
    """Returns the latest run on a client, or None if it is not a running pod's."""
    return next((run for run in _running[::-1] if run.client is client), None)


def current() -> DryRun | None:
    """Returns the run whose devices JAX lists. Another fake may have replaced them."""
    return run_on(private.default_backend)


def run_at(sharding: jax.sharding.Sharding) -> DryRun | None:
    return run_on(getattr(sharding._device_assignment[0], "client", None))


def ended(what: str) -> NoDataError:
    return NoDataError(
        f"This {what} belongs to a fake_pod that has ended, so nothing can be computed "
        "with it. Use it inside the `with fake_pod(...)` block."
    )
