"""Acts on a module as soon as it is imported, without importing it."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import cast

Execute = Callable[[Loader, ModuleType], None]
"""Is called in place of `loader.exec_module(module)`."""
Change = Callable[[ModuleType], AbstractContextManager[object]]


class ImportHook:
    """While installed, has `execute` run each new module whose name it `watches`."""

    def __init__(self, watches: Callable[[str], bool], execute: Execute) -> None:
        self._watches, self._execute = watches, execute
        self._finding: set[str] = set()

    @property
    def is_installed(self) -> bool:
        return self in sys.meta_path

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self.is_installed:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name in self._finding or not self._watches(name):
            return None
        self._finding.add(name)  # So that the other finders answer.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Loader, _Loader(spec.loader, self._execute))
        return spec


class _Loader:
    """Stands in for a module's own loader until the module is executed."""

    def __init__(self, real: Loader, execute: Execute) -> None:
        self._real, self._execute = real, execute

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._execute(self._real, module)


@contextlib.contextmanager
def changed_once_imported(changes: Mapping[str, Change]) -> Iterator[None]:
    """Keeps `change(module)` entered for each named module that is or gets imported."""
    waiting = dict(changes)

    def execute(loader: Loader, module: ModuleType) -> None:
        loader.exec_module(module)
        if change := waiting.pop(module.__name__, None):
            stack.enter_context(change(module))

    with contextlib.ExitStack() as stack:
        for name in changes.keys() & sys.modules.keys():
            stack.enter_context(waiting.pop(name)(sys.modules[name]))
        hook = ImportHook(waiting.__contains__, execute)
        hook.install()
        stack.callback(hook.remove)
        yield
