"""`chexify`: value assertions inside compiled code."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Set
from typing import ParamSpec, Protocol, TypeVar, cast

import jax
from jax.experimental import checkify

from faketools._asserts.common.assertion import Forwarded, Misuse, reports
from faketools._asserts.compare.traced import pending
from faketools._jax.tracing import is_staging
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util import between_tests
from faketools._util.arguments import check_booleans
from faketools._util.text import brief

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result", covariant=True)
_Errors = frozenset[checkify.ErrorCategory]


@dataclasses.dataclass(frozen=True)
class _Checks:
    user: _Errors = checkify.user_checks
    nan: _Errors = checkify.nan_checks
    index: _Errors = checkify.index_checks
    div: _Errors = checkify.div_checks
    float: _Errors = checkify.float_checks
    automatic: _Errors = checkify.automatic_checks
    all: _Errors = checkify.all_checks

    __module__ = "faketools"

    def __reduce__(self) -> str:
        return "ChexifyChecks"


ChexifyChecks = _Checks()
"""The sets of checks for `chexify(errors=...)`. Combine them with `|`."""


class Chexified(Protocol[_Parameters, _Result]):
    """A function whose value assertions work when compiled."""

    def __call__(
        self, *args: _Parameters.args, **kwargs: _Parameters.kwargs
    ) -> _Result: ...

    def wait_checks(self) -> None:
        """Waits for the checks of all calls so far, and raises if any failed."""


def chexify(
    fn: Callable[_Parameters, _Result],
    async_check: bool = True,
    errors: Set[checkify.ErrorCategory] = ChexifyChecks.user,
) -> Chexified[_Parameters, _Result]:
    """Makes value assertions work in the jitted or mapped code that `fn` runs.

    Args:
        fn: Any function. Put `chexify` outside every `jit`, `pmap` and `scan`.
        async_check: If true a call does not wait for its checks. A failure is raised
            by a later call, by `wait_checks()` or by
            `block_until_chexify_assertions_complete()`, or else printed at exit.
        errors: Which of checkify's checks to run as well; see `ChexifyChecks`.
    """
    if not callable(fn):
        raise TypeError(f"chexify: fn must be a function, got {brief(fn)}.")
    check_booleans("chexify", async_check=async_check)
    if not isinstance(errors, Set) or not errors <= ChexifyChecks.all:
        raise TypeError(
            f"chexify: errors must be a set from ChexifyChecks, got {brief(errors)}."
        )
    # A thread's later call raises only what that thread's own calls left behind.
    by_thread: dict[int, pending.PendingFailures] = {}
    function: Callable[..., object] = fn
    # Only the automatic checks need JAX to rewrite the program on every call.
    if errors != ChexifyChecks.user:
        function = functools.partial(_checkified, fn, frozenset(errors))

    @reports
    def wait_checks() -> None:
        threads = list(by_thread.values())
        pending.raise_first([error for each in threads for error in each.take()])

    @reports
    @functools.wraps(fn, updated=())
    def chexified(*args: object, **kwargs: object) -> object:
        failures = by_thread.get(threading.get_ident())
        if failures and failures.has_failed():
            pending.raise_first(failures.take())
        if is_staging():
            if pending.current_slot() is None:
                raise Forwarded(RuntimeError(_INSIDE_A_TRACE))
            return function(*args, **kwargs)  # The outer chexify reports for this one.
        if not async_check:
            with pending.reporting_at_end():
                return function(*args, **kwargs)
        if failures is None:
            failures = by_thread[threading.get_ident()] = pending.PendingFailures()
        with pending.reporting_to(failures):
            return function(*args, **kwargs)

    vars(chexified)["wait_checks"] = wait_checks
    return cast(Chexified[_Parameters, _Result], chexified)


def _checkified(
    fn: Callable[..., object], errors: _Errors, /, *args: object, **kwargs: object
) -> object:
    error, result = checkify.checkify(fn, errors)(*args, **kwargs)
    slot = pending.current_slot()
    flat = jax.tree.leaves(error)
    if slot is None or any(isinstance(x, jax.core.Tracer) for x in flat):
        checkify.check_error(error)
    elif reason := next(
        filter(None, (why_unknown(x, Aspect.VALUES) for x in flat)), ""
    ):
        raise Misuse(f"the program cannot be checked: {reason}").of("chexify", {})
    else:
        slot.failures.add_result(error)
    return result


def with_jittable_assertions(
    fn: Callable[_Parameters, _Result], async_check: bool = True
) -> Chexified[_Parameters, _Result]:
    """Another name for `chexify`."""
    return chexify(fn, async_check)


@reports
def block_until_chexify_assertions_complete() -> None:
    """Waits for the checks of every chexified function, and raises if any failed.

    Each failure is raised once.
    """
    pending.raise_first(pending.take_all())


between_tests.late_checks.append(block_until_chexify_assertions_complete)

_INSIDE_A_TRACE = (
    "chexify must be the outermost wrapper, but this function was called while jit, "
    "pmap or scan was tracing. Write chexify(jax.jit(f)), not jax.jit(chexify(f))."
)
