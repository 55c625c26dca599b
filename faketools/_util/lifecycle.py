"""The one lifecycle of every fake: `with`, decorator, or `start()` and `stop()`."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import threading
import unittest
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, SupportsIndex, TypeVar, cast

from faketools._old_pickles import fake_made_anew
from faketools._util.frames import user_location
from faketools._util.interrupts import interrupts_deferred

_Value = TypeVar("_Value", covariant=True)
_Parameters = ParamSpec("_Parameters")
_Decorated = TypeVar("_Decorated", bound=Callable[..., object])


@dataclasses.dataclass(eq=False)
class Activation:
    """One start of a fake that has not been stopped yet."""

    fake: "Fake[object]"
    started_at: str
    thread: int
    undo: contextlib.ExitStack

    def stop(self) -> None:
        with interrupts_deferred():
            try:
                self.undo.close()
            finally:
                with _lock, contextlib.suppress(ValueError):
                    _running.remove(self)


_lock = threading.RLock()
_running: list[Activation] = []


def running_fakes() -> list[Activation]:
    """Returns the fakes that are active in any thread, oldest first."""
    with _lock:
        return list(_running)


class Fake(Generic[_Value]):
    """What `fake_pmap()` and the other fakes return. It is inert until entered.

    Use it in a `with` block, as a decorator, or through `start()` and `stop()`. It
    can be reused, nested and shared between threads. The type parameter is what
    `with` and `start()` give; it is the fake itself unless its docs say otherwise.

    Example:
        >>> four = faketools.fake_devices(4)
        >>> with four:
        ...     jax.device_count()
        4
        >>> four(jax.device_count)()  # As a decorator.
        4
        >>> jax.device_count()
        1
    """

    __module__ = "faketools"

    # The name of the public function that made it, and the arguments.
    _call: tuple[str, tuple[object, ...], dict[str, object]] | None = None

    def __init__(
        self, name: str, activate: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._name = name
        self._activate = activate

    def __repr__(self) -> str:
        return self._name

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self._call is None:
            return super().__reduce_ex__(protocol)
        name, args, kwargs = self._call
        public = getattr(sys.modules[Fake.__module__], name)
        return functools.partial(public, *args, **kwargs), ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        anew = fake_made_anew(state["_name"], state["_activate"])
        vars(self).update(state if anew is None else vars(anew))

    def start(self) -> _Value:
        """Turns the fake on until the matching `stop()`."""
        undo = contextlib.ExitStack()
        activation = Activation(self, user_location(), threading.get_ident(), undo)
        try:
            with interrupts_deferred():
                value = undo.enter_context(self._activate())
                with _lock:
                    _running.append(activation)
            return cast(_Value, self if value is None else value)
        except BaseException:
            activation.stop()
            raise

    def stop(self) -> None:
        """Undoes the latest `start()`. It does nothing if the fake is not running."""
        with _lock:
            own = [each for each in _running if each.fake is self]
            here = [each for each in own if each.thread == threading.get_ident()]
        if own:
            (here or own)[-1].stop()

    def __enter__(self) -> _Value:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __call__(self, decorated: _Decorated) -> _Decorated:
        """Runs a function, or each test of a `unittest.TestCase`, under the fake."""
        return cast(_Decorated, self._decorate(decorated))

    def _decorate(self, decorated: object) -> object:
        if isinstance(decorated, type):
            if not issubclass(decorated, unittest.TestCase):
                raise TypeError(
                    f"{self} cannot decorate the class {decorated.__name__}, which is "
                    "not a unittest.TestCase. Decorate its methods, or use a marker."
                )
            decorated.run = self._wrap(decorated.run)  # type: ignore[method-assign]
            return decorated
        if isinstance(decorated, staticmethod | classmethod):
            return type(decorated)(self(decorated.__func__))
        if hasattr(decorated, "testcases") and hasattr(decorated, "_test_method"):
            # absl's parameterized decorators return a generator of tests.
            tests = copy.copy(decorated)
            tests._test_method = self._decorate(decorated._test_method)
            return tests
        if not callable(decorated):
            raise TypeError(f"{self} can only decorate a function, got {decorated!r}.")
        return functools.wraps(decorated)(self._wrap(decorated))

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Keeps the fake on for as long as the body runs, whatever its kind."""

        def plain(*args: object, **kwargs: object) -> object:
            with self:
                return function(*args, **kwargs)

        def generator(
            *args: object, **kwargs: object
        ) -> Generator[object, object, object]:
            with self:
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: object, **kwargs: object) -> object:
            with self:
                return await function(*args, **kwargs)

        if inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{self} cannot decorate an async generator. Use `with` in its body."
            )
        if inspect.iscoroutinefunction(function):
            return coroutine
        return generator if inspect.isgeneratorfunction(function) else plain


PlainFake = Fake[Fake[Any]]
"""A fake whose `with` block gets the fake itself."""


def pickled_as_its_call(
    make: Callable[_Parameters, Fake[_Value]],
) -> Callable[_Parameters, Fake[_Value]]:
    """Decorates a fake's public function, so that a pickle names nothing private."""

    @functools.wraps(make)
    def recording(
        *args: _Parameters.args, **kwargs: _Parameters.kwargs
    ) -> Fake[_Value]:
        __tracebackhide__ = True
        fake = make(*args, **kwargs)
        fake._call = make.__name__, args, kwargs
        return fake

    return recording


def inert(name: str) -> PlainFake:
    """A fake with the whole lifecycle that changes nothing."""
    return Fake(name, contextlib.nullcontext)


def combined(name: str, *parts: Fake[object]) -> PlainFake:
    """One fake that turns on all of `parts`."""

    @contextlib.contextmanager
    def activate() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in parts:
                stack.enter_context(part._activate())
            yield

    return Fake(name, activate)
