"""The dry runs that are in progress."""

import contextlib
from collections.abc import Iterator

import jax

from faketools._errors import NoDataError
from faketools._jax.names import private
from faketools._pod.account import Account

_running: list[Account] = []


@contextlib.contextmanager
def running(run: Account) -> Iterator[None]:
    _running.append(run)
    try:
        yield
    finally:
        _running.remove(run)


def run_on(client: object) -> Account | None:
    """Returns the latest run on a client, or None if it is not a running pod's."""
    return next((run for run in _running[::-1] if run.client is client), None)


def current() -> Account | None:
    """Returns the run whose devices JAX lists. Another fake may have replaced them."""
    return run_on(private.default_backend)


def run_at(sharding: jax.sharding.Sharding) -> Account | None:
    return run_on(getattr(sharding._device_assignment[0], "client", None))


def still_running(client: object, what: str) -> Account:
    """Returns the run on the client of an array or a program, which `what` names."""
    if (run := run_on(client)) is None:
        raise NoDataError(
            f"This {what} belongs to a fake_pod that has ended, so nothing can be "
            "computed with it. Use it inside the `with fake_pod(...)` block."
        )
    return run
