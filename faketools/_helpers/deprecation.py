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
    """Wraps `fun` to warn when it gets any positional argument, or more than `n`."""
    return warn_only_n_pos_args_in_future(fun, n)


def warn_deprecated_function(
    fun: Callable[_Parameters, _Result], replacement: str | None = None
) -> Callable[_Parameters, _Result]:
    """Wraps `fun` to warn on each call, naming its `replacement` if it has one."""
    return _warning(fun, _deprecated(_name(fun), replacement))


def create_deprecated_function_alias(
    fun: Callable[_Parameters, _Result], new_name: str, deprecated_alias: str
) -> Callable[_Parameters, _Result]:
    """Returns `fun` for export under its old name, with a warning on each call."""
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
