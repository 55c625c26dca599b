"""The `with` block of an assertion that watches the code inside it."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Generic, NoReturn, TypeVar

from faketools._asserts.common.assertion import Failure, Misuse, assertions, reports

_Record = TypeVar("_Record")


class Block(Generic[_Record]):
    """Enters `watching()`, and at the end has `check` judge what that has recorded."""

    def __init__(
        self,
        name: str,
        arguments: str,
        options: Mapping[str, object],
        watching: Callable[[], contextlib.AbstractContextManager[_Record]],
        check: Callable[[_Record], None],
    ) -> None:
        self._name, self._call, self._options = name, f"{name}({arguments})", options
        self._watching, self._check = watching, check
        self._open: list[tuple[contextlib.ExitStack, _Record]] = []
        self._is_forgotten = True

    def __del__(self) -> None:
        if self._is_forgotten:
            warnings.warn(
                f"{self._call} was never entered, so it checked nothing. "
                f"Use it as `with {self._call}:`.",
                RuntimeWarning,
                stacklevel=2,
            )

    @reports
    def __call__(self, function: object) -> NoReturn:
        # Around a step, it would miss what happens from one step to the next.
        self._is_forgotten = False
        problem = f"it is not a decorator. Use it as `with {self._call}:`."
        raise Misuse(problem).of(self._name, self._options)

    def __enter__(self) -> None:
        self._is_forgotten = False
        stack = contextlib.ExitStack()
        self._open.append((stack, stack.enter_context(self._watching())))

    @reports
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stack, record = self._open.pop()
        stack.close()
        if kind is None and assertions.enabled:
            try:
                self._check(record)
            except Failure as failure:
                raise failure.of(self._name, self._options) from None
