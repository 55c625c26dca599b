"""Turns assertions off and on."""

from collections.abc import Callable

from faketools._asserts.common.assertion import Forwarded, assertions, reports
from faketools._asserts.compare.traced.pending import current_slot
from faketools._jax import cache_marks
from faketools._util.text import brief


def disable_asserts() -> None:
    """Makes every assertion do nothing, in all threads, until `enable_asserts`.

    Example:
        >>> faketools.disable_asserts()
        >>> faketools.assert_equal(1, 2)
        >>> faketools.enable_asserts()
    """
    _set_enabled(False)


def enable_asserts() -> None:
    """Turns assertions on again, also in functions that jit traced without them.

    Example:
        >>> faketools.disable_asserts()
        >>> faketools.enable_asserts()
        >>> faketools.assert_equal(1, 2)
        Traceback (most recent call last):
        AssertionError: ...1 != 2
    """
    _set_enabled(True)


def _set_enabled(enabled: bool) -> None:
    if assertions.enabled != enabled:
        assertions.enabled = enabled
        cache_marks.mark_process(not enabled)
        if slot := current_slot():
            cache_marks.change_thread_mark(slot.mark())


@reports
def if_args_not_none(
    fn: Callable[..., object], *args: object, **kwargs: object
) -> None:
    """Calls an assertion, unless one of its positional arguments is None.

    Args:
        fn: The assertion.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: If the assertion fails.
        TypeError: If `fn` is not callable.

    Example:
        >>> mask = None
        >>> faketools.if_args_not_none(faketools.assert_rank, mask, 2)
    """
    if not callable(fn):
        problem = f"if_args_not_none: fn must be an assertion, got {brief(fn)}."
        raise Forwarded(TypeError(problem))
    for argument in args:
        if argument is None:
            return
    try:
        fn(*args, **kwargs)
    except Exception as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            raise Forwarded(error) from None  # It was meant to end in our caller.
        raise
