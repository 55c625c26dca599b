"""Wrappers that warn a library's callers of a coming change."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def warn_only_n_pos_args_in_future(
    fun: Callable[_Parameters, _Result], n: int
) -> Callable[_Parameters, _Result]:
    """Wraps `fun` to warn when it gets more than `n` positional arguments.

    For a method, `self` is one of them.

    Args:
        fun: The function to wrap.
        n: How many positional arguments will stay allowed.

    Returns:
        A function that gives a `DeprecationWarning` at its caller's line.

    Raises:
        TypeError: `fun` is not callable, or `n` is not an integer.
        ValueError: `n` is negative.

    Example:
        >>> import warnings
        >>> power = faketools.warn_only_n_pos_args_in_future(pow, n=1)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = power(2, 3)
        >>> print(caught[0].message)
        pow: arguments after the first 1 will become keyword-only. Pass them by name.
    """
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"n must be an integer, got {n!r}.")
    if n < 0:
        raise ValueError(f"n must be 0 or more, got {n}.")
    which = f"arguments after the first {n}" if n else "all arguments"
    message = f"{_name(fun)}: {which} will become keyword-only. Pass them by name."
    return _warning(fun, message, beyond=n)


def warn_keyword_args_only_in_future(
    fun: Callable[_Parameters, _Result], *, n: int = 0
) -> Callable[_Parameters, _Result]:
    """Wraps `fun` to warn when it gets any positional argument, or more than `n`.

    Args:
        fun: The function to wrap.
        n: How many positional arguments will stay allowed.

    Returns:
        A function that gives a `DeprecationWarning` at its caller's line.

    Raises:
        TypeError: `fun` is not callable, or `n` is not an integer.
        ValueError: `n` is negative.

    Example:
        >>> import warnings
        >>> power = faketools.warn_keyword_args_only_in_future(pow)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = power(2, 3)
        >>> print(caught[0].message)
        pow: all arguments will become keyword-only. Pass them by name.
    """
    return warn_only_n_pos_args_in_future(fun, n)


def warn_deprecated_function(
    fun: Callable[_Parameters, _Result], replacement: str | None = None
) -> Callable[_Parameters, _Result]:
    """Wraps `fun` to warn on each call, naming its `replacement` if it has one.

    Args:
        fun: The function to wrap.
        replacement: The name of what to use instead.

    Returns:
        A function that gives a `DeprecationWarning` at its caller's line.

    Raises:
        TypeError: `fun` is not callable.

    Example:
        >>> import warnings
        >>> power = faketools.warn_deprecated_function(pow, "jnp.power")
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = power(2, 3)
        >>> print(caught[0].message)
        The function pow is deprecated. Use jnp.power instead.
    """
    return _warning(fun, _deprecated(_name(fun), replacement))


def create_deprecated_function_alias(
    fun: Callable[_Parameters, _Result], new_name: str, deprecated_alias: str
) -> Callable[_Parameters, _Result]:
    """Returns `fun` for export under its old name, with a warning on each call.

    Args:
        fun: The function to wrap.
        new_name: Its name now.
        deprecated_alias: Its old name.

    Returns:
        A function that gives a `DeprecationWarning` at its caller's line.

    Raises:
        TypeError: `fun` is not callable.

    Example:
        >>> import warnings
        >>> power = faketools.create_deprecated_function_alias(pow, "pow", "power")
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = power(2, 3)
        >>> print(caught[0].message)
        The function power is deprecated. Use pow instead.
    """
    return _warning(fun, _deprecated(deprecated_alias, new_name))


def _name(fun: object) -> str:
    return getattr(fun, "__name__", None) or repr(fun)


def _deprecated(name: str, replacement: str | None) -> str:
    advice = f" Use {replacement} instead." if replacement else ""
    return f"The function {name} is deprecated.{advice}"


def _warning(
    fun: Callable[_Parameters, _Result], message: str, beyond: int = -1
) -> Callable[_Parameters, _Result]:
    """Warns at the caller's line if there are over `beyond` positional arguments."""
    if not callable(fun):
        raise TypeError(
            f"Expected the function to wrap, got {fun!r}. To make a decorator with "
            "options, bind them with functools.partial."
        )

    @functools.wraps(fun)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if len(args) > beyond:
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        return fun(*args, **kwargs)

    return wrapper
