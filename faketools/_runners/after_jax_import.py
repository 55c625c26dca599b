"""Runs a function as soon as the program has imported JAX.

Importing JAX for the program would be simpler, but suites set `JAX_ENABLE_X64`,
`XLA_FLAGS` and the like just before their own import, and those would be lost.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader
from types import ModuleType

from faketools._util.after_import import ImportHook


def after_jax_import(callback: Callable[[], None]) -> ImportHook:
    """Returns a hook that, once installed, calls `callback` and removes itself."""
    importing = False

    def watches(name: str) -> bool:
        # If a module of ours is what imports JAX, the callback may need it whole.
        return not importing and (name == "jax" or name.startswith("faketools."))

    def execute(loader: Loader, module: ModuleType) -> None:
        nonlocal importing
        is_nested, importing = importing, True
        try:
            loader.exec_module(module)
        finally:
            importing = is_nested
        if "jax" in sys.modules and hook.is_installed and not is_nested:
            hook.remove()
            callback()

    hook = ImportHook(watches, execute)
    return hook
