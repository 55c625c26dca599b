"""`run_on_hosts`: a function run by several real JAX processes."""

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

import jax

from faketools._asserts.compare.traced.chexify import (
    block_until_chexify_assertions_complete,
)
from faketools._errors import ForeignDeviceError
from faketools._hosts.cluster import MAX_HOSTS, Cluster, checked_timeout
from faketools._hosts.distributed import preempted
from faketools._hosts.launch_reports import report_launches
from faketools._hosts.pickling import Codec, require_cloudpickle
from faketools._util.arguments import MAX_DEVICES, check_booleans, checked_count
from faketools._util.lifecycle import Fake, running_fakes
from faketools._util.signatures import signature_of

_Result = TypeVar("_Result")

# On a host, the function between its loading and its call.
_loaded: list[Callable[[], object]] = []


def run_on_hosts(
    fn: Callable[[], _Result],
    *,
    hosts: int = 2,
    devices_per_host: int = 1,
    timeout: float | None = 60,
    check_programs: bool = True,
) -> list[_Result]:
    """Runs `fn()` in several processes joined by `jax.distributed`.

    The processes are new, take on this thread's JAX settings but of its fakes only
    `fake_precision`, and have ended when the call returns or raises. What they print
    is passed on. As on a cluster, SIGTERM to a host is notice of preemption.

    Args:
        fn: A function of no arguments. It is pickled, with what it closes over.
        hosts: How many processes, from 1 to 64.
        devices_per_host: How many CPU devices each has, from 1 to 2048.
        timeout: Seconds that `fn` may take, once the hosts have started. None
            waits for ever.
        check_programs: Whether to compare each program that spans hosts before it
            starts, and fail at the first that they do not all run alike. Without
            that, hosts that disagree can add up the wrong arrays.

    Returns:
        Each host's result, by process index. JAX arrays come as NumPy arrays. It is
        None for a host that calls `sys.exit(0)` after a preemption's sync point.

    Raises:
        HostError: A host raised, exited, was killed or ran out of time, or it
            returned while another waited for it, or the hosts' programs differ, or
            two threads of a host race to start theirs.
        TypeError: `fn` takes arguments, or cannot be pickled.

    Example:
        >>> faketools.run_on_hosts(lambda: jax.process_index())
        [0, 1]
    """
    __tracebackhide__ = True
    name = "run_on_hosts"
    hosts = checked_count(name, "hosts", hosts, MAX_HOSTS)
    n_devices = checked_count(name, "devices_per_host", devices_per_host, MAX_DEVICES)
    seconds = checked_timeout(name, timeout)
    check_booleans(name, check_programs=check_programs)
    _check_function(fn)
    require_cloudpickle(name)

    codec = Codec()
    try:
        load = codec.dumps(functools.partial(_load, fn))
    except Exception as error:
        kind = (
            ForeignDeviceError if isinstance(error, ForeignDeviceError) else TypeError
        )
        raise kind(
            f"{name}: fn cannot be pickled for the hosts: {str(error).rstrip('.')}. "
            "What fn closes over, and the globals that it uses, are sent with it."
        ) from error
    cluster, everyone = Cluster(name, codec, seconds), range(hosts)
    prepare = functools.partial(_prepare, bool(check_programs), _fakes_for_hosts())
    with cluster.running(hosts, n_devices):
        calls = dict.fromkeys(everyone, codec.dumps(prepare))
        cluster.call(calls, what=name, starting=True)
        # Loading imports modules, which is no part of the time that `fn` takes.
        cluster.call(
            dict.fromkeys(everyone, load), what=name, new_code=True, starting=True
        )
        return cluster.call(dict.fromkeys(everyone, codec.dumps(_run)), what=name)


def _check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"run_on_hosts: fn must be a function, got {fn!r}.")
    if (
        inspect.iscoroutinefunction(fn)
        or inspect.isgeneratorfunction(fn)
        or inspect.isasyncgenfunction(fn)
    ):
        raise TypeError(
            "run_on_hosts: calling an async or generator function runs none of its "
            "body. Pass a plain function."
        )
    try:
        signature_of(fn, follow_wrapped=False).bind()
    except TypeError as error:
        raise TypeError(
            f"run_on_hosts: fn is called with no arguments, but is {error}. Use a "
            "closure or functools.partial, and jax.process_index() to tell hosts apart."
        ) from None
    except ValueError:  # It has no signature to check.
        pass


def _fakes_for_hosts() -> list[Fake[object]]:
    """Other fakes stand in for what hosts really have. This one changes values."""
    fakes = (each.fake for each in running_fakes())
    return [fake for fake in fakes if repr(fake).startswith("fake_precision(")][-1:]


def _prepare(check_programs: bool, fakes: list[Fake[object]]) -> None:
    if jax.process_count() > 1:
        report_launches(compare=check_programs)
    for fake in fakes:
        fake.start()


def _load(fn: Callable[[], object]) -> None:
    _loaded.append(fn)


def _run() -> object:
    try:
        result = _loaded.pop()()
    except SystemExit as ending:
        if ending.code or not preempted.is_set():
            raise
        result = None
    block_until_chexify_assertions_complete()  # The parent cannot collect them.
    return result
