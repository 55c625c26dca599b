"""`chexify`: value assertions inside compiled code."""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax
from jax.experimental import checkify

from faketools._asserts.common.assertion import Forwarded, reports
from faketools._asserts.compare.traced import pending
from faketools._jax.tracing import is_staging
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
    ledger = pending.PendingFailures()
    # Only the automatic checks need JAX to rewrite the program on every call.
    rewrite = errors != ChexifyChecks.user

    def run(*args: Any, **kwargs: Any) -> Any:
        if not rewrite:
            return fn(*args, **kwargs)
        error, result = checkify.checkify(fn, frozenset(errors))(*args, **kwargs)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(error)):
            checkify.check_error(error)
        else:
            ledger.add_result(error)
        return result

    @reports
    def wait_checks() -> None:
        pending.raise_first(ledger.take())

    @reports
    @functools.wraps(fn, updated=())
    def chexified(*args: Any, **kwargs: Any) -> Any:
        if ledger.has_failed():
            pending.raise_first(ledger.take())
        if is_staging():
            if pending.current_lane() is None:
                raise Forwarded(RuntimeError(_INSIDE_A_TRACE))
            return run(*args, **kwargs)  # The outer chexify reports for this one.
        with pending.reporting_to(ledger):
            result = run(*args, **kwargs)
        if not async_check:
            pending.raise_first(ledger.take())
        return result

    vars(chexified)["wait_checks"] = wait_checks
    return cast(Chexified[_Parameters, _Result], chexified)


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
