"""Points JAX's persistent compilation cache elsewhere, watches it, or goes round it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax

from faketools._jax.cache_scopes import Scope
from faketools._jax.patches.patch import patched
from faketools._jax.patches.settings import pinned
from faketools._jax.private import private
from faketools._util.shared_patch import SharedPatch

_CACHE_EVERYTHING = {
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
    "jax_compilation_cache_max_size": -1,
    "jax_compilation_cache_check_contents": False,
    "jax_compilation_cache_expect_pgle": False,
}
# The cache in use, and what JAX remembers about it, before the first compilation.
_UNOPENED: dict[str, object] = {
    "_cache": None,
    "_cache_initialized": False,
    "_cache_checked": False,
}


@contextlib.contextmanager
def cache_redirected(
    folder: str, share_across_devices: bool, on_lookup: Callable[[str, bool], None]
) -> Iterator[None]:
    """Caches all in `folder`. `on_lookup` gets a program's name and if it was there."""
    real_read = private("compiler", "_cache_read")
    real_hash = private("cache_key", "_hash_serialized_compile_options")

    def read(name: str, *args: object, **kwargs: object) -> object:
        # JAX's event for a miss would leave out the programs that it cannot store.
        executable, seconds = real_read(name, *args, **kwargs)
        on_lookup(name, executable is not None)
        return executable, seconds

    def hash_options(
        hasher: object, options: object, strip_device_assignment: bool
    ) -> object:
        del strip_device_assignment  # True on GPU; the fake is the same everywhere.
        return real_hash(hasher, options, share_across_devices)

    settings = {**_CACHE_EVERYTHING, "jax_compilation_cache_dir": folder}
    with contextlib.ExitStack() as stack:
        for name, value in _UNOPENED.items():
            stack.enter_context(patched("compilation_cache", name, value))
        if jax.__version_info__ < (0, 12, 2):
            stack.enter_context(patched("compilation_cache", "_cache_used", False))
        for name, value in settings.items():
            stack.enter_context(pinned(name, value))
        stack.enter_context(patched("compiler", "_cache_read", read))
        stack.enter_context(
            patched("cache_key", "_hash_serialized_compile_options", hash_options)
        )
        yield


@contextlib.contextmanager
def _keys_withheld(_: object) -> Iterator[None]:
    real_key = private("compiler", "_get_cache_key")

    def key(*args: object, **kwargs: object) -> object:
        if threading.get_ident() in _BYPASSING_THREADS.settings():
            return None
        return real_key(*args, **kwargs)

    with patched("compiler", "_get_cache_key", key):
        yield


_BYPASSING_THREADS: SharedPatch[int] = SharedPatch(_keys_withheld)


def compile_without_cache(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a `Lowered` anew: what was loaded, or has run, may not serialize."""
    with (
        _BYPASSING_THREADS.on(threading.get_ident()),
        Scope().opened_in_this_thread(),
    ):
        # Without options, a lowering would return the executable that it remembers.
        return lowered.compile(compiler_options={})
