"""What every assertion shares: the common options, being disabled, and how it fails.

An assertion is a function that raises `Failure`, or `Misuse` if the call itself is
wrong, and ends its parameters with `**options`:

    @assertion
    def assert_tree_is_small(tree: object, **options: Unpack[Options]) -> None:
        bad = {i: "is big" for i, x in enumerate(jax.tree.leaves(tree)) if x.size > 9}
        if bad:
            raise leaves.failure(tree, bad, "are too big")

`@assertion` skips it while assertions are disabled, refuses unknown options, lists
the common ones in `inspect.signature`, and turns the failure into the exception that
the user asked for, with a traceback that ends in the user's line.

Whatever fails later than the call (a context manager, a wrapped function) uses the
parts: `check_options` at the start, `assertions.enabled`, and
`raise Failure(...).of(name, options)` inside a function marked `@reports`.

See also `leaves.py` (paths and structures), `_util/text.py` (wording) and
`compare/enforce.py` (checks of values, which may be traced).
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar, cast

from faketools._errors import MisuseError
from faketools._util.text import brief

_Function = TypeVar("_Function", bound=Callable[..., object])


class Options(TypedDict, total=False):
    """The keyword arguments that every assertion takes.

    Attributes:
        custom_message: Text to add to a failure.
        custom_message_format_vars: If any are given, they fill the `{}` fields of
            `custom_message`, and only on failure.
        include_default_message: If false, a failure shows `custom_message` alone.
        exception_type: What to raise in place of `AssertionError`.
    """

    custom_message: str | None
    custom_message_format_vars: Sequence[object]
    include_default_message: bool
    exception_type: type[Exception]


_DEFAULTS: Options = {
    "custom_message": None,
    "custom_message_format_vars": (),
    "include_default_message": True,
    "exception_type": AssertionError,
}


class _Assertions:
    enabled = True


assertions = _Assertions()


class Failure(Exception):
    """A failed check on its way out; users get `error()` in its place.

    The first line follows the assertion's name, and the others stand below it.
    """

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self._name = ""
        self._options: Mapping[str, Any] = {}

    def of(self, name: str, options: Mapping[str, object]) -> Self:
        """Says which call failed, unless that is already known."""
        if not self._name:
            self._name, self._options = name, options
        return self

    def error(self) -> BaseException:
        options: dict[str, Any] = {**_DEFAULTS, **self._options}
        if options["include_default_message"]:
            return self._error(options["exception_type"])
        text = self._custom_message() or f"{self._name} failed"
        return cast(BaseException, options["exception_type"](text))

    def _error(self, exception_type: type[BaseException]) -> BaseException:
        lines = f"{self._name}: {self}", self._custom_message()
        return exception_type("\n".join(filter(None, lines)))

    def _custom_message(self) -> str:
        message = self._options.get("custom_message")
        text = "" if message is None else str(message)
        values = self._options.get("custom_message_format_vars")
        if values is None or not len(values):
            return text
        try:
            return text.format(*values)
        except (LookupError, ValueError, TypeError, AttributeError):
            return f"{text} {brief(values)}"  # A bad template must not hide a failure.


class Misuse(Failure):
    """A wrong call. Its explanation is shown whatever the options say."""

    def error(self) -> BaseException:
        wanted = self._options.get("exception_type", AssertionError)
        return self._error(MisuseError if wanted is AssertionError else wanted)


class Forwarded(Failure):
    """Carries a finished exception to the user's line."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(str(error))
        self._forwarded = error

    def error(self) -> BaseException:
        return self._forwarded


def check_options(
    name: str, options: Mapping[str, object], own: frozenset[str] = frozenset()
) -> None:
    """Refuses a bad option now, since a passing assertion would never look at it."""
    for key, value in options.items():
        if key in own or key == "custom_message":
            continue
        if key == "exception_type":
            valid = isinstance(value, type) and issubclass(value, BaseException)
            wanted = "an exception class"
        elif key == "include_default_message":
            valid, wanted = value in (True, False), "True or False"
        elif key == "custom_message_format_vars":
            valid = value is None or hasattr(value, "__len__")
            wanted = "a list or tuple"
        else:
            problem = f"{name}() got an unexpected keyword argument {key!r}"
            raise Forwarded(TypeError(problem))
        if not valid:
            problem = f"{name}: {key} must be {wanted}, got {brief(value)}."
            raise Forwarded(TypeError(problem))


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if getattr(value, "ndim", 0) or value not in (True, False):
            raise Misuse(f"{name} must be True or False, got {brief(value)}.")


def show_options(function: _Function) -> _Function:
    """Spells out `**options` for `inspect.signature` and `help`."""
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    common = [
        options.replace(
            name=name,
            kind=options.KEYWORD_ONLY,
            default=default,
            annotation=Options.__annotations__[name],
        )
        for name, default in _DEFAULTS.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *common])
    return function


def assertion(check: _Function) -> _Function:
    """Makes `check` a public assertion; see the top of this file."""
    name = check.__name__
    own = frozenset(
        parameter.name
        for parameter in inspect.signature(check).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    )

    # This repeats `reports`, because a second wrapper would cost more than a whole
    # shape check.
    @functools.wraps(check)
    def run(*args: object, **kwargs: object) -> object:
        if not assertions.enabled:
            return None
        try:
            if not kwargs:
                return check(*args)
            check_options(name, kwargs, own)
            return check(*args, **kwargs)
        except Failure as failure:
            error = failure.of(name, kwargs).error()
        try:
            raise error
        except BaseException:
            error.__traceback__ = None
            raise

    return cast(_Function, show_options(run))


def reports(function: _Function) -> _Function:
    """Raises a `Failure` from inside `function` as if from the line that called it."""

    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except Failure as failure:
            error = failure.error()
        try:
            raise error
        except BaseException:
            error.__traceback__ = None
            raise  # Unlike `raise error`, this does not add the current frame.

    return cast(_Function, run)
