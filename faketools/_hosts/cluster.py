"""Starts a set of hosts, makes calls on them, and sees that none is left running."""

import contextlib
import functools
import math
import numbers
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from faketools._errors import HostError
from faketools._hosts import failures, launch_checks, protocol, worker
from faketools._hosts.distributed import LOOPBACK, carried_settings
from faketools._hosts.imports import current_imports
from faketools._hosts.pickling import Codec
from faketools._hosts.process import Host

# Each host is a process with JAX loaded.
MAX_HOSTS = 64

# All in seconds. A wait ends as soon as what it waits for has happened.
_POLL = 0.05
_FOR_NEAR_TIES = 0.25
_FOR_LATECOMERS = 1.0
_FOR_A_CAUSE = 3.0
_FOR_STACKS = 5.0
_FOR_EXIT = 10.0
_FOR_START = 120.0


def checked_timeout(function: str, timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(
            f"{function}: timeout must be a number of seconds or None, got {timeout!r}."
        )
    if not float(timeout) > 0:
        raise ValueError(f"{function}: timeout must be positive, got {timeout}.")
    return float(timeout)


class Cluster:
    """Hosts that share one `jax.distributed` runtime. For one thread at a time."""

    def __init__(self, name: str, codec: Codec, timeout: float) -> None:
        self._name, self._codec, self._timeout = name, codec, timeout
        self._hosts: list[Host] = []
        self._resources = contextlib.ExitStack()
        self.ended_by: BaseException | None = None

    @contextlib.contextmanager
    def running(self, hosts: int, devices_per_host: int) -> Iterator[None]:
        if os.name != "posix":
            raise NotImplementedError(f"{self._name}: hosts need Linux or macOS.")
        if worker.on_a_host():
            raise RuntimeError(
                f"{self._name}: a host cannot start hosts. If a module starts them "
                'when it is imported, do that under `if __name__ == "__main__":`.'
            )
        with self._resources:
            self._start(hosts, devices_per_host)
            yield
            if not self.ended_by:
                self._let_exit()

    def call(
        self,
        calls: Mapping[int, bytes],
        *,
        what: str,
        new_code: bool = False,
        starting: bool = False,
        patience: float = _FOR_NEAR_TIES,
    ) -> list[Any]:
        """Runs a pickled function of no arguments on each of the given hosts.

        The hosts are ended unless each of them has returned or raised.

        Args:
            calls: The function for each host, by process index.
            what: Names the call in errors.
            new_code: Whether the hosts may have to import something for it.
            starting: Whether to allow it the time for a start, if that is longer.
            patience: How long the other hosts get to finish after one has raised.
        """
        if isinstance(self.ended_by, HostError):
            raise HostError(
                f"{what}: the hosts were ended after an earlier failure.",
                self.ended_by.process_index,
                self.ended_by.remote_traceback,
            ) from self.ended_by
        if self.ended_by:
            raise RuntimeError(f"{what}: the hosts were ended.") from self.ended_by
        timeout = max(self._timeout, _FOR_START) if starting else self._timeout
        try:
            self._send(calls, new_code)
            self._wait(lambda: self._idle() or self._failed() or self._stuck(), timeout)
            if self._failed():
                raise self._failure(what, patience)
            if conflict := launch_checks.conflict(self._hosts):
                raise self._deadlock(what, conflict)
            if not self._idle():
                raise self._time_out(what, timeout, patience)
        except BaseException as error:
            if not self._idle() or any(host.ended_at for host in self._hosts):
                self.ended_by = error
                self._resources.close()
            raise
        finally:
            for host in self._hosts:
                host.drain()
        return [self._result(self._hosts[index], what) for index in calls]

    def _start(self, hosts: int, devices_per_host: int) -> None:
        port = self._resources.enter_context(_reserved_port())
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._hosts = [Host(index, self._selector) for index in range(hosts)]
        for host in self._hosts:
            self._resources.callback(host.close)
        # All are killed before any is waited for, so none sees another die.
        for host in self._hosts:
            self._resources.callback(host.kill)
        for host in self._hosts:
            host.start()
        joins = {
            index: self._codec.dumps(
                functools.partial(worker.join, port, index, hosts, devices_per_host)
            )
            for index in range(hosts)
        }
        self.call(joins, what=f"{self._name} could not start", starting=True)

    def _send(self, calls: Mapping[int, bytes], new_code: bool) -> None:
        settings, imports = carried_settings(), current_imports() if new_code else None
        for host in self._hosts:
            host.reply = None
            if host.index in calls:
                changed = {
                    name: value
                    for name, value in settings.items()
                    if name not in host.settings or host.settings[name] != value
                }
                host.settings = settings
                host.send(protocol.Request(calls[host.index], changed, imports))

    def _result(self, host: Host, what: str) -> object:
        assert isinstance(host.reply, protocol.Returned)
        try:
            return self._codec.loads(host.reply.value)
        except Exception as error:
            raise HostError(
                f"{what}: the result of host {host.index} cannot be unpickled here: "
                f"{type(error).__name__}: {error}",
                host.index,
            ) from error

    def _idle(self) -> bool:
        return not any(map(_is_working, self._hosts))

    def _failed(self) -> bool:
        return any(map(failures.has_failed, self._hosts))

    def _stuck(self) -> bool:
        return launch_checks.conflict(self._hosts) is not None

    def _deadlock(self, what: str, conflict: launch_checks.Conflict) -> HostError:
        # The more hosts have arrived, the better the odd one can be told.
        self._wait(
            lambda: all(
                h.asking or h.stalled or h.race or not h.busy for h in self._hosts
            ),
            _FOR_LATECOMERS,
        )
        if len({host.asking.thread for host in self._hosts if host.asking}) > 1:
            self._wait(lambda: any(host.race for host in self._hosts), _FOR_A_CAUSE)
        conflict = launch_checks.conflict(self._hosts) or conflict
        self._collect_stacks()
        return failures.deadlock(what, conflict, self._hosts)

    def _failure(self, what: str, patience: float) -> HostError:
        def culprit() -> Host:
            return failures.first_to_fail(self._hosts)

        self._wait(
            lambda: self._idle() or not failures.may_be_a_symptom(culprit()),
            _FOR_A_CAUSE,
        )
        if isinstance(reply := culprit().reply, protocol.Raised) and reply.preempted:
            # After notice of preemption, the others may still be saving.
            self._wait(lambda: self._idle() or self._stuck(), _FOR_EXIT)
        self._wait(self._idle, _FOR_NEAR_TIES if culprit().ended_at else patience)
        self._collect_stacks()
        return failures.failure(what, culprit(), self._hosts, self._codec)

    def _time_out(self, what: str, timeout: float, patience: float) -> HostError:
        stuck = list(filter(_is_working, self._hosts))
        self._collect_stacks()
        if self._failed():
            return self._failure(what, patience)
        for host in stuck:  # It is too late for one that has returned since.
            host.busy = True
        return failures.time_out(what, timeout, self._hosts)

    def _collect_stacks(self) -> None:
        asked = list(filter(_is_working, self._hosts))
        for host in asked:
            host.ask_for_stack()
        self._wait(
            lambda: all(failures.has_whole_stack(h) or h.ended_at for h in asked),
            _FOR_STACKS,
        )

    def _let_exit(self) -> None:
        """Gives files their chance to be flushed, and `atexit` its turn."""
        for host in self._hosts:
            host.send(None)
        self._wait(self._idle, _FOR_EXIT, poll=_POLL / 10)

    def _wait(
        self, done: Callable[[], bool], seconds: float, poll: float = _POLL
    ) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(min(left, poll)):
                key.data(key.fd)
            for host in self._hosts:
                host.notice_exit()
            launch_checks.permit_agreed(self._hosts)


def _is_working(host: Host) -> bool:
    return host.busy and host.ended_at is None


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Holds a free port, so that nobody else is given it before host 0 binds it.

    gRPC shares a port without complaint, so two clusters on one would be mixed up.
    """
    with socket.socket() as holder:
        holder.bind((LOOPBACK, 0))
        # Set after the bind: the port is chosen as unshared, yet gRPC can bind it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield holder.getsockname()[1]
