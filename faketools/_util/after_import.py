"""Changes a module as soon as it is imported, without importing it."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

Change = Callable[[ModuleType], AbstractContextManager[object]]


@contextlib.contextmanager
def changed_once_imported(changes: Mapping[str, Change]) -> Iterator[None]:
    """Keeps `change(module)` entered for each named module that is or gets imported."""
    with contextlib.ExitStack() as stack:
        finder = _Finder(dict(changes), stack)
        for name in changes.keys() & sys.modules.keys():
            finder.change(sys.modules[name])
        sys.meta_path.insert(0, finder)
        stack.callback(sys.meta_path.remove, finder)
        yield


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, changes: dict[str, Change], stack: contextlib.ExitStack) -> None:
        self._waiting, self._stack = changes, stack

    def change(self, module: ModuleType) -> None:
        if change := self._waiting.pop(module.__name__, None):
            self._stack.enter_context(change(module))

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # While it is off the list, the other finders answer.
        if (change := self._waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = change
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self.change)
        return spec


class _Loader(SourceFileLoader):
    def __init__(
        self, name: str, path: str, then: Callable[[ModuleType], None]
    ) -> None:
        super().__init__(name, path)
        self._then = then

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._then(module)
