"""Runs a function as soon as the program has imported JAX.

Importing JAX for the program would be simpler, but suites set `JAX_ENABLE_X64`,
`XLA_FLAGS` and the like just before their own import, and those would be lost.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterJaxImport:
    """An import finder that finds nothing itself, and calls `callback` once."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._busy = False

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # If a module of ours is what imports JAX, the callback may need it whole.
        if self._busy or not (name == "jax" or name.startswith("faketools.")):
            return None
        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = loader
        was_busy, self._busy = self._busy, True
        try:
            loader.exec_module(module)
        finally:
            self._busy = was_busy
        if "jax" in sys.modules and self in sys.meta_path and not was_busy:
            self.remove()
            self._callback()


class _Loader:
    def __init__(
        self, real: Loader, execute: Callable[[Loader, ModuleType], None]
    ) -> None:
        self._real, self._execute = real, execute

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._execute(self._real, module)
